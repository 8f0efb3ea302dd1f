"""Statistics over the recent past, each in constant or logarithmic time."""

import math
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    mean: float
    error: float  # the standard error of the mean


class Series:
    """One value a tick, for means over any span up to `keep_s`."""

    def __init__(self, keep_s: float) -> None:
        self._keep_s = keep_s
        self._times, self._values = array("d"), array("d")
        self._sums, self._squares = array("d", [0]), array("d", [0])  # of all before each tick

    def add(self, value: float, now_s: float) -> None:
        self._times.append(now_s)
        self._values.append(value)
        self._sums.append(self._sums[-1] + value)
        self._squares.append(self._squares[-1] + value * value)
        if now_s - self._times[0] > 1.25 * self._keep_s:
            old = self._first(self._keep_s)
            del self._times[:old], self._values[:old], self._sums[:old], self._squares[:old]

    @property
    def known_s(self) -> float:
        return self._times[-1] - self._times[0] + 1

    def recent(self, span_s: float) -> Sequence[float]:
        return self._values[self._first(span_s) :]

    def estimate(self, span_s: float) -> Estimate:
        first = self._first(span_s)
        count = len(self._times) - first
        mean = (self._sums[-1] - self._sums[first]) / count
        variance = (self._squares[-1] - self._squares[first]) / count - mean * mean
        error = math.sqrt(max(0.0, variance) / (count - 1)) if count > 2 else mean
        return Estimate(mean, error)

    def _first(self, span_s: float) -> int:
        return bisect_right(self._times, self._times[-1] - span_s)


class Peak:
    """The highest value of a sliding span."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()

    def add(self, value: float, now_s: float, span_s: float) -> float:
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((now_s, value))
        while self._falling[0][0] <= now_s - span_s:
            self._falling.popleft()
        return self._falling[0][1]
