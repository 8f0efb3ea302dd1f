"""Forecasts periodic load for predictive scaling: the next period will be like the last ones."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from autoscaler.policy.history import Bins, Estimate

# Each is a bin width in seconds, and the periods to try, in bins: from a minute to 25 hours.
_SCALES = ((10, range(6, 151)), (60, range(25, 151)), (600, range(15, 151)))
LONGEST_PERIOD_S = max(width_s * lengths[-1] for width_s, lengths in _SCALES)
# Any two bursts make a period, and three may by chance. A period is used only once it has
# predicted this many rises.
_RISES = 3
_PERIODS = _RISES + 1
# The squared error of a period's forecasts, as a share of what a period picked at random gives.
_MOST_MISFIT = 0.15
_SHORTEST_PEAK_S = 30  # a shorter peak is noise, or is absorbed by the queue


class _Period(NamedTuple):
    """A candidate period, and how well it fits the recent load."""

    bins: Bins
    length: int  # in bins
    misfit: float  # the forecast's squared error, as a share of the load's variance
    noise: float  # the standard deviation of one bin

    @property
    def rank(self) -> tuple[int, float]:
        """Orders periods, best first. Narrow bins win: wide ones fit more easily and blur edges."""
        return self.bins.width_s, self.misfit


class Forecast:
    """Searches the load's history for a period, and predicts the load from the best one."""

    def __init__(self) -> None:
        self._scales = {Bins(width_s, _PERIODS * of[-1]): of for width_s, of in _SCALES}
        self._untried: Iterator[tuple[Bins, int]] = iter(())
        self._period: _Period | None = None
        self._expected: list[float] = []  # bin by bin, from `_span` bins before the present one
        self._span, self._error = 0, 0.0

    @property
    def period_s(self) -> int:
        """Returns the period in use, or 0 if none has predicted the recent load well."""
        return self._period.length * self._period.bins.width_s if self._period else 0

    def add(self, load: float, target: float, service_s: float, now_s: float) -> None:
        """Records one tick of load, checks the period in use, and tries another candidate."""
        period = self._period
        for bins in self._scales:
            if bins.add(load, now_s) and period and period.bins is bins:
                period = _fit(bins, period.length, target)
        # Only one candidate is tried each tick, so that no tick costs much more than another.
        candidate = next(self._untried, None)
        if not candidate:
            self._untried = self._candidates()
        else:
            rival = _fit(*candidate, target)
            if rival and (not period or rival.rank < period.rank) and _rises(rival) >= _RISES:
                period = rival
        if period and period is not self._period:
            self._expect(period, service_s)
        self._period = period

    def peak(self, now_s: float, ahead_s: float) -> Estimate:
        """Returns the highest load expected from now until `ahead_s` from now."""
        if not self._period:
            return Estimate(0, 0)
        bins = self._period.bins
        last = self._span + math.ceil((now_s - bins.end_s + ahead_s) / bins.width_s)
        return Estimate(max(self._expected[: last + 1]), self._error)

    def _candidates(self) -> Iterator[tuple[Bins, int]]:
        """Yields each period, as its bins and length, that fits twice into the history."""
        for bins, lengths in self._scales.items():
            for length in lengths:
                if 2 * length > len(bins.means):
                    break
                yield bins, length

    def _expect(self, period: _Period, service_s: float) -> None:
        """Sets the forecast to the mean of the last two periods, smoothed over a service time."""
        bins, length, _, noise = period
        span = self._span = min(length, math.ceil(max(_SHORTEST_PEAK_S, service_s) / bins.width_s))
        last = bins.means[-2 * length :]
        usual = (last[n % length] + last[n % length + length] for n in range(-span, length + span))
        sums = list(itertools.accumulate(usual, initial=0.0))
        self._expected = [(b - a) / (2 * span) for a, b in zip(sums, sums[span:], strict=False)]
        self._error = noise / math.sqrt(2 * span)


def _fit(bins: Bins, length: int, target: float) -> _Period | None:
    """Measures how well each recent period predicted the next. Returns None for a poor fit."""
    recent = bins.means[-_PERIODS * length :]
    mean = sum(recent) / len(recent)
    variance = math.hypot(*recent) ** 2 / len(recent) - mean * mean
    if variance < (target / 2) ** 2:
        return None  # a swing of less than a replica is not worth following
    noise = math.dist(recent[length:], recent[:-length]) / math.sqrt(2 * (len(recent) - length))
    misfit = noise * noise / variance
    return _Period(bins, length, misfit, noise) if misfit < _MOST_MISFIT else None


def _rises(period: _Period) -> int:
    """Counts the predicted rises of the load from clearly under its mean to clearly over it."""
    foretold = period.bins.means[-_PERIODS * period.length :][period.length :]
    mean = sum(foretold) / len(foretold)
    sides = [load > mean for load in foretold if abs(load - mean) > 2 * period.noise]
    return sum(after and not before for before, after in itertools.pairwise(sides))
