"""Decides whether a canary takes its next step, is promoted, or is rolled back."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoscaler.canary.evidence import STOP_AT, add_block, at_any_load, count_compared
from autoscaler.canary.progress import ROLLED_BACK_REASON, CanaryEvent, Phase, Progress, Trials
from autoscaler.replica_plan import ReplicaInfo
from autoscaler.revisions import TrafficSplit
from manifests.spec import MIN_CANARY_REQUESTS
from serve.protocol import Histogram, Results, quantile_s

_BLOCK_TRIALS = 10  # of each revision
# With this much evidence against it, a canary needs so many times a step's requests to pass.
_DOUBT_AT, _REQUESTS_IN_DOUBT = 5, 5
_STORE_EVERY_S = 10  # a new leader lacks at most this much of the evidence
_BACKLOG_S = 60  # for so long, a canary may be busy with what an uneven share has left it


class Block(NamedTuple):
    """The results of both revisions over the same seconds, with enough trials of each."""

    canary: Results
    stable: Results
    is_share_even: bool  # a canary's replica has lately had no more requests than a stable one


def judge(progress: Progress, block: Block | None, served_s: float, unix_s: float) -> Progress:
    """Returns a canary's progress after it has had its share for another `served_s`."""
    plan = progress.plan
    if not progress.events:
        message = f"the canary {progress.revision} gets {progress.percent}% of the requests"
        progress = _with_event(progress, "progressing", "CanaryStarted", message, unix_s)
    progress = progress.model_copy(
        update={"served_s": min(plan.step_s, progress.served_s + served_s)}
    )
    if block:
        progress = _with_block(progress, block)
        if fault := _find_fault(progress, block.canary, block.stable):
            message = (
                f"the canary {progress.revision} was rolled back at {progress.percent}%: {fault}"
            )
            return _with_event(progress, "rolled back", ROLLED_BACK_REASON, message, unix_s)
    is_in_doubt = progress.evidence.strongest >= _DOUBT_AT
    needed = plan.step_requests * (_REQUESTS_IN_DOUBT if is_in_doubt else 1)
    if progress.requests < needed or progress.served_s < plan.step_s:
        return progress
    passed = f"it was no worse in {progress.requests} requests at {progress.percent}%"
    if progress.compared < MIN_CANARY_REQUESTS:
        passed += ", by errors alone: no stable replica was as busy, to compare its latency with"
    if progress.step == len(plan.steps):
        message = f"the canary {progress.revision} was promoted: {passed}"
        return _with_event(progress, "promoted", "CanaryPromoted", message, unix_s)
    next_step = {"step": progress.step + 1, "requests": 0, "compared": 0, "served_s": 0}
    progress = progress.model_copy(update=next_step)
    message = f"the canary {progress.revision} gets {progress.percent}% of the requests: {passed}"
    return _with_event(progress, "progressing", "CanaryAdvanced", message, unix_s)


class CanaryJudge:
    """Gathers one service's results into blocks for `judge`, and says what to store and when.

    What is stored is what counts: a step takes effect once the fleet reports it.
    """

    def __init__(self, now_s: float) -> None:
        self._stored: Progress | None = None
        self._progress: Progress | None = None  # ahead of what is stored
        self._is_storing = False
        self._stored_s = self._judged_s = self._uneven_s = now_s
        self._canary, self._stable = Results(), Results()  # the next block

    def update(
        self,
        split: TrafficSplit,
        replicas: Sequence[ReplicaInfo],
        results: Mapping[str, Results],
        has_share: bool,
        now_s: float,
        unix_s: float,
    ) -> Progress | None:
        """Takes the results since the last call, and returns the progress to store, if any."""
        stored = split.history.progress
        assert stored
        if not self._progress or stored != self._stored:
            if not stored.events:  # an edit has begun it afresh
                self._canary, self._stable, self._uneven_s = Results(), Results(), -math.inf
            self._stored = self._progress = stored
            self._is_storing, self._stored_s = False, now_s
        for gathered, revision in ((self._canary, stored.revision), (self._stable, split.stable)):
            if new := results.get(revision):
                gathered.add(new)
                # One lost node takes many requests with it, and must not condemn a canary.
                gathered.failed_trials += min(1, new.lost_trials)
        if has_share and not _is_share_even(split, replicas):
            self._uneven_s = now_s
        if self._is_storing:
            return self._progress
        elapsed_s, self._judged_s = now_s - self._judged_s, now_s
        block = self._take_block(now_s)
        if has_share or block:
            self._progress = judge(self._progress, block, elapsed_s if has_share else 0, unix_s)
        is_due = self._progress != stored and now_s - self._stored_s >= _STORE_EVERY_S
        self._is_storing = is_due or self._progress.events != stored.events
        return self._progress if self._is_storing else None

    def _take_block(self, now_s: float) -> Block | None:
        if min(self._canary.trials, self._stable.trials) < _BLOCK_TRIALS:
            return None
        block = Block(self._canary, self._stable, now_s - self._uneven_s > _BACKLOG_S)
        self._canary, self._stable = Results(), Results()
        return block


def _is_share_even(split: TrafficSplit, replicas: Sequence[ReplicaInfo]) -> bool:
    """Whether each ready replica of the canary gets at most as many requests as a stable one."""
    ready = [replica for replica in replicas if replica.ready]
    ours, percent = sum(replica.revision == split.canary for replica in ready), split.percent or 0
    return percent * len(split.stable_replicas(ready)) <= (100 - percent) * ours


def _with_block(progress: Progress, block: Block) -> Progress:
    def added(trials: Trials, more: Results) -> Trials:
        return Trials(count=trials.count + more.trials, failed=trials.failed + more.failed_trials)

    canary, stable, is_share_even = block
    changes = {
        "requests": progress.requests + canary.timed_trials,
        "compared": progress.compared + count_compared(canary, stable, is_share_even=is_share_even),
        "evidence": add_block(progress.evidence, canary, stable, is_share_even=is_share_even),
        "canary_trials": added(progress.canary_trials, canary),
        "stable_trials": added(progress.stable_trials, stable),
    }
    return progress.model_copy(update=changes)


def _find_fault(progress: Progress, canary: Results, stable: Results) -> str:
    """Says in what the canary is worse, if the evidence has settled that."""
    evidence, ours, theirs = progress.evidence, progress.canary_trials, progress.stable_trials
    if ours.count < MIN_CANARY_REQUESTS:
        return ""
    if evidence.errors >= STOP_AT:
        return (
            f"it failed on {ours.failed} of {ours.count} requests, "
            f"and the stable revision on {theirs.failed} of {theirs.count}"
        )
    for strength, name, latencies, stable_latencies in (
        (evidence.per_token, "per token", canary.trial_per_token, stable.trial_per_token),
        (
            evidence.first_token,
            "to first token",
            canary.trial_first_token,
            stable.trial_first_token,
        ),
    ):
        if strength >= STOP_AT and latencies and stable_latencies:
            return (
                f"it was slower over {ours.count} requests, lately with a median time {name} of "
                f"{_median(latencies)} against the stable revision's {_median(stable_latencies)}"
            )
    return ""


def _median(by_load: Mapping[int, Histogram]) -> str:
    median_s = quantile_s(at_any_load(by_load), 0.5) or 0
    return f"{median_s:.1f} s" if median_s >= 1 else f"{1000 * median_s:.3g} ms"


def _with_event(
    progress: Progress, phase: Phase, reason: str, message: str, unix_s: float
) -> Progress:
    event = CanaryEvent(time_s=int(unix_s), reason=reason, message=message)
    return progress.model_copy(update={"phase": phase, "events": (*progress.events, event)})
