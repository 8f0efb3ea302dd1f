"""Learns how long the quiet between two bursts lasts, so that the fleet can sit it out."""

from collections import deque

from autoscaler.policy.history import Peak

_AS_HIGH = 0.75  # of the present need: an earlier burst like this one
_QUIET = 0.5
_REMEMBERED_LULLS = 4


class BurstGap:
    def __init__(self) -> None:
        self._need = 0
        self._earlier: deque[tuple[float, int]] = deque()  # each need, and when it ended
        self._longest = Peak()

    def longest_s(self, need: int, now_s: float, most_s: float) -> float:
        """The longest recent lull that a burst has ended, of those up to `most_s`."""
        rising = need > max(1, self._need)  # one replica that wakes now and then is no burst
        if need != self._need:
            self._earlier.append((now_s, self._need))
            self._need = need
        while self._earlier and self._earlier[0][0] < now_s - most_s:
            self._earlier.popleft()
        lull_s = self._lull_s(now_s) if rising else 0.0
        return self._longest.add(lull_s, now_s, _REMEMBERED_LULLS * most_s)

    def _lull_s(self, now_s: float) -> float:
        was_quiet = False
        for ended_s, need in reversed(self._earlier):
            if was_quiet and need >= _AS_HIGH * self._need:
                return now_s - ended_s
            was_quiet = was_quiet or need < _QUIET * self._need
        return 0.0
