"""Tests the policy end to end in the simulator, behind the real scaler, queue and balancer."""

import itertools
import math
import statistics

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from autoscaler.load import extrapolate_traffic
from autoscaler.policy.observation import Observation, Traffic
from autoscaler.policy.policy import Policy
from manifests.spec import Scaling
from tests.autoscaler.policy.scenario import Scenario

FEW_EXAMPLES = settings(max_examples=15, phases=[Phase.generate])  # shrinking these takes minutes


def without_repeats(sizes):
    return [size for size, _ in itertools.groupby(sizes)]


def check_closed_loop_settles(clients, target, start_s, service_s, slowdown):
    scenario = Scenario(
        max_replicas=40, target=target, start_s=start_s, service_s=service_s, slowdown=slowdown
    )
    need = min(40, math.ceil(clients / target))
    assert max(scenario.play(6 * start_s + 8 * service_s + 200, clients=clients)) == need
    assert set(scenario.play(100, clients=clients)) == {need}


@pytest.mark.parametrize(
    ("clients", "target", "start_s", "service_s", "slowdown"),
    [(11, 5, 3, 1, 0.3), (50, 1, 30, 60, 0), (33, 16, 120, 7, 0.02)],
)
def test_a_closed_loop_settles_at_concurrency_over_target(
    clients, target, start_s, service_s, slowdown
):
    check_closed_loop_settles(clients, target, start_s, service_s, slowdown)


@pytest.mark.heavy
@FEW_EXAMPLES
@given(
    clients=st.integers(1, 60),
    target=st.integers(1, 16),
    start_s=st.sampled_from([3, 30, 120]),
    service_s=st.sampled_from([1, 7, 60]),
    slowdown=st.sampled_from([0, 0.02, 0.3]),
)
def test_any_closed_loop_settles_at_concurrency_over_target(
    clients, target, start_s, service_s, slowdown
):
    check_closed_loop_settles(clients, target, start_s, service_s, slowdown)


def check_random_arrivals_settle(replicas_of_load, start_s, service_s, seed):
    scenario = Scenario(start_s=start_s, service_s=service_s, seed=seed)
    rate = 5 * replicas_of_load / service_s
    scenario.play(2000, rate)
    sizes = scenario.play(1000, rate)
    assert set(sizes) <= {math.ceil(share * replicas_of_load) for share in (0.9, 1, 1.1)}
    assert len(without_repeats(sizes)) <= 2


def test_random_arrivals_settle_at_concurrency_over_target():
    check_random_arrivals_settle(replicas_of_load=2.5, start_s=30, service_s=7, seed=0)


@pytest.mark.heavy
@FEW_EXAMPLES
@given(
    replicas_of_load=st.floats(0.2, 9),
    start_s=st.sampled_from([30, 120]),
    service_s=st.sampled_from([2, 7]),
    seed=st.integers(0, 99),
)
def test_any_random_arrivals_settle_at_concurrency_over_target(
    replicas_of_load, start_s, service_s, seed
):
    check_random_arrivals_settle(replicas_of_load, start_s, service_s, seed)


@pytest.mark.parametrize("slowdown", [0, 0.02])
@pytest.mark.parametrize("start_s", [3, 120])
@pytest.mark.heavy
def test_the_size_follows_a_closed_loop_up_and_down(start_s, slowdown):
    scenario = Scenario(min_replicas=2, max_replicas=8, start_s=start_s, slowdown=slowdown)
    for clients, need in [(23, 5), (60, 8), (23, 5), (0, 2)]:
        assert scenario.play(60 + 6 * start_s, clients=clients)[-1] == need


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("service_s", [2, 7, 30])
def test_a_load_worth_1_4_replicas_has_two_for_an_hour(service_s, seed):
    scenario = Scenario(service_s=service_s, seed=seed)
    scenario.play(2000, rate=7 / service_s)
    assert set(scenario.play(3600, rate=7 / service_s)) == {2}


@pytest.mark.parametrize("slowdown", [0, 0.02])
@pytest.mark.parametrize("need", [1, 3, pytest.param(12, marks=pytest.mark.heavy)])
def test_scaling_from_zero_overshoots_at_most_twofold(need, slowdown):
    scenario = Scenario(min_replicas=0, slowdown=slowdown)
    sizes = scenario.play(3000, rate=(need - 0.6) * 5 / (7 * (1 + 4 * slowdown)))
    assert max(sizes) <= 2 * need
    assert sizes[-1] == need


