"""Remembers, for each replica, how long it went unneeded between bursts.

The nth replica is needed whenever the load needs n or more. So small bursts that come often and
large ones that come seldom each have their own gaps.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.forecast import ExpectedGap, forecast_gap


@dataclass(slots=True)
class ReplicaGaps:
    """One replica's past gaps, and what they say of the present one."""

    gaps: deque[tuple[float, float]]  # when each ended, and its length
    unneeded_since_s: float = -math.inf
    fewest_needed: float = math.inf  # since then
    hold_s: float = 0  # how long it is worth keeping, by its past gaps
    expected: ExpectedGap | None = None


class BurstHistory:
    """Follows the replicas that one service's load needs."""

    def __init__(self, config: PolicyConfig) -> None:
        self._config = config
        self._replicas: list[ReplicaGaps] = []
        self._needed = 0

    def record(self, needed: int, start_s: float, now_s: float) -> None:
        """Ends the gaps of the replicas that are needed again, and begins those of the others."""
        if needed > self._needed:
            for number, replica in enumerate(
                self._replicas[self._needed : needed], self._needed + 1
            ):
                gap_s = now_s - replica.unneeded_since_s
                if gap_s > self._config.min_gap_s and self.is_between_bursts(number, replica):
                    replica.gaps.append((now_s, gap_s))
            while len(self._replicas) < needed:
                self._replicas.append(ReplicaGaps(deque(maxlen=self._config.remembered_gaps)))
        elif needed < self._needed:
            for replica in self._replicas[needed : self._needed]:
                self._begin_gap(replica, start_s, now_s)
            for replica in self._replicas[needed:]:
                replica.fewest_needed = min(replica.fewest_needed, needed)
        self._needed = needed

    def unneeded(self) -> Iterator[tuple[int, ReplicaGaps]]:
        """Yields each replica that was once needed and is not now, with its number from 1."""
        return enumerate(self._replicas[self._needed :], self._needed + 1)

    def is_between_bursts(self, number: int, replica: ReplicaGaps) -> bool:
        """Returns whether the load has fallen well under a replica, and not just dipped."""
        return replica.fewest_needed <= self._config.gap_share * number

    def _begin_gap(self, replica: ReplicaGaps, start_s: float, now_s: float) -> None:
        config, max_gap_s = self._config, self._config.max_gap_for_s(start_s)
        recent_s = [
            gap_s
            for ended_s, gap_s in replica.gaps
            if gap_s <= max_gap_s and now_s - ended_s < config.gap_memory_s
        ]
        replica.unneeded_since_s, replica.fewest_needed = now_s, math.inf
        replica.hold_s = min(config.hold_gaps * max(recent_s, default=0), max_gap_s)
        replica.expected = forecast_gap([gap_s for _, gap_s in replica.gaps], start_s, config)
