"""Keeps the step time that was measured at each batch size, since no engine's is linear in it.

A request changes only the bin of its own batch. So a burst does not alter what is known of the
usual load, and a quiet night does not erase what is known of the peak.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.step_time import StepTime, spans
from serve.protocol import RequestTiming

_MIN_STEP_S = 1e-6  # keeps timings of zero from causing a division by zero


class BatchBin(NamedTuple):
    """The means for one step, over the recent requests of about one batch size. It is stored."""

    batch: float
    step_s: float
    prefill_tokens: float
    context_tokens: float  # of each request
    steps: float  # how many stand behind the means
    requests: float


def is_varied(bins: Sequence[BatchBin]) -> bool:
    """Returns whether the batches seen differ enough to tell a step's fixed part from the rest."""
    return max(bins).batch >= CONFIG.varied_batch_ratio * min(bins).batch


class BatchCurve:
    """Interpolates the time of a step without prefill, for requests of a given context."""

    def __init__(self, bins: Sequence[BatchBin], fit: StepTime, context_tokens: float) -> None:
        def net_s(item: BatchBin) -> float:
            context_s = item.batch * (context_tokens - item.context_tokens) * fit.context_token_s
            step_s = item.step_s - item.prefill_tokens * fit.prefill_token_s + context_s
            return max(step_s, CONFIG.min_step_share * item.step_s, _MIN_STEP_S)

        points = _rising([_Point(item.batch, net_s(item), item.steps) for item in sorted(bins)])
        self._batches = [point.batch for point in points]
        self._steps_s = [point.step_s for point in points]
        fitted_slope_s = fit.sequence_s + fit.context_token_s * context_tokens
        self._slope_below_s = self._slope_above_s = fitted_slope_s
        if not is_varied(bins):
            # Nothing shows yet that a smaller batch is not as much faster as it is smaller.
            self._slope_below_s = points[0].step_s / points[0].batch
        # Past the largest batch seen, the curve goes on at least as steeply as it ended.
        last = points[-1]
        before = last.batch / CONFIG.end_slope_ratio
        if before >= points[0].batch:
            end_slope_s = (last.step_s - self.step_s(before)) / (last.batch - before)
            self._slope_above_s = max(self._slope_above_s, end_slope_s)

    def step_s(self, batch: float) -> float:
        batches, steps_s = self._batches, self._steps_s
        index = bisect_left(batches, batch)
        if index == len(batches):
            return steps_s[-1] + self._slope_above_s * (batch - batches[-1])
        if index == 0:  # a smaller batch is never more efficient
            by_fit_s = steps_s[0] - self._slope_below_s * (batches[0] - batch)
            return max(by_fit_s, steps_s[0] * batch / batches[0])
        share = (batch - batches[index - 1]) / (batches[index] - batches[index - 1])
        return steps_s[index - 1] + share * (steps_s[index] - steps_s[index - 1])


class BatchBins:
    """Sorts requests into bins by their batch, each of which follows its latest."""

    def __init__(self, bins: Iterable[BatchBin] = ()) -> None:
        self._bins = {_index(item.batch): item for item in bins}

    @property
    def known(self) -> list[BatchBin]:
        """The bins with enough requests to go by, or else all."""
        bins = sorted(self._bins.values())
        return [item for item in bins if item.requests >= CONFIG.min_bin_requests] or bins

    def add(self, timing: RequestTiming, context_tokens: float) -> None:
        *_, (steps, prefill_tokens, span_s) = spans(timing)
        new = timing.batch, span_s / steps, prefill_tokens / steps, context_tokens
        index = _index(timing.batch)
        old = self._bins.get(index) or BatchBin(*new, steps=0, requests=0)
        kept = 1 - 1 / CONFIG.bin_memory_requests
        total_steps = kept * old.steps + steps
        means = [a + (b - a) * steps / total_steps for a, b in zip(old[:4], new, strict=True)]
        self._bins[index] = BatchBin._make([*means, total_steps, kept * old.requests + 1])


def _index(batch: float) -> int:
    return round(math.log(batch, CONFIG.bin_ratio))


class _Point(NamedTuple):
    batch: float
    step_s: float
    weight: float


def _rising(points: list[_Point]) -> list[_Point]:
    """Pools neighbours until no larger batch is faster, which is isotonic regression."""
    pooled: list[_Point] = []
    for point in points:
        while pooled and pooled[-1].step_s > point.step_s:
            other = pooled.pop()
            weight = other.weight + point.weight
            batch = (other.batch * other.weight + point.batch * point.weight) / weight
            step_s = (other.step_s * other.weight + point.step_s * point.weight) / weight
            point = _Point(batch, step_s, weight)
        pooled.append(point)
    return pooled
