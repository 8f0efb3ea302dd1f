"""Decides which of an objective's limits no number of replicas can meet.

That rests on an idle replica's latency, which is an estimate until requests have run alone. A limit
within its error is in doubt: just over it the capacity is next to nothing, and just under it the
limit is given up, so neither may be concluded yet.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence

from autoscaler.policy.objective.attainment import Limits
from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.latency import LatencyModel
from autoscaler.policy.objective.requests import prefill_tokens
from serve.protocol import RequestTiming


class Reach:
    """Holds an idle replica's latency for each limit that is under it, or too near it to tell."""

    def __init__(self, limits: Limits) -> None:
        self.unreachable = self.in_doubt = Limits()
        self._limits = limits
        # The prefill and the time to the first token of requests that had a replica to themselves.
        self._lone: deque[tuple[float, float]] = deque(maxlen=CONFIG.max_lone_requests)
        self._last_over_s = [-math.inf] * len(limits)
        self._at_maximum_since_s = math.inf
        self._has_tried_maximum = False  # then no smaller batch can be measured

    def restore(self, unreachable: Limits) -> None:
        pairs = zip(self._limits, unreachable, strict=True)
        self.unreachable = Limits._make(
            best_s if best_s and limit_s and best_s > limit_s else None for limit_s, best_s in pairs
        )

    @property
    def scaling_limits(self) -> Limits:
        """The limits, each that is not known to be within reach replaced by one that is."""
        return Limits._make(
            CONFIG.relaxed_ratio * best_s if (best_s := over_s or near_s) else limit_s
            for limit_s, over_s, near_s in zip(
                self._limits, self.unreachable, self.in_doubt, strict=True
            )
        )

    def observe(self, is_at_maximum: bool, now_s: float) -> None:
        """Notes whether the fleet is too small for its capacity, and may not grow."""
        is_held_up = is_at_maximum and any(self.in_doubt)
        self._at_maximum_since_s = min(self._at_maximum_since_s, now_s) if is_held_up else math.inf
        self._has_tried_maximum |= now_s - self._at_maximum_since_s >= CONFIG.max_doubt_s

    def add(self, timings: Sequence[RequestTiming]) -> None:
        self._lone.extend(
            (prefill_tokens(timing), timing.first_token_s)
            for timing in timings
            if timing.first_token_s and timing.batch < CONFIG.varied_batch_ratio
        )

    def best_limits(self, latency: LatencyModel, tokens: float) -> Limits:
        """Returns the latencies on an idle replica of a request that prefills so many tokens."""
        step_s, token_s = latency.ttft_less_prefill(1).mean_s, latency.prefill_s(1)
        # The fitted cost of prefill moves with the batch, and so with the verdict that rests on it.
        # A median leaves out the few requests that did wait for another's step.
        if len(self._lone) >= CONFIG.min_requests:
            token_s = statistics.median(max(0, s - step_s) / prefill for prefill, s in self._lone)
        return Limits(step_s + token_s * tokens, latency.tpot(1).mean_s)

    def errors_s(
        self, best: Limits, latency: LatencyModel, smallest_batch: float, requests: float
    ) -> list[float]:
        """Returns how far off each of `best` may be, after this many requests."""
        extrapolated_s = 0.0
        if smallest_batch >= CONFIG.varied_batch_ratio and not self._has_tried_maximum:
            extrapolated_s = latency.tpot(smallest_batch).mean_s - latency.tpot(1).mean_s
        share = CONFIG.early_error_share if requests < CONFIG.min_fit_requests else 0
        return [CONFIG.extrapolation_error_share * extrapolated_s + share * (s or 0) for s in best]

    def update(
        self,
        best: Limits,
        errors_s: Sequence[float],
        is_missed: Callable[[Limits], bool],
        now_s: float,
    ) -> None:
        """Judges each limit by an idle replica's latency, and by whether requests do miss it."""
        unreachable: list[float | None] = [None] * len(best)
        in_doubt = unreachable.copy()
        each_alone = Limits(ttft_s=self._limits.ttft_s), Limits(tpot_s=self._limits.tpot_s)
        for index, (limit_s, best_s) in enumerate(zip(self._limits, best, strict=True)):
            if not limit_s or not best_s:
                continue
            if abs(best_s - limit_s) < errors_s[index]:
                in_doubt[index] = best_s
            before_s = self.unreachable[index]
            if best_s > limit_s:
                self._last_over_s[index] = now_s
                if before_s or (not in_doubt[index] and is_missed(each_alone[index])):
                    unreachable[index] = best_s
            elif best_s * CONFIG.reachable_margin > limit_s:
                is_recent = now_s - self._last_over_s[index] < CONFIG.max_doubt_s
                unreachable[index] = before_s if is_recent else None
        self.unreachable, self.in_doubt = Limits(*unreachable), Limits(*in_doubt)
