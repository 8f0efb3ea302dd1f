"""Computes exponential back-off, for everything in Headrace that tries again."""

from typing import NamedTuple

_MAX_DOUBLINGS = 30  # past any cap in use, and keeps a long outage from overflowing a float


class Backoff(NamedTuple):
    """A delay that starts at `first_s` and doubles with each failure, up to `max_s`."""

    first_s: float
    max_s: float

    def delay_s(self, failures: int) -> float:
        """Returns how long to wait after this many failures in a row, counted from 1."""
        return min(self.first_s * 2.0 ** min(failures - 1, _MAX_DOUBLINGS), self.max_s)
