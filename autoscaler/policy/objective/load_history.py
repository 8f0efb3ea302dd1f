"""Remembers a fleet's recent load: what a request met, its mean, and whether it is level."""

import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from autoscaler.policy.objective.config import CONFIG
from serve.protocol import RequestTiming


class _Sample(NamedTuple):
    at_s: float
    batch_seconds: float  # the integral of the replicas' mean batch up to then
    concurrency: float  # of the whole service, the gateways' queues included


class LoadHistory:
    """Takes one sample a second."""

    def __init__(self) -> None:
        self.mean_running = 0.0  # while there was any load
        self._samples: deque[_Sample] = deque(maxlen=CONFIG.load_history_s)
        self._ready = 0
        self._grew_s = self._idle_s = -math.inf

    def add(self, running: float, waiting: float, ready: int, now_s: float) -> float:
        """Adds a sample, and returns the time since the last."""
        last = self._samples[-1] if self._samples else _Sample(now_s, 0, 0)
        elapsed_s = now_s - last.at_s
        batch_seconds = last.batch_seconds + elapsed_s * running / max(1, ready)
        self._samples.append(_Sample(now_s, batch_seconds, running + waiting))
        if ready > self._ready > 0:
            self._grew_s = now_s
        self._ready = ready
        if not last.concurrency:  # load that began within this second is only partly in it
            self._idle_s = now_s
        if running:
            kept = math.exp(-elapsed_s / CONFIG.load_memory_s)
            self.mean_running = kept * (self.mean_running or running) + (1 - kept) * running
        return elapsed_s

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
