"""Computes statistics over sliding windows, each in constant or logarithmic time."""

import math
from array import array
from bisect import bisect_right
from collections import deque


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

    def mean(self, span_s: float) -> float:
        """Returns the mean of the last `span_s`."""
        return self.mean_and_variance(span_s)[0]

    def mean_and_variance(self, span_s: float) -> tuple[float, float]:
        """Returns the mean of the last `span_s`, and the square of its standard error.

        Under three values, the error is taken to be as large as the mean.
        """
        times, sums, squares = self._times, self._sums, self._squares
        first = bisect_right(times, times[-1] - span_s)
        count = len(times) - first
        mean = (sums[-1] - sums[first]) / count
        if count < 3:
            return mean, mean * mean
        return mean, ((squares[-1] - squares[first]) / count - mean * mean) / (count - 1)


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

    @property
    def reached_s(self) -> float:
        """Returns when the maximum was last reached."""
        return self._falling[0][0]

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
