"""Remembers a fleet's recent load: what a request met, its mean, and whether it is level."""

import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.trend import rising_line
from serve.protocol import RequestTiming


class _Sample(NamedTuple):
    at_s: float
    batch_seconds: float  # the integral of the replicas' mean batch up to then
    concurrency: float  # of the whole service, the gateways' queues included
    arrivals_per_s: float


class LoadHistory:
    """Takes one sample a second."""

    def __init__(self) -> None:
        self.mean_running = 0.0  # while there was any load
        self._samples: deque[_Sample] = deque(maxlen=CONFIG.load_history_s)
        self._ready = 0
        self._grew_s = self._idle_s = -math.inf

    def add(
        self, arrivals_per_s: float, running: float, waiting: float, ready: int, now_s: float
    ) -> float:
        """Adds a sample, and returns the time since the last."""
        last = self._samples[-1] if self._samples else _Sample(now_s, 0, 0, 0)
        elapsed_s = now_s - last.at_s
        batch_seconds = last.batch_seconds + elapsed_s * running / max(1, ready)
        self._samples.append(_Sample(now_s, batch_seconds, running + waiting, arrivals_per_s))
        if ready > self._ready > 0:
            self._grew_s = now_s
        self._ready = ready
        if not last.concurrency:  # load that began within this second is only partly in it
            self._idle_s = now_s
        if running:
            kept = math.exp(-elapsed_s / CONFIG.load_memory_s)
            self.mean_running = kept * (self.mean_running or running) + (1 - kept) * running
        return elapsed_s

    @property
    def is_busy(self) -> bool:
        return self._samples[-1].concurrency >= CONFIG.level_min_concurrency

    def batch_met_by(self, timing: RequestTiming) -> float | None:
        """Returns the fleet's mean batch while a request ran that has just ended.

        Against that, and not its own replica's batch, an uneven balancer shows in the residuals.
        It is None if the fleet had just grown, which is uneven for about one request's time.
        """
        last = self._samples[-1]
        admitted_s = last.at_s - timing.total_s
        first = self._samples[max(0, bisect_left(self._samples, (admitted_s,)) - 1)]
        if self._grew_s > admitted_s - timing.total_s or first is last:
            return None
        mean = (last.batch_seconds - first.batch_seconds) / (last.at_s - first.at_s)
        # In a nearly idle fleet the mean hides whether this request had company.
        return max(mean, min(timing.batch, 2), timing.batch / CONFIG.max_imbalance)

    def rate_growth(self, ahead_s: float) -> float:
        """Returns the factor by which a rising arrival rate will have grown in this time."""
        now_s = self._samples[-1].at_s
        since_s = max(self._idle_s, now_s - CONFIG.rate_trend_s)
        samples = [sample for sample in self._samples if sample.at_s > since_s]
        times_s, rates = [s.at_s - now_s for s in samples], [s.arrivals_per_s for s in samples]
        line = rising_line(times_s, rates)
        if not line:
            return 1
        slope, rate_now = line
        misfit = sum((r - rate_now - slope * t) ** 2 for t, r in zip(times_s, rates, strict=True))
        if misfit > CONFIG.max_ramp_dispersion * sum(rates):
            return 1
        return min(1 + slope * ahead_s / rate_now, CONFIG.max_rate_growth)

    def is_level(self, request_s: float) -> bool:
        """Returns whether the concurrency varies far less than by chance, as in a closed loop.

        It goes by a quantile of the changes over one request's time, so one step does not count.
        """
        span_s = max(CONFIG.level_min_s, CONFIG.level_request_times * request_s)
        since_s = max(self._idle_s, self._samples[-1].at_s - span_s)
        loads = [sample.concurrency for sample in self._samples if sample.at_s > since_s]
        lag = min(math.ceil(request_s), len(loads) // 2)
        if not lag or min(loads) < CONFIG.level_min_concurrency:
            return False
        changes = sorted(abs(a - b) for a, b in zip(loads, loads[lag:], strict=False))
        usual_change = changes[int(CONFIG.level_quantile * len(changes))]
        return usual_change < CONFIG.level_max_deviations * math.sqrt(loads[-1])
