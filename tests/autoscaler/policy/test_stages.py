"""Tests each stage of the policy alone, and the reasons that are made from their terms."""

import math
import re

import pytest

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.demand import Demand, DemandEstimator
from autoscaler.policy.observation import Observation, Traffic
from autoscaler.policy.policy import Policy
from autoscaler.policy.recommend import Recommendation, recommend
from autoscaler.policy.service_time import ServiceTime
from autoscaler.policy.stabilize import Stabilizer
from manifests.spec import LatencyObjective, Scaling
from tests.autoscaler.policy.scenario import Scenario

CONFIG = PolicyConfig()
SEEN = Observation(Scaling(0, 20, target=5), Traffic(running=1), size=4, ready=4, start_s=60)


def demand_after(seconds, traffic_at):
    estimator = DemandEstimator(CONFIG)
    for now_s in range(seconds):
        observation = SEEN._replace(traffic=traffic_at(now_s), concurrency_limit=5)
        demand = estimator.estimate(observation, now_s)
    return demand


def full(waiting, **rates):
    """Returns the traffic of four full replicas, which finish ten requests of 2 s each second."""
    return Traffic(
        completions_per_s=10,
        service_s_per_s=20,
        mean_running=20,
        running=20,
        mean_waiting=waiting,
        waiting=waiting,
        **rates,
    )


def test_a_level_queue_whose_clients_wait_their_turn_is_a_closed_loop():
    demand = demand_after(20, lambda _: full(waiting=30, arrivals_per_s=10))
    assert (demand.source, demand.load) == ("closed loop", 50)


def test_a_level_queue_that_refuses_requests_is_an_open_loop():
    demand = demand_after(60, lambda _: full(waiting=1000, arrivals_per_s=30, refusals_per_s=20))
    assert (demand.source, demand.load) == ("offered load", pytest.approx(60))


def test_a_growing_queue_is_projected_over_a_start():
    demand = demand_after(10, lambda now_s: full(waiting=5 * (now_s + 1), arrivals_per_s=15))
    assert demand.backlog == pytest.approx(50 + 5 * 60)


def test_one_late_reading_is_no_closed_loop():
    estimator = DemandEstimator(CONFIG)
    for now_s in [*range(20), 29]:
        traffic = full(waiting=5 * now_s, arrivals_per_s=11)
        assert estimator.estimate(SEEN._replace(traffic=traffic), now_s).source == "offered load"


def clients_traffic(clients):
    """Returns the traffic of a closed loop on a busy machine, which ends 4 requests a second."""
    return Traffic(
        arrivals_per_s=4,
        completions_per_s=4,
        service_s_per_s=13,
        mean_running=clients,
        running=clients,
    )


@pytest.mark.parametrize("readings", [[18, 17, 17.5], [18, 18, 18, 9], [20, 16]])
def test_a_closed_loop_that_is_no_longer_level_keeps_its_replicas_until_clients_leave(readings):
    policy, size, sizes = Policy(), 3, []
    for now_s, clients in enumerate([13] * 200 + [18] * 10 + readings * 12 + [12, 13] * 10):
        seen = SEEN._replace(traffic=clients_traffic(clients), size=size, ready=size)
        sizes.append(size := policy(seen, now_s).replicas)
    assert sizes[199] == sizes[-1] == 3
    assert set(sizes[209:-20]) == {4}


def test_an_edit_of_the_metric_does_not_mix_units():
    estimator, traffic = DemandEstimator(CONFIG), full(waiting=0, arrivals_per_s=10)
    for now_s in range(100):
        estimator.estimate(SEEN._replace(traffic=traffic), now_s)
    by_rate = SEEN._replace(traffic=traffic, scaling=Scaling(0, 20, "rps", 3))
    assert estimator.estimate(by_rate, 100).load == pytest.approx(10)


def test_an_idle_service_s_decision_never_changes():
    policy, idle = Policy(), Observation(Scaling(1, 8), Traffic(), size=1, ready=1, start_s=60)
    decisions = [policy(idle, now_s) for now_s in range(300)]
    assert len(set(decisions[20:])) == 1
    assert {decision.reason for decision in decisions} == {"at the minimum: idle"}


