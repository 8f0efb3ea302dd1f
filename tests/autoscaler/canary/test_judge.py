"""Feeds a judge a reading each second, and stores what it says as a fleet would."""

import json

import pytest

from autoscaler.canary.judge import CanaryJudge
from autoscaler.canary.progress import Progress
from autoscaler.replica_plan import ReplicaInfo
from autoscaler.revisions import RolloutHistory, TrafficSplit
from benchmarks.canary.rollout import Fault, Load, Rollout
from manifests.spec import CanaryPlan
from serve.protocol import ReplicaStatus, Results, latency_bucket

PLAN = CanaryPlan((10, 50), step_s=30, step_requests=100)
READY = ReplicaStatus(phase="ready")


def trials(count, per_token_s=0.02, first_token_s=0.1, level=0, **fields):
    return Results(
        trials=count,
        timed_trials=count,
        trial_per_token={level: {latency_bucket(per_token_s): count}},
        trial_first_token={level: {latency_bucket(first_token_s): count}},
        **fields,
    )


class Judged:
    def __init__(self):
        self.progress, self.now_s, self.writes = Progress(revision="b", plan=PLAN), 0, 0
        self.revisions = "ab"  # of each ready replica
        self.elect()

    def elect(self):
        self._judge = CanaryJudge(self.now_s)

    def run(self, seconds, canary=None, stable=None, has_share=True, stores=True):
        results = {"a": stable or trials(90), "b": canary or Results()}
        for _ in range(seconds):
            self.now_s += 1
            history = RolloutHistory("a", "b", progress=self.progress)
            split = TrafficSplit("b", history, self.progress.percent)
            if not split.is_judged:
                break
            replicas = [ReplicaInfo("", revision, "", READY, 0) for revision in self.revisions]
            unix_s = 1000 + self.now_s
            new = self._judge.update(split, replicas, results, has_share, self.now_s, unix_s)
            if new and stores:
                self.progress = Progress.from_json(json.loads(json.dumps(new.to_json())))
                assert self.progress == new
                self.writes += 1
        return self.progress.phase, self.progress.percent


def test_an_equal_canary_takes_each_step_for_its_time_and_is_promoted():
    judged = Judged()
    assert judged.run(29, trials(10)) == ("progressing", 10)
    assert judged.run(30, trials(10)) == ("progressing", 50)
    assert judged.run(1, trials(10)) == ("promoted", 50)
    assert [(event.time_s, event.reason) for event in judged.progress.events] == [
        (1001, "CanaryStarted"),
        (1030, "CanaryAdvanced"),
        (1060, "CanaryPromoted"),
    ]
    assert judged.writes == 7


@pytest.mark.parametrize("canary", [None, Results(trials=10, caller_errors=10)])
def test_time_alone_or_callers_own_errors_decide_nothing(canary):
    judged = Judged()
    assert judged.run(100, canary) == ("progressing", 10)
    assert judged.progress.message == "step 1 of 2, at 10%: 0 of 100 requests judged, 30 of 30 s"


def test_an_idle_canary_costs_no_writes_and_one_that_is_not_ready_has_not_begun():
    judged = Judged()
    judged.run(50, has_share=False)
    assert (judged.writes, "waiting for the canary" in judged.progress.message) == (0, True)
    judged.run(500)
    assert judged.writes == 4


@pytest.mark.parametrize(
    ("canary", "reason"),
    [
        (trials(10, failed_trials=10), "failed on 20 of 20 requests, and the stable revision on 0"),
        (trials(10, lost_trials=1), "it failed on"),
        (
            trials(10, per_token_s=0.04),
            "time per token of 39.5 ms against the stable revision's 19",
        ),
        (trials(10, first_token_s=2), "time to first token of 2.1 s"),
    ],
)
def test_a_worse_canary_is_rolled_back_with_the_reason(canary, reason):
    judged = Judged()
    assert judged.run(1, canary) == ("progressing", 10), "ten requests are too few"
    assert judged.run(9, canary) == ("rolled back", 10)
    assert reason in judged.progress.message


