"""One service's recent past. It is given the time."""

import math
from array import array
from bisect import bisect_left
from collections import deque
from typing import Any, NamedTuple

from autoscaler.policy.observation import Decision

KEPT_S = 3600
SAMPLE_EVERY_S = 2.0
_KEPT_DECISIONS = 50


class HistorySample(NamedTuple):
    load: float  # in the unit of the service's target
    capacity: float  # the target times the ready replicas
    ready: float
    paid: float  # starting and draining ones included
    desired: float
    waiting: float
    first_token_p50_s: float = math.nan
    first_token_p95_s: float = math.nan


class ServiceHistory:
    def __init__(self, now_s: float) -> None:
        self.replica_seconds = 0.0
        self._fixed_replica_seconds = 0.0
        self._began_s = self._now_s = now_s
        # Flat arrays, since a thousand services' hour would take a gigabyte as objects.
        self._times_s, self._values = array("d"), array("f")
        self._decisions: deque[dict[str, Any]] = deque(maxlen=_KEPT_DECISIONS)
        self._desired: int | None = None

    def add(
        self, now_s: float, sample: HistorySample, decision: Decision, max_replicas: int
    ) -> None:
        # A laptop that slept, or a clock that was set, used no replicas meanwhile.
        elapsed_s = min(max(0.0, now_s - self._now_s), 10 * SAMPLE_EVERY_S)
        self._now_s = now_s
        self.replica_seconds += sample.paid * elapsed_s
        self._fixed_replica_seconds += max_replicas * elapsed_s
        if self._times_s and now_s <= self._times_s[-1]:
            return
        self._times_s.append(now_s)
        self._values.extend(sample)
        if self._times_s[0] < now_s - 1.1 * KEPT_S:
            old = bisect_left(self._times_s, now_s - KEPT_S)
            del self._times_s[:old], self._values[: old * len(sample)]
        before, self._desired = self._desired, decision.replicas
        if before != decision.replicas and (before is not None or decision.replicas):
            self._decisions.appendleft(
                {
                    "time_s": now_s,
                    "from": before,
                    "to": decision.replicas,
                    "reason": decision.reason,
                }
            )

    def last(self, seconds: float) -> dict[str, Any]:
        first, width = bisect_left(self._times_s, self._now_s - seconds), len(HistorySample._fields)
        series = {
            name: [round(value, 3) for value in self._values[first * width + index :: width]]
            for index, name in enumerate(HistorySample._fields)
        }
        return {
            "times_s": self._times_s[first:].tolist(),
            "series": series,
            "decisions": list(self._decisions),
            "since_s": self._began_s,
            "replica_hours": self.replica_seconds / 3600,
            "fixed_replica_hours": self._fixed_replica_seconds / 3600,
        }