def test_the_service_time_is_fitted_over_batch_sizes():
    fit = ServiceTime(CONFIG)
    for batch in [4] * 200 + [20] * 200:
        service_s = 2 + 0.2 * batch
        rate = 4 * batch / service_s
        traffic = Traffic(
            arrivals_per_s=rate,
            completions_per_s=rate,
            service_s_per_s=4 * batch,
            mean_running=4 * batch,
        )
        fit.add(SEEN._replace(traffic=traffic), elapsed_s=1)
    assert (fit.at_s(10), fit.at_s(40)) == pytest.approx((4, 10), rel=0.05)


@pytest.mark.parametrize(
    ("low", "high", "count"), [(14, 24, 4), (19, 21, 4), (21, 31, 6), (8, 12, 3), (0, 1, 1)]
)
def test_the_count_moves_only_when_the_load_is_surely_past_it(low, high, count):
    demand = Demand("offered load", 5, (low + high) / 2, low, high)
    assert recommend(demand, 4, SEEN, CONFIG).replicas == count


def test_with_an_objective_the_count_grows_once_the_load_is_likely_past_it():
    demand = Demand("offered load", 5, load=21, low=18, high=24)
    with_objective = SEEN._replace(scaling=Scaling(objective=LatencyObjective(2)))
    assert [recommend(demand, 4, s, CONFIG).replicas for s in (SEEN, with_objective)] == [4, 5]


def test_a_stalled_replica_is_no_capacity():
    demand = Demand("closed loop", 5, 20, 20, 20)
    assert recommend(demand, 4, SEEN._replace(stalled=1), CONFIG).replicas == 5


def test_after_a_sudden_drop_replicas_are_kept_but_not_needed():
    stabilizer, demand = Stabilizer(CONFIG), Demand("offered load", 5)
    counts = []
    for now_s in range(400):
        recommendation = Recommendation(4 if now_s < 200 else 1)
        needed, kept = stabilizer.stabilize(recommendation, demand, SEEN, 0, now_s)
        counts.append((needed.replicas, kept.replicas))
    assert counts[199:] == [(4, 4)] + [(1, 4)] * 120 + [(1, 1)] * 80


def count_in(reason):
    """Returns the replica count that a reader would take from a reason."""
    for pattern in ("keeping", "starting", ", and", "confirm", "need"):
        if match := re.search(rf"{pattern} (\d+)", reason):
            return int(match[1])
    assert reason == "idle"
    return 0


@pytest.mark.parametrize("limit", [None, 7])
def test_every_reason_accounts_for_its_count(limit):
    scenario = Scenario(min_replicas=0, start_s=30, container_concurrency=limit)
    phases = [(90, 4, 0), (400, 0.2, 0)] * 5 + [(120, 0, 23), (1000, 0, 0)]
    reasons = []
    for seconds, rate, clients in phases:
        for _ in range(seconds):
            scenario.play(1, rate, clients)
            decision = scenario._scaler.decision
            assert count_in(decision.reason) == decision.replicas, decision.reason
            reasons.append(decision.reason)
    sums = re.findall(
        r"([\d.]+) requests at once \(([\d.]+)/s of ([\d.]+) s each\) need (\d+)",
        "\n".join(reasons),
    )
    assert len(sums) > 100
    for load, rate, service_s, count in (map(float, terms) for terms in sums):
        assert rate * service_s == pytest.approx(load, rel=0.02, abs=0.06)
        assert math.ceil((load - 0.11) / 5) <= count <= math.ceil((load + 0.06) / 5)
    assert any(re.match(r"keeping \d+ for \d+ s more", reason) for reason in reasons)
    assert any("a burst that is due" in reason for reason in reasons)


def test_the_reason_after_a_first_request_does_not_pass_a_bound_off_as_the_need():
    scenario = Scenario(min_replicas=0, start_s=30)
    scenario.play(5, 0, 0)
    scenario.play(1, 0.3, 0)
    assert scenario._scaler.decision.reason == (
        "up to 13.1 requests at once could need 3 at a target of 5, "
        "of which the requests so far confirm 1"
    )
