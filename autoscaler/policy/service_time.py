"""Learns how long a request takes, and how much a larger batch slows it down.

A service time measured under overload would ask for too many replicas, and one measured on a
nearly idle fleet for too few. So it is fitted as a line over the requests on each replica.
"""

import math
from dataclasses import dataclass, replace

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.observation import Observation


class ServiceTime:
    """Fits `base_s * (1 + slowdown * batch)` to the completed requests."""

    def __init__(self, config: PolicyConfig) -> None:
        self.slowdown = config.assumed_slowdown
        self.recent_s = 0.0  # the mean of recent requests, or 0 until one has finished
        self._config = config
        self._base_s = config.assumed_service_s
        # Each replica's batch and arrival rate, while the requests that finish now were running.
        self._batch, self._rate = 1.0, 0.0
        # Decaying sums over completions. They do not decay while idle: the next burst needs them.
        self._latest = _Sums(config.shift_requests)
        self._recent = _Sums(config.service_time_requests)
        self._lasting = _Sums(config.slowdown_requests)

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
            # On average, a request that finishes now did its work half a service time ago.
            weight = min(1, 2 * elapsed_s / self.recent_s) if self.recent_s else 1
            self._batch += weight * (max(1, traffic.mean_running / observation.ready) - self._batch)
            self._rate += weight * (traffic.arrivals_per_s / observation.ready - self._rate)
        count, total_s = traffic.completions_per_s * elapsed_s, traffic.service_s_per_s * elapsed_s
        if not count or not total_s:
            return
        for sums in (self._latest, self._recent, self._lasting):
            sums.add(count, total_s, self._batch, self._rate)
        self.slowdown = self._fit_slowdown()
        shift = self._latest.base_s(self.slowdown) / self._recent.base_s(self.slowdown)
        if max(shift, 1 / shift) > config.shift_factor:  # the requests have changed
            self._recent = replace(self._latest, memory_requests=config.service_time_requests)
            self._lasting = _Sums(config.slowdown_requests)
        self.recent_s = self._recent.seconds / self._recent.count
        self._base_s = self._recent.base_s(self.slowdown)

    def _fit_slowdown(self) -> float:
        """Fits the slope to the changes in batch size that the arrivals for each replica caused.

        Longer answers fill the batch too, and would pass for a slowdown in a plain regression.
        While that arrival rate does not vary, the assumed slope prevails.
        """
        sums, config = self._lasting, self._config
        if not sums.rate:
            return self.slowdown
        mean_batch, mean_s = sums.batch / sums.count, sums.seconds / sums.count
        assumed_slope = mean_s / (1 / config.assumed_slowdown + mean_batch)
        prior = config.assumed_slowdown_requests * mean_batch * sums.rate / sums.count
        extra_s = sums.rate_seconds - sums.rate * mean_s + prior * assumed_slope
        extra_batch = max(0, sums.rate_batch - sums.rate * mean_batch) + prior
        slope = min(max(extra_s / extra_batch, 0), config.max_batch_share * mean_s / mean_batch)
        return slope / (mean_s - slope * mean_batch)


@dataclass(slots=True)
class _Sums:
    """Sums the terms of the fit over completed requests, which decay as more complete."""

    memory_requests: float
    count: float = 0
    seconds: float = 0
    batch: float = 0
    rate: float = 0
    rate_batch: float = 0
    rate_seconds: float = 0

    def add(self, count: float, total_s: float, batch: float, rate: float) -> None:
        kept = math.exp(-count / self.memory_requests)
        self.count = kept * self.count + count
        self.seconds = kept * self.seconds + total_s
        self.batch = kept * self.batch + count * batch
        self.rate = kept * self.rate + count * rate
        self.rate_batch = kept * self.rate_batch + count * rate * batch
        self.rate_seconds = kept * self.rate_seconds + rate * total_s

    def base_s(self, slowdown: float) -> float:
        """Returns the mean service time, less what the batches added to it."""
        return self.seconds / (self.count + slowdown * self.batch)