def test_it_does_not_scale_down_if_larger_batches_would_exceed_the_target():
    # Two replicas run fewer requests in all than one's target of 5, but one alone would run 7.7.
    scenario = Scenario(start_s=30, slowdown=0.15)
    scenario.play(600, rate=0.55, evenly=True)
    assert set(scenario.play(1000, rate=0.55, evenly=True)) == {2}
    assert statistics.mean(sample.running for sample in scenario.run.samples[-1000:]) < 5


def test_a_smaller_fleet_that_proved_too_slow_is_seldom_tried_again():
    # Two replicas run 3.8 requests in all, which looks as if one would do, but it would run 7.2.
    scenario = Scenario(start_s=30, slowdown=0.2, spread=0)
    scenario.play(600, rate=0.46, evenly=True)
    assert scenario.play(1000, rate=0.46, evenly=True).count(2) > 950


def test_a_one_off_batch_is_not_taken_for_sustained_demand():
    scenario = Scenario()
    scenario.play(300, rate=0.3)
    scenario.submit(500)
    assert max(scenario.play(900, rate=0.3)) <= 4
    assert (scenario.latest.desired, scenario.latest.queued) == (1, 0)


def test_a_large_step_in_open_loop_load_is_met_in_one_start():
    scenario = Scenario(start_s=120, container_concurrency=8, spread=0.9)
    scenario.play(600, rate=0.4)
    sizes = scenario.play(900, rate=6)  # which needs 8.4 replicas
    assert sizes[15] >= 9 and max(sizes) <= 25 and sizes[-1] in (9, 10)
    assert not any(sample.queued for sample in scenario.run.samples[600 + 220 :])
    assert not any(outcome.failure for outcome in scenario.run.outcomes)


@pytest.mark.parametrize(("before_s", "after_s", "size"), [(2, 18, 8), (18, 2, 1)])
def test_the_size_follows_a_change_in_the_length_of_answers(before_s, after_s, size):
    scenario = Scenario(start_s=30, service_s=before_s)
    scenario.play(900, rate=2.1)
    scenario.service_s = after_s
    assert abs(scenario.play(500, rate=2.1)[-1] - size) <= 1


def test_replicas_that_are_full_before_the_target_are_not_left_with_a_queue():
    scenario = Scenario(target=16, max_sequences=4, start_s=30)
    scenario.play(900, rate=3)
    assert set(scenario.play(600, rate=3)) <= {7, 8, 9}
    assert statistics.mean(sample.queued for sample in scenario.run.samples[-600:]) < 1


def test_new_replicas_take_the_requests_queued_behind_a_long_one():
    scenario = Scenario(target=1, container_concurrency=1)
    scenario.submit(4, service_s=1000)
    scenario.play(150)
    assert [replica.running for replica in scenario.fleet.replicas.values()] == [1, 1, 1, 1]


def test_refused_requests_count_as_load():
    scenario = Scenario(container_concurrency=5, start_s=600)
    assert scenario.play(400, rate=20)[-1] >= 28  # the replicas that 20 a second need
    assert scenario.latest.running == 5
    assert any(outcome.failure.startswith("HTTP 429") for outcome in scenario.run.outcomes)


@pytest.mark.parametrize(("start_s", "hold_s"), [(4, 10), (120, 220)])
def test_an_idle_service_goes_to_zero_after_a_hold_that_follows_the_start_time(start_s, hold_s):
    scenario = Scenario(min_replicas=0, start_s=start_s)
    scenario.submit(service_s=1)
    sizes = scenario.play(3600)
    assert without_repeats(sizes) == [1, 0]
    assert sizes.count(1) == pytest.approx(start_s + hold_s, abs=5)


@pytest.mark.heavy
def test_a_restarted_autoscaler_causes_no_dip_and_still_scales_down():
    scenario = Scenario()
    scenario.play(900, clients=18)
    scenario.restart_autoscaler()
    assert set(scenario.play(600, clients=18)) == {4}
    scenario.restart_autoscaler()
    sizes = scenario.play(600)
    assert (set(sizes[:200]), sizes[-1]) == ({4}, 1)


