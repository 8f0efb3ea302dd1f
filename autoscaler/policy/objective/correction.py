"""Corrects the predicted capacity, slowly, by the misses that users saw.

The prediction assumes random arrivals at a steady rate. Real load also grows while replicas start,
and comes in clusters. Misses lag their cause by a start, so they move the capacity by a few
percent a minute at most.
"""

import math
from typing import Literal

from autoscaler.policy.objective.config import CONFIG

# "cold": requests wait and no replica is ready. "at maximum": overloaded, and not allowed to grow.
# "short": replicas are starting or about to. "light": far under the capacity.
FleetCondition = Literal["cold", "at maximum", "short", "near capacity", "light"]


class Correction:
    """Holds a factor on the request rate that a replica is taken to carry."""

    def __init__(self, factor: float = 1) -> None:
        self.factor = factor
        self._excused_until_s = self._short_until_s = -math.inf
        self._shortage_floor = 0.0
        self._near_capacity = False

    def observe(self, condition: FleetCondition, now_s: float) -> None:
        """Notes what the fleet is going through. Call it about once a second."""
        self._near_capacity = condition != "light"
        if condition in ("cold", "at maximum"):
            self._excused_until_s = now_s + CONFIG.recovery_s
        elif condition == "short":
            if now_s > self._short_until_s:
                lowest = self.factor * (1 - CONFIG.max_fall_per_shortage)
                self._shortage_floor = max(lowest, CONFIG.min_correction_by_shortage)
            if now_s <= self._excused_until_s:  # the backlog of a cold start is still there
                self._excused_until_s = now_s + CONFIG.recovery_s
            self._short_until_s = now_s + CONFIG.recovery_s

    def update(self, miss_share: float, budget: float, elapsed_s: float, now_s: float) -> None:
        """Moves the factor by the share of requests that missed in the last `elapsed_s`."""
        if now_s <= self._excused_until_s:
            return
        error = miss_share / (CONFIG.budget_share * budget) - 1
        change_per_s = max(-error * CONFIG.rise_per_s, -CONFIG.max_fall_per_s)
        lowest = self._shortage_floor if now_s <= self._short_until_s else CONFIG.min_correction
        highest = CONFIG.max_correction if self._near_capacity else 1
        wanted = self.factor * math.exp(change_per_s * elapsed_s)
        self.factor = min(max(wanted, min(lowest, self.factor)), max(highest, self.factor))
