"""Learns the gap between bursts, so that replicas are kept until the next burst arrives.

The policy stretches its stabilization window to cover that gap.
"""

from collections import deque

from autoscaler.policy.history import Peak

# Both are shares of the replicas needed now.
_AS_HIGH = 0.75  # an earlier need of at least this was a similar burst
_QUIET = 0.5  # a need below this was a gap
_REMEMBERED_GAPS = 4  # a gap is remembered for this many times the longest that counts


class BurstGap:
    """Tracks the replicas needed over time, and measures a gap whenever the need rises again."""

    def __init__(self) -> None:
        self._need = 0
        self._earlier: deque[tuple[float, int]] = deque()  # each need, and when it ended
        self._longest = Peak()

    def longest_s(self, need: int, now_s: float, most_s: float) -> float:
        """Records the replicas needed now, and returns the longest recent gap between bursts.

        Gaps longer than `most_s` are ignored.
        """
        rising = need > max(1, self._need)  # scaling from zero to one is not a burst
        if need != self._need:
            self._earlier.append((now_s, self._need))
            self._need = need
        while self._earlier and self._earlier[0][0] < now_s - most_s:
            self._earlier.popleft()
        gap_s = self._gap_s(now_s) if rising else 0.0
        return self._longest.add(gap_s, now_s, _REMEMBERED_GAPS * most_s)

    def _gap_s(self, now_s: float) -> float:
        """Returns the time since the last similar burst, or 0 if no gap lies in between."""
        was_quiet = False
        for ended_s, need in reversed(self._earlier):
            if was_quiet and need >= _AS_HIGH * self._need:
                return now_s - ended_s
            was_quiet = was_quiet or need < _QUIET * self._need
        return 0.0
