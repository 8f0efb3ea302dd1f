"""Follows the lengths and the cache hits of a service's requests."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.trend import rising_line
from serve.protocol import RequestTiming

# The prompts are cut into classes at these quantiles, ever finer towards the longest.
_PROMPT_QUANTILES = (0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.975, 0.99, 0.995, 0.998, 1)


class RequestMix(NamedTuple):
    """The means of recent requests, in tokens. Prefill is the uncached part of a prompt."""

    prefill_tokens: float
    prefill_ahead_tokens: float  # what is left of the prefill that a new request finds under way
    output_tokens: float
    context_tokens: float  # what a running request has in the KV cache
    peak_context_tokens: float  # and what it will have at its end
    prefill_classes: tuple[tuple[float, float], ...]  # each a share of requests, and their prefill


def prefill_tokens(timing: RequestTiming) -> float:
    return max(1.0, timing.prompt_tokens - timing.cached_tokens)


class RecentRequests:
    """Keeps many requests while their lengths are steady, and only the latest once they shift."""

    def __init__(self) -> None:
        self.timings: deque[RequestTiming] = deque(maxlen=CONFIG.max_requests)
        self._admitted_s: deque[float] = deque(maxlen=CONFIG.max_requests)
        self._maybe_old = 0  # how many of those kept may be from before the last shift

    def add(
        self, timings: Sequence[RequestTiming], now_s: float, *, overloaded: bool = False
    ) -> None:
        """Adds ended requests. Under overload short answers end first, which is no shift."""
        self.timings.extend(timings)
        self._admitted_s.extend(now_s - timing.total_s for timing in timings)
        prefills = [math.log(prefill_tokens(timing)) for timing in self.timings]
        outputs = [math.log(timing.output_tokens) for timing in self.timings]
        # A shift shows before all of the latest are new, so the rest go as more requests come.
        is_shifting, self._maybe_old = self._maybe_old > 0, self._maybe_old - len(timings)
        if _has_shifted(prefills) or (not overloaded and _has_shifted(outputs)):
            is_shifting, self._maybe_old = True, CONFIG.shift_requests
        while is_shifting and len(self.timings) > CONFIG.shift_requests:
            self.timings.popleft()
            self._admitted_s.popleft()

    def prefill_growth(self, at_s: float) -> float:
        """Returns the mean prefill at this time over that of `mix`, if it is surely rising."""
        prefills = list(map(prefill_tokens, self.timings))
        line = rising_line(self._admitted_s, prefills)
        if not line:
            return 1
        slope, intercept = line
        growth = (intercept + slope * at_s) / statistics.fmean(prefills)
        return min(max(1, growth), CONFIG.max_prefill_growth)

    def prefill_exceeded_by(self, share: float) -> float:
        """Returns the shortest prefill that at most this share of requests exceeds."""
        longest_first = sorted(map(prefill_tokens, self.timings), reverse=True)
        return longest_first[int(share * len(longest_first))]

    def mix(self) -> RequestMix:
        """Returns the present mix. There must be a request."""
        timings, count = self.timings, len(self.timings)
        prefills = sorted(map(prefill_tokens, timings))
        # A request runs for as long as its answer is, so that is its weight in a batch.
        outputs = sum(t.output_tokens for t in timings)
        running_prompt = sum(t.output_tokens * t.prompt_tokens for t in timings) / outputs
        running_output = sum(t.output_tokens * t.output_tokens for t in timings) / outputs
        cuts = sorted({round(quantile * count) for quantile in _PROMPT_QUANTILES})
        return RequestMix(
            prefill_tokens=sum(prefills) / count,
            prefill_ahead_tokens=sum(tokens * tokens for tokens in prefills) / sum(prefills) / 2,
            output_tokens=outputs / count,
            context_tokens=running_prompt + running_output / 2,
            peak_context_tokens=running_prompt + running_output,
            prefill_classes=tuple(
                ((end - start) / count, sum(prefills[start:end]) / (end - start))
                for start, end in pairwise(cuts)
            ),
        )


def _has_shifted(values: Sequence[float]) -> bool:
    """Returns whether the mean of the latest values differs from the rest's by more than chance."""
    earlier, latest = values[: -CONFIG.shift_requests], values[-CONFIG.shift_requests :]
    if not earlier:
        return False
    mean = sum(values) / len(values)
    variance = sum((value - mean) ** 2 for value in values) / len(values)
    error = math.sqrt(variance / len(earlier) + variance / len(latest))
    difference = abs(sum(latest) / len(latest) - sum(earlier) / len(earlier))
    return difference > max(CONFIG.shift_standard_errors * error, CONFIG.shift_min_log_ratio)
