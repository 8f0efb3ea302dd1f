"""Forecasts when a burst returns, from the gaps between the last ones.

It needs no exact period: the more the gaps differ, the wider is the time in which the next burst
is expected, until a forecast saves nothing and none is made.
"""

from collections.abc import Sequence
from typing import NamedTuple

from autoscaler.policy.config import PolicyConfig


class ExpectedGap(NamedTuple):
    """The range in which the length of the next gap is expected."""

    shortest_s: float
    longest_s: float


def forecast_gap(
    gaps_s: Sequence[float], start_s: float, config: PolicyConfig
) -> ExpectedGap | None:
    """Returns the next gap, or None unless it pays to remove a replica and start it again."""
    if len(gaps_s) < config.forecast_gaps:
        return None
    range_s = max(gaps_s) - min(gaps_s)
    spacing_s = range_s / (len(gaps_s) - 1)
    margin_s = config.forecast_margin_s + config.forecast_margin_spacings * spacing_s
    expected = ExpectedGap(min(gaps_s) - margin_s, max(gaps_s) + margin_s)
    saved_s = expected.shortest_s - start_s
    if saved_s <= config.min_gap_s + config.forecast_min_saving_ranges * range_s:
        return None
    if expected.longest_s - expected.shortest_s >= config.max_gap_for_s(start_s):
        return None
    return expected
