"""Edits to a manifest, played through the line-up, the plans and the routes."""

from dataclasses import replace

import pytest

from autoscaler.fleets.interface import ServiceState
from autoscaler.policy.observation import Decision, Traffic
from autoscaler.replica_plan import ReplicaInfo, plan_revisions
from autoscaler.revisions import RolloutHistory, ServiceDecision, resolve_split
from autoscaler.routes import build_routes
from autoscaler.scaler import ServiceScaler
from manifests.spec import Scaling, ServiceSpec
from serve.protocol import ReplicaStatus


class Play:
    """A revision is a letter. Its replicas are capitals once they are ready."""

    def __init__(self, fleet="AAA", low=1):
        self.fleet, self.history = fleet, RolloutHistory()
        self.service = ServiceSpec("demo", "default", "demo", "", Scaling(low, 9, target=2))
        self.step("a")

    def step(self, latest, percent=None, sizes=(3, 3, 1), **facts):
        replicas = tuple(
            ReplicaInfo(
                str(n), r.lower(), "", ReplicaStatus(phase="ready" if r < "a" else "loading"), 1
            )
            for n, r in enumerate(self.fleet)
        )
        traffic_split = resolve_split(self.history, latest, percent, replicas, **facts)
        self.history = traffic_split.history
        self.state = ServiceState(self.service, replicas, sizes[0], traffic_split=traffic_split)
        (self.route,) = build_routes([self.state], "")
        sizing = ServiceDecision(*(Decision(size, "") for size in sizes))
        plans = plan_revisions(replicas, traffic_split.sizes(sizing), room=99)
        gone = {int(replica.id) for plan in plans.values() for replica in plan.drain}
        self.fleet = "".join(r for n, r in enumerate(self.fleet) if n not in gone)
        self.fleet += "".join(revision * plan.start for revision, plan in plans.items())
        served = "".join(endpoint.revision for endpoint in self.route.endpoints)
        return self.fleet, served, self.route.canary_revision, self.route.canary_percent

    def load(self):
        self.fleet = self.fleet.upper()


@pytest.fixture
def split():
    play = Play()
    assert play.step("b", 10) == ("AAAb", "aaa", "b", 0), "no share until it has been ready"
    play.load()
    assert play.step("b", 10) == ("AAAB", "aaab", "b", 10)
    assert play.route.revisions == ("a", "b")
    return play


def test_a_first_revision_takes_everything():
    play = Play("")
    assert play.step("a", 10) == ("aaa", "", "", 0)
    play.load()
    assert play.step("a", 10) == ("AAA", "aaa", "", 0)


def test_the_percentage_restarts_nothing(split):
    for percent in (90, 0, 10):
        assert split.step("b", percent) == ("AAAB", "aaab", "b", percent)


def test_a_promotion_drains_old_replicas_only_as_new_ones_become_ready(split):
    assert split.step("b") == ("AABbb", "aaab", "", 0)
    assert split.step("b") == ("AABbb", "aab", "", 0)
    split.load()
    assert split.step("b")[0] == "BBB"
    assert split.step("b", 10) == ("BBB", "bbb", "", 0), "what is rolled out is no canary again"


@pytest.mark.parametrize("percent", [None, 10])
def test_a_rollback_takes_the_canary_out_at_once_though_the_stable_one_must_grow(split, percent):
    assert split.step("a", percent, sizes=(4,)) == ("AAAa", "aaa", "", 0)
    assert split.route.revisions == ("a",)


def test_a_second_canary_takes_the_share_when_it_is_ready(split):
    assert split.step("c", 10) == ("AAABc", "aaab", "b", 10)
    assert split.step("c", 10, faulty="c") == ("AAABc", "aaab", "b", 10)
    split.load()
    assert split.step("c", 10) == ("AAAC", "aaac", "c", 10)


def test_the_first_canary_gives_way_to_a_second_that_finds_no_gpu(split):
    assert split.step("c", 10, starved=True) == ("AAAc", "aaa", "c", 0)


def test_a_canary_that_is_down_has_no_share_unless_it_only_sleeps(split):
    split.fleet = "AAA"
    assert split.step("b", 10) == ("AAAb", "aaa", "b", 0)
    split.service = replace(split.service, scaling=Scaling(0, 9))
    assert split.step("b", 10)[3] == 10
    assert split.step("b", 10, faulty="b")[3] == 0


def test_the_last_good_revision_scales_on_while_the_latest_fails():
    play = Play()
    assert play.step("b") == ("AAAbbb", "aaa", "", 0)
    assert play.step("b", sizes=(4,), faulty="b") == ("AAAba", "aaa", "", 0)
    assert play.route.revisions == ("a", "b")


def test_each_revision_is_sized_for_its_share_and_the_whole_for_a_promotion(split):
    def users(count):
        return Traffic(count, 0, count, count, count, 0, count, 0)

    sizer, sizes = ServiceScaler(first_start_s=1), (3, 3, 1)
    for now_s in range(120):
        split.step("b", 70, sizes)
        split.load()
        sizing = sizer.decide(split.state, users(10), users(7), True, now_s)
        sizes = [decision.replicas for decision in sizing]
    assert (sizes, "".join(sorted(split.fleet))) == ([5, 2, 4], "AABBBB")


def test_an_idle_canary_is_started_once_and_may_then_sleep():
    play, sizer, sizes, seen = Play("A", low=0), ServiceScaler(first_start_s=1), (0,), set()
    for now_s in range(60):
        seen.add(play.step("b", 10, sizes)[1])
        play.load()
        sizes = [d.replicas for d in sizer.decide(play.state, Traffic(), Traffic(), True, now_s)]
    assert "b" in "".join(seen)
    assert play.step("b", 10, sizes) == ("", "", "b", 10)
