"""Tests the learning through a canary, with one simulated fleet for each revision."""

from dataclasses import replace

import pytest

from autoscaler.fleets.interface import ServiceState
from autoscaler.observability.status import describe_service
from autoscaler.policy.decision import Decision
from autoscaler.policy.observation import Traffic
from autoscaler.revisions import RolloutHistory, TrafficSplit
from autoscaler.scaler import ServiceScaler
from loadtest.simulator.simulation import Simulation, SimulationSetup
from loadtest.workload import Lengths, from_steps, parse_steps
from manifests.spec import LatencyObjective, Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile

pytestmark = pytest.mark.heavy

SERVICE = ServiceSpec(
    "demo", "default", "demo", "", Scaling(1, 40, objective=LatencyObjective(2, 0.03))
)
ONLY_A = TrafficSplit("a", RolloutHistory("a"))
SPLIT = TrafficSplit("b", RolloutHistory("a", "b"), 20)
ONLY_B = TrafficSplit("b", RolloutHistory("b"))


class Revision(Simulation):
    """Leaves the decision to the caller, and keeps the traffic for it."""

    def _decide(self, traffic):
        self.traffic = traffic


class Rollout:
    """Runs `a` alone, and then beside a canary `b` with this profile and a slower start."""

    def __init__(self, **profile):
        self.scaler = ServiceScaler(30)
        self.revisions = {
            "a": Revision(SimulationSetup(SERVICE, LatencyProfile(), 30, 3)),
            "b": Revision(SimulationSetup(SERVICE, LatencyProfile(**profile), 50, 0)),
        }
        self.run(ONLY_A, 120, a=10)
        self.run(SPLIT, 55, a=10)
        self.run(SPLIT, 240, a=8, b=2)

    def run(self, split, seconds, **rates):
        for name, rate in rates.items():
            revision = self.revisions[name]
            steps = parse_steps(f"{seconds}s@{rate}")
            requests, _ = from_steps(steps, Lengths(256, 128, 0.3), int(revision.now_s + rate))
            revision.schedule(r._replace(at_s=r.at_s + revision.now_s) for r in requests)
        for _ in range(seconds):
            self._step(split)

    def _step(self, split):
        a, b = self.revisions.values()
        a.advance()
        b.advance()
        replicas = tuple(
            replace(replica, revision=name, id=name + replica.id)
            for name, revision in self.revisions.items()
            for replica in revision.fleet.state(a.now_s).replicas
        )
        state = ServiceState(SERVICE, replicas, a.fleet.size + b.fleet.size, traffic_split=split)
        traffic = Traffic._make(map(sum, zip(a.traffic, b.traffic, strict=True)))
        sizes = split.sizes(self.scaler.decide(state, traffic, b.traffic, True, a.now_s))
        for name, revision in self.revisions.items():
            revision.reconcile(Decision(sizes.get(name, 0), ""))
        self.state = state

    @property
    def objective(self):
        return describe_service(self.state, self.scaler)["objective"]


@pytest.mark.parametrize("unready_s", [0, 3])
def test_a_promoted_canary_keeps_its_capacity_and_its_start_time(unready_s):
    rollout = Rollout(step_per_sequence_s=0.001)
    before = rollout.objective
    assert before["canary_capacity"] < before["capacity"] / 2
    if unready_s:
        rollout.run(TrafficSplit("b", RolloutHistory("a")), unready_s, a=8, b=2)
    rollout.run(ONLY_B, 1, a=8, b=2)
    after, stored = rollout.objective, rollout.scaler.learnt_target.stored
    assert after["capacity"] == pytest.approx(before["canary_capacity"], rel=0.1)
    assert after["attainment"] == pytest.approx(before["attainment"], abs=0.01)
    assert (stored.revision, after["canary_capacity"], rollout.scaler.start_s) == ("b", None, 50)
    assert rollout.revisions["b"].fleet.size >= 25 / after["capacity"]


def test_a_bad_canary_is_reported_and_leaves_the_stable_revisions_learning():
    bad, good = Rollout(step_s=0.035), Rollout()
    during = bad.objective
    assert during["unreachable"].startswith("for the canary, no number of replicas")
    (note,) = describe_service(bad.state, bad.scaler)["notes"]
    assert note.startswith("for the canary, no number of replicas")
    assert not describe_service(good.state, good.scaler)["notes"]
    assert during["attainment"] < good.objective["attainment"] - 0.1
    assert f"at {during['capacity']:.3g} each" in bad.scaler.decision.stable.reason
    learnt = [rollout.scaler.learnt_target.learner.learnt() for rollout in (bad, good)]
    assert learnt[0].correction == pytest.approx(learnt[1].correction)
    assert learnt[0].capacity == pytest.approx(learnt[1].capacity)
    bad.run(ONLY_A, 1, a=10)
    assert bad.objective["unreachable"] == ""
    assert bad.objective["attainment"] == pytest.approx(during["attainment"], abs=0.01)
    assert bad.scaler.learnt_target.stored.revision == "a"
