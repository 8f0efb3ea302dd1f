"""Kubernetes' HPA on the service's total concurrency, as KEDA sets it up, with KEDA's step to zero.

It sees the metric without the delay that a Prometheus between them would add.
"""

import math
from collections import deque

from autoscaler.policy.observation import Decision, Observation
from loadtest.peers.signal import bounded, load_of

_SYNC_S = 15
_TOLERANCE = 0.1
_STABILIZATION_S = 300
_KEDA_POLL_S = 30
_KEDA_COOLDOWN_S = 300


def propose(total: float, replicas: int, target: float) -> int:
    """For an external metric with an AverageValue target."""
    within = abs(total / (target * replicas) - 1) <= _TOLERANCE
    return replicas if within else math.ceil(total / target)


class Hpa:
    def __init__(self) -> None:
        self._proposals: deque[tuple[float, int]] = deque()
        self._active_s = 0.0

    def __call__(self, seen: Observation, now_s: float) -> Decision:
        second, load, size = round(now_s), load_of(seen, averaged=False), seen.size
        if not self._proposals:
            self._proposals.append((now_s, size))
        if second % _KEDA_POLL_S == 0:
            if load:
                self._active_s = now_s
                if not size:
                    return bounded(1, seen, "KEDA found the trigger active")
            elif not seen.scaling.min_replicas and now_s - self._active_s >= _KEDA_COOLDOWN_S:
                return Decision(0, "KEDA's cooldown passed")
        if second % _SYNC_S or not size:
            return Decision(size, "")
        replicas = self.stabilize(propose(load, size, seen.scaling.target), size, now_s)
        return bounded(max(1, replicas), seen, f"{load:.0f} requests")

    def stabilize(self, proposal: int, size: int, now_s: float) -> int:
        """As an HPA without a `behavior` field does."""
        self._proposals.append((now_s, proposal))
        while self._proposals[0][0] < now_s - _STABILIZATION_S:
            self._proposals.popleft()
        return min(max(proposal for _, proposal in self._proposals), max(2 * size, 4))