def test_missing_metrics_are_not_taken_for_idleness():
    scenario = Scenario(min_replicas=0, start_s=5)
    scenario.play(200, clients=18)
    scenario.metrics_available = False
    assert set(scenario.play(300, clients=18)) == {4}
    assert scenario.play(100, clients=38)[-1] == 8, "it grows by the replicas' own counts"
    assert scenario.play(300)[-1] == 1, "the last one stays, for requests that cannot be seen"


def test_a_gateway_that_cannot_be_read_is_taken_to_be_like_the_others():
    traffic = Traffic(arrivals_per_s=2, mean_running=10, running=10)
    doubled = Traffic(arrivals_per_s=4, mean_running=20, running=20)
    assert extrapolate_traffic(traffic, running_on_replicas=20) == doubled


@pytest.mark.parametrize(("clients", "size"), [(8, 2), (18, 4)])
def test_a_service_whose_every_replica_has_stalled_does_not_grow(clients, size):
    scenario = Scenario(start_s=30)
    assert scenario.play(200, clients=clients)[-1] == scenario.latest.ready == size
    for replica_id in scenario.fleet.replicas:
        scenario.stall(replica_id)
    assert max(scenario.play(150, rate=size)) <= size
    assert scenario.latest.queued > 100 * size, "a healthy service would grow for this queue"


def test_a_lone_replica_that_stalls_is_replaced():
    scenario = Scenario(start_s=30)
    scenario.play(100, rate=0.3)
    scenario.stall(next(iter(scenario.fleet.replicas)))
    assert scenario.play(100, rate=0.3)[-1] == 2
    assert scenario.latest.queued == 0


def test_batches_that_follow_a_closed_loop_do_not_keep_its_replicas():
    scenario = Scenario(service_s=2, start_s=30, spread=0.1)
    assert scenario.play(200, clients=40)[-1] == 8
    for _ in range(40):
        scenario.submit(40)
        sizes = scenario.play(8)
    assert max(sizes) <= 4


def test_a_closed_loop_of_very_long_requests_scales_down():
    scenario = Scenario(target=1, container_concurrency=1, service_s=700)
    assert scenario.play(2000, clients=10)[-1] == 10
    assert scenario.play(2000, clients=3)[-1] == 3


def test_one_stalled_replica_is_replaced_and_does_not_stop_a_scale_up():
    scenario = Scenario(start_s=30, container_concurrency=8)
    assert scenario.play(900, rate=6.8, evenly=True)[-1] == 10
    scenario.stall(next(iter(scenario.fleet.replicas)))
    assert scenario.play(5, rate=6.8, evenly=True)[-1] == 11
    assert scenario.play(150, rate=20.4, evenly=True)[-1] >= 29
    assert scenario.latest.queued == 0
    assert not any(outcome.failure for outcome in scenario.run.outcomes)


@pytest.mark.parametrize("evenly", [True, False])
def test_an_rps_target_counts_arrivals_whatever_they_cost(evenly):
    scenario = Scenario(metric="rps", target=4, service_s=1, start_s=30)
    assert scenario.play(600, rate=10, evenly=evenly)[-1] == 3
    assert scenario.play(300, rate=2, evenly=evenly)[-1] == 1


AMOUNT = st.one_of(st.just(0.0), st.floats(0.001, 1e5))
TRAFFIC = st.builds(Traffic, **dict.fromkeys(Traffic._fields, AMOUNT))


@given(
    ticks=st.lists(st.tuples(TRAFFIC, st.integers(0, 9), st.booleans()), max_size=30),
    metric=st.sampled_from(["concurrency", "rps"]),
)
def test_any_decision_is_in_bounds_has_a_reason_and_never_shrinks_on_missing_metrics(ticks, metric):
    policy, size = Policy(), 5
    for now_s, (traffic, ready, metrics_complete) in enumerate(ticks):
        observation = Observation(
            scaling=Scaling(1, 9, metric, 5),
            traffic=traffic,
            size=size,
            ready=ready,
            start_s=1,
            metrics_complete=metrics_complete,
        )
        decision = policy(observation, now_s)
        replicas = decision.replicas
        assert 1 <= decision.needed <= replicas <= 9 and decision.reason
        assert metrics_complete or replicas >= size
        size = replicas
