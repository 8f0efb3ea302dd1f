"""Keeps how far single requests strayed from the predicted latency, to know its tail.

A residual is taken against the prediction for the load that the request met, so overload does not
widen the tail. What does widen it is an uneven balancer, short answers, and any error of the fit.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable

from autoscaler.policy.objective.config import CONFIG

_LOGISTIC_SLOPE = math.pi / math.sqrt(3)  # gives the logistic distribution a deviation of 1


class Tail:
    """A distribution of residuals: those seen, and a few presumed ones with this deviation."""

    def __init__(self, residuals: Iterable[float] = (), prior_deviation: float = 1) -> None:
        self._sorted = sorted(residuals)
        self._slope = _LOGISTIC_SLOPE / prior_deviation

    def share_over(self, residual: float) -> float:
        count = len(self._sorted)
        seen = count - bisect_right(self._sorted, residual)
        presumed = (1 - math.tanh(self._slope * residual / 2)) / 2
        return (seen + CONFIG.prior_residuals * presumed) / (count + CONFIG.prior_residuals)


class Residuals:
    """Groups residuals by their requests' arrival, so that one burst can be left out whole."""

    def __init__(self) -> None:
        self.count = 0
        self._groups: dict[float, list[float]] = {}

    def add(self, residual: float, arrived_s: float) -> None:
        self._groups.setdefault(arrived_s // CONFIG.group_s, []).append(residual)
        self.count += 1

    def tail(self, prior_deviation: float = 1) -> Tail:
        """Forgets the oldest groups, and returns the distribution of the rest but the worst."""
        groups = self._groups
        min_groups = CONFIG.groups_per_outlier * CONFIG.max_outlier_groups
        while (len(groups) > CONFIG.max_groups and self.count > CONFIG.min_residuals) or (
            len(groups) > min_groups and self.count > CONFIG.max_residuals
        ):
            self.count -= len(groups.pop(min(groups)))
        outliers = min(len(groups) // CONFIG.groups_per_outlier, CONFIG.max_outlier_groups)
        usual = sorted(groups.values(), key=max)[: len(groups) - outliers]
        return Tail((residual for group in usual for residual in group), prior_deviation)
