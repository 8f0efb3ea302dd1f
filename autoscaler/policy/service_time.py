"""Estimates how long a request takes when its replica runs exactly `scaleTarget` requests.

Requests slow down as the batch grows. A service time measured under overload would ask for too
many replicas, and one measured on a nearly idle fleet for too few.
"""

import math

from autoscaler.policy.observation import Traffic

# The share of a request's time, at the target, that is due to the others in its batch.
_USUAL_SHARE = 0.25
_MOST_SHARE = 0.8
_MEMORY_REQUESTS = 200  # the averages decay by a factor of e over this many completions
_NEAR_TARGET = (0.9, 2.0)  # the range of `fill` in which a measurement counts as at the target


class ServiceTime:
    """Keeps exponential moving averages of the service time and of how full the replicas were."""

    def __init__(self) -> None:
        self._completions = self._service_s = self._running = self._running_fill = 0.0
        self._at_target_s = 0.0
        self._expires_s = -math.inf

    def add(self, traffic: Traffic, fill: float, elapsed_s: float, memory_s: float) -> None:
        """Records one tick. `fill` is the requests on each replica, as a share of the target."""
        completions = traffic.completions_per_s * elapsed_s
        if not completions and not traffic.mean_running:
            return  # the averages do not decay while idle, since the next burst needs them
        kept = math.exp(-elapsed_s / memory_s - completions / _MEMORY_REQUESTS)
        self._completions = kept * self._completions + completions
        self._service_s = kept * self._service_s + traffic.service_s_per_s * elapsed_s
        self._running = kept * self._running + traffic.mean_running
        self._running_fill = kept * self._running_fill + traffic.mean_running * fill

    @property
    def recent_s(self) -> float:
        """Returns the mean service time of recent requests, or 0 until one has finished."""
        return self._service_s / self._completions if self._completions > 1e-9 else 0.0

    def at_target_s(self, now_s: float, trust_s: float) -> float:
        """Returns the service time at the target.

        A measurement near the target is reused for up to `trust_s`. Without one, the recent
        service time is corrected for overload by the usual slowdown.
        """
        recent_s = self.recent_s
        fill = self._running_fill / self._running if self._running else 1.0
        guess_s = recent_s / _slowdown(max(1.0, fill), _USUAL_SHARE)
        if _NEAR_TARGET[0] <= fill <= _NEAR_TARGET[1]:
            self._at_target_s, self._expires_s = guess_s, now_s + trust_s
        # What was measured near the target holds for as long as batching alone could explain
        # the difference. Otherwise the requests themselves have changed.
        low_s, high_s = sorted((recent_s, recent_s / _slowdown(fill, _MOST_SHARE)))
        if now_s < self._expires_s and 0.9 * low_s <= self._at_target_s <= high_s:
            return max(low_s, self._at_target_s)
        return guess_s


def _slowdown(fill: float, share: float) -> float:
    """Returns the service time at `fill`, relative to the service time at the target."""
    return 1 - share + share * fill
