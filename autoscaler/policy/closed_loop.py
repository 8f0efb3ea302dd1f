"""Detects a closed loop: clients that each send a request when their last one ends.

Their concurrency is level, whereas that of random arrivals varies by about the square root of
their number. So is that of long requests, of which none has finished yet.
"""

import math
from typing import NamedTuple

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.history import Extremes, Series
from autoscaler.policy.observation import Observation


class LevelConcurrency(NamedTuple):
    """The narrow range in which the requests in flight have stayed."""

    low: float
    high: float
    has_completions: bool  # requests have ended, and others have taken their place


class LevelDetector:
    """Keeps one service's recent concurrency. Its owner fills `arrivals`."""

    def __init__(self, config: PolicyConfig, arrivals: Series) -> None:
        self.ready_for_s = 0.0  # how long the number of ready replicas has not changed
        self.remaining_clients = 0.0  # of the last level, those that have not been seen to leave
        self._config, self._arrivals = config, arrivals
        self._completions = Series(config.max_level_s)
        self._concurrency = Extremes(config.max_level_s)
        self._regular_for_s = 0.0  # how long the readings have come without a gap
        self._ready, self._ready_fell = 0, False
        self._last_high, self._last_s = 0.0, -math.inf  # the last level, and when it was seen
        self._paced_high, self._paced_until_s = 0.0, -math.inf  # one that proved to be paced

    def add(self, observation: Observation, elapsed_s: float, now_s: float) -> None:
        """Records one tick."""
        traffic = observation.traffic
        self._completions.add(traffic.completions_per_s, now_s)
        self._concurrency.add(traffic.mean_running + traffic.mean_waiting, now_s)
        _, highest = self._concurrency.within(self._config.level_s)
        is_recent = now_s - self._last_s <= self._config.max_wavering_s
        self.remaining_clients = min(self.remaining_clients, highest) if is_recent else 0
        is_regular = elapsed_s <= self._config.max_reading_gap_s
        self._regular_for_s = self._regular_for_s + elapsed_s if is_regular else 0
        self.ready_for_s += elapsed_s
        if observation.ready != self._ready:
            self._ready_fell = observation.ready < self._ready
            self._ready, self.ready_for_s = observation.ready, 0

    def busiest(self) -> float:
        """Returns the highest concurrency of the longest span, or infinity until that is known."""
        span_s = self._config.max_level_s
        return self._concurrency.within(span_s)[1] if self._regular_for_s >= span_s else math.inf

    def find(self, longest_s: float, now_s: float) -> LevelConcurrency | None:
        """Returns the concurrency if it has been level for enough completions, or `longest_s`."""
        level = self._measure(longest_s)
        if level:
            self._last_high, self._last_s = level.high, now_s
            is_paced = abs(level.high - self._paced_high) <= self._tolerance(level.high)
            if is_paced and now_s < self._paced_until_s:
                self.remaining_clients = 0
                return None
            self.remaining_clients = level.low if level.has_completions else 0
            return level
        just_shrank = self._ready_fell and self.ready_for_s < longest_s
        if just_shrank and now_s - self._last_s < longest_s:
            _, present = self._concurrency.within(1)
            if present > self._last_high + self._tolerance(present):
                self._paced_high = self._last_high
                self._paced_until_s = now_s + self._config.paced_memory_s
        return None

    def _measure(self, longest_s: float) -> LevelConcurrency | None:
        config, span_s = self._config, self._config.level_s
        while True:
            low, high = self._concurrency.within(span_s)
            if span_s > self._regular_for_s or not low or high - low > self._tolerance(low):
                return None
            completions = max(0, self._completions.mean(span_s) * span_s)
            if completions >= config.level_requests or span_s >= longest_s:
                break
            span_s = min(2 * span_s, longest_s)
        arrivals = self._arrivals.mean(span_s) * span_s
        if arrivals > config.max_arrivals_per_completion * completions + 1:
            return None
        if high - low > self._tolerance(completions):
            return None
        if completions <= 1 and self.ready_for_s < span_s:
            return None  # new replicas have not had the time to finish anything
        return LevelConcurrency(low, high, has_completions=completions > 1)

    def _tolerance(self, requests: float) -> float:
        config = self._config
        return config.level_requests_at_once + config.level_share_of_noise * math.sqrt(requests)
