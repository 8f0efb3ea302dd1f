"""Fits a line to a series that is surely rising."""

import math
import statistics
from collections.abc import Sequence

from autoscaler.policy.objective.config import CONFIG


def rising_line(times_s: Sequence[float], values: Sequence[float]) -> tuple[float, float] | None:
    """Returns the line's slope and intercept, or None unless it rises by more than chance."""
    if len(values) < CONFIG.min_trend_samples:
        return None
    try:
        correlation = statistics.correlation(times_s, values)
    except statistics.StatisticsError:  # one of them is constant
        return None
    if correlation * math.sqrt(len(values)) < CONFIG.trend_standard_errors:
        return None
    return statistics.linear_regression(times_s, values)
