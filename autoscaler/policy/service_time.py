"""Learns how long a request takes, and how much a larger batch slows it down.

A service time measured under overload would ask for too many replicas, and one measured on a
nearly idle fleet for too few. So it is fitted as a line over the requests on each replica.
"""

import math
from copy import copy

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.observation import Observation


class ServiceTime:
    """Fits `base_s * (1 + slowdown * batch)` to the completed requests."""

    def __init__(self, config: PolicyConfig) -> None:
        self.slowdown = config.assumed_slowdown
        self.recent_s = 0.0  # the mean of recent requests, or 0 until one has finished
        self._config = config
        self._base_s = config.assumed_service_s
        self._batch = 0.0  # the mean that the requests which finish now have run in
        # Decaying sums over completions. They do not decay while idle: the next burst needs them.
        self._latest, self._recent, self._lasting = _Sums(), _Sums(), _Sums()

    def at_s(self, batch: float) -> float:
        """Returns the service time when each replica runs `batch` requests."""
        return self._base_s * (1 + self.slowdown * batch)

    def rate_at(self, batch: float) -> float:
        """Returns the requests a second that a replica completes when it runs `batch`."""
        return batch / self.at_s(batch)

    def batch_at(self, service_s: float) -> float:
        """Returns the batch at which requests take `service_s`."""
        return (service_s / self._base_s - 1) / self.slowdown if self.slowdown else math.inf

    def add(self, observation: Observation, elapsed_s: float) -> None:
        """Records one tick."""
        traffic, config = observation.traffic, self._config
        if observation.ready and traffic.mean_running:
            batch = max(1.0, traffic.mean_running / observation.ready)
            # On average, a request that finishes now did its work half a service time ago.
            weight = min(1, 2 * elapsed_s / self.recent_s) if self.recent_s and self._batch else 1
            self._batch += weight * (batch - self._batch)
        count, total_s = traffic.completions_per_s * elapsed_s, traffic.service_s_per_s * elapsed_s
        if not count or not total_s:
            return
        batch = max(1.0, self._batch)
        self._latest.add(count, total_s, batch, config.shift_requests)
        self._recent.add(count, total_s, batch, config.service_time_requests)
        self._lasting.add(count, total_s, batch, config.slowdown_requests)
        self.slowdown = self._fit_slowdown()
        shift = self._latest.base_s(self.slowdown) / self._recent.base_s(self.slowdown)
        if max(shift, 1 / shift) > config.shift_factor:  # the requests have changed
            self._recent = copy(self._latest)
            self._lasting = _Sums()  # or longer answers in larger batches would pass for a slowdown
        self.recent_s = self._recent.seconds / self._recent.count
        self._base_s = self._recent.base_s(self.slowdown)

    def _fit_slowdown(self) -> float:
        """Fits the slope by least squares. While batches are alike, the assumed one prevails."""
        sums, config = self._lasting, self._config
        mean_batch, mean_s = sums.batch / sums.count, sums.seconds / sums.count
        assumed_slope = mean_s / (1 / config.assumed_slowdown + mean_batch)
        prior = config.assumed_slowdown_requests * mean_batch**2
        covariance = sums.batch_seconds - sums.batch * mean_s + prior * assumed_slope
        variance = sums.batch_squared - sums.batch * mean_batch + prior
        slope = min(max(covariance / variance, 0), config.max_batch_share * mean_s / mean_batch)
        return slope / (mean_s - slope * mean_batch)


class _Sums:
    """Sums the terms of a least-squares fit of service time on batch size, as they decay."""

    def __init__(self) -> None:
        self.count = self.seconds = self.batch = self.batch_squared = self.batch_seconds = 0.0

    def add(self, count: float, total_s: float, batch: float, memory_requests: float) -> None:
        kept = math.exp(-count / memory_requests)
        self.count = kept * self.count + count
        self.seconds = kept * self.seconds + total_s
        self.batch = kept * self.batch + count * batch
        self.batch_squared = kept * self.batch_squared + count * batch * batch
        self.batch_seconds = kept * self.batch_seconds + total_s * batch

    def base_s(self, slowdown: float) -> float:
        """Returns the mean service time, less what the batches added to it."""
        return self.seconds / (self.count + slowdown * self.batch)