@pytest.mark.parametrize("latency", ["per_token_s", "first_token_s"])
def test_a_canary_that_is_busier_only_for_being_slow_is_rolled_back(latency):
    assert Judged().run(5, trials(10, level=4, **{latency: 0.4})) == ("rolled back", 10)


def test_a_canary_with_too_few_replicas_may_be_slow_until_its_backlog_has_gone():
    judged, busy = Judged(), trials(10, per_token_s=0.08, level=4)
    judged.progress = Progress(revision="b", plan=CanaryPlan((50,), step_s=300))
    judged.revisions = "aab"
    assert judged.run(100, busy) == ("progressing", 50)
    judged.revisions = "aabb"
    judged.elect()
    assert judged.run(60, busy) == ("progressing", 50)
    assert judged.run(5, busy) == ("rolled back", 50)


@pytest.mark.parametrize(
    ("revisions", "stable_level", "is_compared"),
    [("aaaab", 0, False), ("aaaab", 4, True), ("ab", 0, True)],
)
def test_a_promotion_says_if_the_latency_could_not_be_compared(
    revisions, stable_level, is_compared
):
    judged = Judged()
    judged.progress = Progress(revision="b", plan=CanaryPlan((50,), step_s=30))
    judged.revisions = revisions
    assert judged.run(40, trials(10, level=4), trials(10, level=stable_level)) == ("promoted", 50)
    assert ("by errors alone" not in judged.progress.message) == is_compared


def test_neither_an_outage_of_both_nor_one_lost_replica_condemns_a_canary():
    judged = Judged()
    judged.run(2, trials(10))
    judged.run(1, trials(10, lost_trials=40))
    judged.run(5, trials(10, failed_trials=10), trials(90, failed_trials=90))
    assert judged.run(60, trials(10))[0] == "promoted"


def test_a_canary_in_doubt_needs_more_requests_but_is_not_held_for_ever():
    judged = Judged()
    judged.run(1, trials(10, failed_trials=2))
    assert judged.run(48, trials(10)) == ("progressing", 10)
    assert "it may be worse" in judged.progress.message
    assert judged.run(1, trials(10)) == ("progressing", 50)


def test_a_new_leader_has_the_step_and_the_evidence():
    judged = Judged()
    judged.run(1, trials(10, failed_trials=3))
    judged.run(11, trials(10))
    judged.elect()
    assert judged.run(1, trials(10, failed_trials=2)) == ("rolled back", 10)
    assert "failed on 5 of 130" in judged.progress.message


def test_nothing_is_lost_while_the_progress_cannot_be_stored():
    judged = Judged()
    assert judged.run(5, trials(10, failed_trials=3), stores=False) == ("progressing", 10)
    assert judged.run(2)[0] == "rolled back"
    assert "failed on 15 of 50" in judged.progress.message


@pytest.mark.parametrize("damage", [{"step": 3}, {"step": 0}, {"phase": "x"}, {"plan": None}])
def test_damaged_progress_reads_as_none(damage):
    assert Progress.from_json(Progress(revision="b", plan=PLAN).to_json() | damage) is None


@pytest.mark.heavy
@pytest.mark.parametrize("fault", [Fault(error_share=0.1), Fault(slowdown=2)], ids=str)
def test_a_simulated_bad_canary_is_stopped_within_200_of_its_requests(fault):
    for seed in range(3):
        verdict = Rollout(Load(10), fault, seed).run()
        assert (verdict.phase, verdict.requests <= 200) == ("rolled back", True)


@pytest.mark.heavy
@pytest.mark.parametrize("slowdown", [2, 4])
def test_a_simulated_slow_canary_is_stopped_though_half_of_the_load_makes_it_busier(slowdown):
    verdict = Rollout(Load(2), Fault(slowdown=slowdown), 0, CanaryPlan((50,), step_s=60)).run()
    assert (verdict.phase, verdict.requests <= 200) == ("rolled back", True)


@pytest.mark.heavy
def test_a_simulated_equal_canary_is_promoted_though_a_step_overloads_it():
    plan = CanaryPlan((5, 90), step_s=60, step_requests=50)
    assert Rollout(Load(20), Fault(), 0, plan).run().phase == "promoted"
