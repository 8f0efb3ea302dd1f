"""Kubernetes' HPA on the service's total concurrency, as KEDA sets it up, with KEDA's step to zero.

It sees the metric without the delay that a Prometheus between them would add.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from autoscaler.policy.observation import Decision, Observation
from loadtest.baselines.signal import bounded, load_of

_SYNC_S = 15
_TOLERANCE = 0.1
_STABILIZATION_S = 300
_KEDA_POLL_S = 30
_KEDA_COOLDOWN_S = 300


def for_average_value(total: float, size: int, target: float) -> int:
    return size if _in_band(total / (target * size)) else math.ceil(total / target)


def for_value(value: float, size: int, ready: int, target: float) -> int:
    return size if _in_band(value / target) else math.ceil(value / target * ready)


def for_pods(samples: Sequence[float], size: int, target: float, pending: int = 0) -> int:
    """Pods that are neither sampled nor pending are missing, and count against any change."""
    missing, ratio = size - len(samples) - pending, sum(samples) / len(samples) / target
    if not missing and (not pending or ratio <= 1):
        return size if _in_band(ratio) else math.ceil(ratio * len(samples))
    counted = size if ratio > 1 else size - pending
    filled = (sum(samples) + (0 if ratio > 1 else missing * target)) / counted / target
    if _in_band(filled) or (filled > 1) != (ratio > 1):
        return size
    return (max if filled > 1 else min)(size, math.ceil(filled * counted))


def _in_band(ratio: float) -> bool:
    return abs(ratio - 1) <= _TOLERANCE


class Rules(NamedTuple):
    """One direction of a `behavior`. `select` picks among the changes that its policies allow."""

    window_s: float = 0
    pods: int | None = None
    percent: int | None = None
    period_s: float = 15
    select: Callable[[list[int]], int] = max

    def most_change(self, base: int) -> int:
        pods = [] if self.pods is None else [self.pods]
        share = [] if self.percent is None else [math.ceil(base * self.percent / 100)]
        return self.select(pods + share)


class Behavior(NamedTuple):
    """The defaults are what an empty `behavior` field means."""

    up: Rules = Rules(pods=4, percent=100)
    down: Rules = Rules(_STABILIZATION_S, percent=100)


@dataclass
class Hpa:
    behavior: Behavior | None = None
    metric: Literal["AverageValue", "Value", "Pods"] = "AverageValue"

    def __post_init__(self) -> None:
        self._proposals: deque[tuple[float, int]] = deque()
        self._changes: deque[tuple[float, int]] = deque()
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
        if second % _SYNC_S or not size or not (seen.ready or self.metric == "AverageValue"):
            return Decision(size, "")
        replicas = self.stabilize(self._propose(seen, load), size, now_s)
        decision = bounded(max(1, replicas), seen, f"{load:.0f} requests")
        if self.behavior:
            self._changes.append((now_s, decision.replicas - size))
        return decision

    def _propose(self, seen: Observation, load: float) -> int:
        size, ready, target = seen.size, seen.ready, seen.scaling.target
        if self.metric == "Value":
            return for_value(load / ready, size, ready, target)
        if self.metric == "Pods":
            return for_pods([load / ready] * ready, size, target, pending=size - ready)
        return for_average_value(load, size, target)

    def stabilize(self, proposal: int, size: int, now_s: float) -> int:
        rules = self.behavior or ()
        keep_s = max([_STABILIZATION_S, *(max(r.window_s, r.period_s) for r in rules)])
        self._proposals.append((now_s, proposal))
        for history in (self._proposals, self._changes):
            while history and history[0][0] < now_s - keep_s:
                history.popleft()
        if not self.behavior:
            return min(max(proposal for _, proposal in self._proposals), max(2 * size, 4))
        up, down = self.behavior
        low = min([proposal, *_since(self._proposals, now_s - up.window_s)])
        high = max([proposal, *_since(self._proposals, now_s - down.window_s)])
        if low > size:
            base = size - sum(_since(self._changes, now_s - up.period_s))
            return min(low, max(size, base + up.most_change(base)))
        base = size - sum(_since(self._changes, now_s - down.period_s))
        return min(size, max(high, base - down.most_change(base)))


def _since(history: deque[tuple[float, int]], cut_off_s: float) -> list[int]:
    return [value for at_s, value in history if at_s > cut_off_s]
