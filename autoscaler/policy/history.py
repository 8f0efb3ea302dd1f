"""Computes statistics over sliding windows, each in constant or logarithmic time."""

import math
from array import array
from bisect import bisect_right
from collections import deque
from typing import NamedTuple


class Estimate(NamedTuple):
    mean: float
    error: float  # the standard error of the mean


class Series:
    """Stores one value a tick, and gives the mean over any recent span up to `keep_s`."""

    def __init__(self, keep_s: float) -> None:
        self._keep_s = keep_s
        self._times = array("d")
        # Prefix sums of the values and of their squares, so that any span is one subtraction.
        self._sums, self._squares = array("d", [0]), array("d", [0])

    def add(self, value: float, now_s: float) -> None:
        self._times.append(now_s)
        self._sums.append(self._sums[-1] + value)
        self._squares.append(self._squares[-1] + value * value)
        # Deleting from the front copies the arrays, so it is done in batches.
        if now_s - self._times[0] > 1.25 * self._keep_s:
            old = bisect_right(self._times, now_s - self._keep_s)
            del self._times[:old], self._sums[:old], self._squares[:old]

    @property
    def known_s(self) -> float:
        """Returns how many seconds of history there are."""
        return self._times[-1] - self._times[0] + 1

    def estimate(self, span_s: float) -> Estimate:
        """Returns the mean of the last `span_s`. Under three values, its error is the mean."""
        first = bisect_right(self._times, self._times[-1] - span_s)
        count = len(self._times) - first
        mean = (self._sums[-1] - self._sums[first]) / count
        variance = (self._squares[-1] - self._squares[first]) / count - mean * mean
        error = math.sqrt(max(0.0, variance) / (count - 1)) if count > 2 else mean
        return Estimate(mean, error)


class Peak:
    """Tracks the maximum over a sliding window, in a deque of (time, value) that only falls."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()

    def add(self, value: float, now_s: float, span_s: float) -> float:
        """Records a value, forgets those older than `span_s`, and returns the maximum."""
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((now_s, value))
        while self._falling[0][0] <= now_s - span_s:
            self._falling.popleft()
        return self._falling[0][1]

    def within(self, span_s: float) -> float:
        """Returns the maximum of the last `span_s`, at most the span that `add` was given."""
        falling = self._falling
        return falling[bisect_right(falling, (falling[-1][0] - span_s, math.inf))][1]


class Extremes:
    """Tracks the minimum and the maximum over any recent span up to `keep_s`."""

    def __init__(self, keep_s: float) -> None:
        self._keep_s, self._lowest, self._highest = keep_s, Peak(), Peak()

    def add(self, value: float, now_s: float) -> None:
        self._lowest.add(-value, now_s, self._keep_s)
        self._highest.add(value, now_s, self._keep_s)

    def within(self, span_s: float) -> tuple[float, float]:
        return -self._lowest.within(span_s), self._highest.within(span_s)


class Bins:
    """Averages values into bins of `width_s`, and keeps the last `most` bins, newest last.

    Bins in which nothing was recorded take the value that follows them.
    """

    def __init__(self, width_s: int, most: int) -> None:
        self.width_s, self._most = width_s, most
        self.means: list[float] = []
        self.end_s = math.nan  # when the newest complete bin ended
        self._total, self._ticks = 0.0, 0

    def add(self, value: float, now_s: float) -> bool:
        """Records a value, and returns whether that completed a bin."""
        if math.isnan(self.end_s):
            self.end_s = now_s - 1
        self._total, self._ticks = self._total + value, self._ticks + 1
        if now_s < self.end_s + self.width_s:
            return False
        count = int((now_s - self.end_s) / self.width_s)
        self.means += [self._total / self._ticks] * min(count, self._most)
        del self.means[: -self._most]
        self.end_s, self._total, self._ticks = self.end_s + count * self.width_s, 0.0, 0
        return True
