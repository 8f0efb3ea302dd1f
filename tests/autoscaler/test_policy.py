import itertools
import math

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from autoscaler.load import fill_in
from autoscaler.policy.observation import Observation, Traffic
from autoscaler.policy.policy import Policy
from manifests.spec import Scaling
from tests.autoscaler.rehearsal import Rehearsal

pytestmark = pytest.mark.heavy
FEW = settings(max_examples=15, phases=[Phase.generate])  # shrinking these takes minutes


def changes(sizes):
    return [size for size, _ in itertools.groupby(sizes)]


@FEW
@given(
    users=st.integers(1, 60),
    target=st.integers(1, 16),
    start_s=st.sampled_from([3, 30, 120]),
    service_s=st.sampled_from([1, 7, 60]),
    slowdown=st.sampled_from([0, 0.02, 0.3]),
)
def test_steady_streams_settle_at_concurrency_over_target(
    users, target, start_s, service_s, slowdown
):
    fleet = Rehearsal(
        high=40, target=target, start_s=start_s, service_s=service_s, slowdown=slowdown
    )
    need = min(40, math.ceil(users / target))
    assert max(fleet.run(6 * start_s + 8 * service_s + 200, users=users)) == need
    assert set(fleet.run(100, users=users)) == {need}


@FEW
@given(
    load=st.floats(0.2, 9),
    start_s=st.sampled_from([30, 120]),
    service_s=st.sampled_from([2, 7]),
    seed=st.integers(0, 99),
)
def test_random_arrivals_settle_at_concurrency_over_target(load, start_s, service_s, seed):
    fleet = Rehearsal(start_s=start_s, service_s=service_s, seed=seed)
    rate = 5 * load / (service_s + 0.125)  # a request ends half a step late
    fleet.run(2000, rate)
    sizes = fleet.run(1000, rate)
    assert set(sizes) <= {math.ceil(0.9 * load), math.ceil(load), math.ceil(1.1 * load)}
    assert len(changes(sizes)) <= 2


@pytest.mark.parametrize("slowdown", [0, 0.02])
@pytest.mark.parametrize("start_s", [3, 120])
def test_the_fleet_follows_streams_up_and_down(start_s, slowdown):
    fleet = Rehearsal(low=2, high=8, start_s=start_s, slowdown=slowdown)
    for users, need in [(23, 5), (60, 8), (23, 5), (0, 2)]:
        assert fleet.run(60 + 6 * start_s, users=users)[-1] == need


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("service_s", [2, 7, 30])
def test_a_load_worth_1_4_replicas_has_two_for_an_hour(service_s, seed):
    fleet = Rehearsal(service_s=service_s, seed=seed)
    fleet.run(2000, rate=7 / service_s)
    assert set(fleet.run(3600, rate=7 / service_s)) == {2}


@pytest.mark.parametrize("slowdown", [0, 0.02])
@pytest.mark.parametrize("need", [1, 3, 12])
def test_arrivals_at_zero_replicas_bring_no_flood(need, slowdown):
    fleet = Rehearsal(low=0, slowdown=slowdown)
    sizes = fleet.run(3000, rate=(need - 0.6) * 5 / (7 * (1 + 4 * slowdown)))
    assert max(sizes) <= 2 * need
    assert sizes[-1] == need


def test_a_smaller_fleet_that_would_not_fit_is_not_tried():
    # Two replicas carry 4.3 requests in all, and one would carry 7.5 of them.
    fleet = Rehearsal(start_s=30, slowdown=0.15)
    fleet.run(600, rate=0.54, even=True)
    assert set(fleet.run(1000, rate=0.54, even=True)) == {2}


def test_a_one_off_batch_is_not_taken_for_standing_demand():
    fleet = Rehearsal()
    fleet.run(300, rate=0.3)
    fleet.submit(500)
    assert max(fleet.run(900, rate=0.3)) <= 4
    assert (fleet.size, fleet.queue.waiting) == (1, 0)


def test_a_burst_that_recurs_finds_its_replicas_waiting_and_one_that_ends_frees_them():
    fleet = Rehearsal(start_s=30)
    for _ in range(2):
        fleet.run(100, rate=10)
        fleet.run(200, rate=1)
    assert min(fleet.run(100, rate=10) + fleet.run(200, rate=1)) >= 13
    assert fleet.run(600, rate=1)[-1] == 2


