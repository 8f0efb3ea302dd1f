"""Counts how each revision's requests end and how long they take, for the load report.

It is given the time and does no I/O, so the simulation of canaries runs it too.
"""

import math

from serve.gateway.balancer import Backend
from serve.gateway.fair_queue import QueuedRequest
from serve.protocol import RESULTS_KEPT_S, Histogram, Results, latency_bucket

# A timeout is the replica's doing only if the request spent at least this share of it there.
_MIN_RUN_SHARE = 0.9
_LOAD_LEVELS_PER_DOUBLING = 2


class ServiceResults:
    """Holds the `Results` of those of one service's revisions that have had a request lately."""

    def __init__(self) -> None:
        self._results: dict[str, Results] = {}
        self._used_s: dict[str, float] = {}

    def of(self, revision: str, now_s: float) -> Results:
        """Returns a revision's results, to be added to at once."""
        self._used_s[revision] = now_s
        if revision not in self._results:
            self._results[revision] = Results()
        return self._results[revision]

    def report(self, now_s: float) -> dict[str, Results]:
        """Returns the results by revision, and forgets those that have long been unchanged."""
        for revision, used_s in list(self._used_s.items()):
            if now_s - used_s > RESULTS_KEPT_S:
                del self._results[revision], self._used_s[revision]
        return self._results


class RequestResult:
    """Follows one request over its attempts, and adds how it went to its revision's results.

    During a traffic split it is also a *trial* of the revision that it is first sent to, unless its
    caller chose the revision or the replica.
    """

    def __init__(self, results: ServiceResults, request: QueuedRequest, now_s: float) -> None:
        self.revision = ""  # that of its last replica, or else the one that it waits for
        self.first_output_s: float | None = None  # when the caller first had some of the answer
        self._results, self._request, self._arrived_s = results, request, now_s
        self._has_been_sent = False
        self._trial_on: Backend | None = None  # None once the trial has failed
        self._in_flight_at_start = 0

    def record_attempt(self, backend: Backend, now_s: float, *, is_split: bool) -> None:
        request, revision = self._request, backend.endpoint.revision
        if not self._has_been_sent:
            is_trial = is_split and not request.chose_revision and not request.only_on
            if is_trial:
                self._results.of(revision, now_s).trials += 1
        else:  # a replica refused it, or failed on it
            is_trial = self._trial_on is not None and revision == self.revision
        self._trial_on = backend if is_trial else None
        self.revision, self._has_been_sent = revision, True
        self._in_flight_at_start = backend.in_flight

    def record_failed_attempt(self, now_s: float, *, is_lost: bool = False) -> None:
        """Fails the trial, even though a retry may yet hide the failure from the caller."""
        if self._trial_on:
            self._trial_on, results = None, self._results.of(self.revision, now_s)
            results.lost_trials += is_lost
            results.failed_trials += not is_lost

    def record_timeout(self, now_s: float) -> None:
        """Counts an error, which fails the trial unless a queue or a cold start is to blame."""
        run_s = now_s - self._request.bound_s
        if self._has_warm_trial() and run_s >= _MIN_RUN_SHARE * (now_s - self._arrived_s):
            self.record_failed_attempt(now_s)
        self.record_error(now_s, 504)

    def record_error(self, now_s: float, status: int = 500) -> None:
        results = self._results.of(self.revision, now_s)
        results.errors += 1
        results.error_statuses[status] = results.error_statuses.get(status, 0) + 1

    def record_caller_error(self, now_s: float) -> None:
        self._results.of(self.revision, now_s).caller_errors += 1

    def record_answer(self, output_tokens: float, now_s: float) -> None:
        """Counts a good answer and its latencies. `output_tokens` are those of one choice."""
        results, bound_s = self._results.of(self.revision, now_s), self._request.bound_s
        results.answers += 1
        _observe(results.duration, now_s - self._arrived_s)
        first_token_at_s = per_token_s = None
        if self._request.streams and self.first_output_s is not None:
            first_token_at_s = self.first_output_s
            if output_tokens > 1:
                per_token_s = (now_s - first_token_at_s) / (output_tokens - 1)
        elif output_tokens > 1:
            per_token_s = (now_s - bound_s) / output_tokens
        else:  # such as an embedding
            first_token_at_s = now_s
        if first_token_at_s is not None:
            _observe(results.first_token, first_token_at_s - self._arrived_s)
        if per_token_s is not None:
            _observe(results.per_token, per_token_s)
        if not self._has_warm_trial():
            return
        level = self._load_level()
        results.timed_trials += 1
        if first_token_at_s is not None:
            _observe(results.trial_first_token.setdefault(level, {}), first_token_at_s - bound_s)
        if per_token_s is not None:
            _observe(results.trial_per_token.setdefault(level, {}), per_token_s)

    def _has_warm_trial(self) -> bool:
        return self._trial_on is not None and self._request.bound_s >= self._trial_on.warm_at_s

    def _load_level(self) -> int:
        """Returns how busy its replica was, on a logarithmic scale. It has left that by now."""
        assert self._trial_on
        in_flight = (self._in_flight_at_start + self._trial_on.in_flight + 1) / 2
        return round(_LOAD_LEVELS_PER_DOUBLING * math.log2(max(1, in_flight)))


def _observe(histogram: Histogram, seconds: float) -> None:
    bucket = latency_bucket(seconds)
    histogram[bucket] = histogram.get(bucket, 0) + 1