def cycles(fleet, count, burst_s=60, lull_s=190):
    """The replicas ready as each burst begins, and the fewest in the lull after it."""
    seen = []
    for _ in range(count):
        ready = len(fleet.state().ready)
        fleet.run(burst_s, rate=6)
        seen.append((ready, min(fleet.run(lull_s, rate=0.4))))
    return seen


@pytest.mark.parametrize(("metric", "target"), [("concurrency", 5), ("rps", 0.7)])
def test_bursts_on_a_period_are_met_just_in_time_until_they_stop(metric, target):
    fleet = Rehearsal(start_s=30, metric=metric, target=target)
    cycles(fleet, 5)
    assert all(8 <= ready <= 11 and lull <= 3 for ready, lull in cycles(fleet, 2))
    fleet.run(700, rate=0.4)
    assert set(fleet.run(500, rate=0.4)) == {1}


def test_a_burst_out_of_turn_ends_the_trust_in_a_period():
    fleet = Rehearsal(start_s=30)
    cycles(fleet, 6)
    cycles(fleet, 1, lull_s=80)
    assert all(lull >= 8 for _, lull in cycles(fleet, 2, lull_s=140))


def test_new_replicas_take_those_who_wait_behind_a_long_request():
    fleet = Rehearsal(target=1, container_concurrency=1)
    fleet.submit(4, service_s=1000)
    fleet.run(150)
    assert [len(machine.work) for machine in fleet.machines.values()] == [1, 1, 1, 1]


def test_refused_requests_count_as_load():
    fleet = Rehearsal(container_concurrency=5, start_s=600)
    assert 25 <= fleet.run(400, rate=20)[-1] <= 40
    assert fleet.refused


def test_idle_goes_to_zero_after_a_hold_that_follows_the_start_time_and_stays():
    for start_s, hold_s in [(4, 10), (120, 240)]:
        fleet = Rehearsal(low=0, start_s=start_s)
        fleet.submit(service_s=1)
        sizes = fleet.run(3600)
        assert changes(sizes) == [1, 0]
        assert sizes.count(1) == pytest.approx(start_s + hold_s, abs=5)


def test_a_restart_causes_no_dip_and_still_lets_it_shrink():
    fleet = Rehearsal()
    fleet.run(900, users=18)
    fleet.restart_autoscaler()
    assert set(fleet.run(600, users=18)) == {4}
    fleet.restart_autoscaler()
    sizes = fleet.run(600)
    assert (set(sizes[:200]), sizes[-1]) == ({4}, 1)


def test_unknown_is_not_idle():
    fleet = Rehearsal(low=0, start_s=5)
    fleet.run(200, users=18)
    fleet.visible = False
    assert set(fleet.run(300, users=18)) == {4}
    assert fleet.run(100, users=38)[-1] == 8, "it grows by the replicas' own counts"
    assert fleet.run(300)[-1] == 1, "the last one stays, for requests that cannot be seen"


def test_a_gateway_that_cannot_be_read_is_taken_to_be_like_the_others():
    seen = Traffic(arrivals_per_s=2, mean_running=10, running=10)
    assert fill_in(seen, 20) == Traffic(arrivals_per_s=4, mean_running=20, running=20)


def test_a_hung_replica_is_no_reason_to_grow():
    fleet = Rehearsal()
    fleet.run(100, users=3)
    fleet.stalled = True
    assert set(fleet.run(150, rate=1)) == {1}


@pytest.mark.parametrize("even", [True, False])
def test_rps_targets_count_arrivals_whatever_they_cost(even):
    fleet = Rehearsal(metric="rps", target=4, service_s=1, start_s=30)
    assert fleet.run(600, rate=10, even=even)[-1] == 3
    assert fleet.run(300, rate=2, even=even)[-1] == 1


AMOUNT = st.one_of(st.just(0.0), st.floats(0.001, 1e5))


@given(
    st.lists(
        st.tuples(st.builds(Traffic, *[AMOUNT] * 8), st.integers(0, 9), st.booleans()), max_size=30
    ),
    st.sampled_from(["concurrency", "rps"]),
)
def test_any_observations_give_a_reasoned_size_in_bounds_and_blindness_never_shrinks(ticks, metric):
    policy, size = Policy(), 5
    for now_s, (traffic, ready, whole) in enumerate(ticks):
        seen = Observation(Scaling(1, 9, metric, 5), traffic, size, ready, 1, whole)
        replicas, reason = policy(seen, now_s)
        assert 1 <= replicas <= 9 and reason
        assert whole or replicas >= size
        size = replicas
