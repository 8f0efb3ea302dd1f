"""Models Kubernetes' HPA on the service's total concurrency, with KEDA for scaling to zero.

It sees the metric without the delay that a Prometheus in between would add.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from autoscaler.policy.decision import Decision
from autoscaler.policy.observation import Observation
from loadtest.baselines.common import clamped, metric_value

_SYNC_PERIOD_S = 15
_TOLERANCE = 0.1
_STABILIZATION_WINDOW_S = 300
_KEDA_POLLING_INTERVAL_S = 30
_KEDA_COOLDOWN_S = 300


def replicas_for_average_value(total: float, size: int, target: float) -> int:
    """Returns the HPA's recommendation for an external metric of type AverageValue."""
    return size if _within_tolerance(total / (target * size)) else math.ceil(total / target)


def replicas_for_value(value: float, size: int, ready: int, target: float) -> int:
    """Returns the HPA's recommendation for an external metric of type Value."""
    return size if _within_tolerance(value / target) else math.ceil(value / target * ready)


def replicas_for_pods(samples: Sequence[float], size: int, target: float, pending: int = 0) -> int:
    """Returns the HPA's recommendation for a metric that each pod reports.

    Pods that are neither sampled nor pending are missing, and count against any change.
    """
    missing = size - len(samples) - pending
    ratio = sum(samples) / len(samples) / target
    scaling_up = ratio > 1
    if not missing and not (pending and scaling_up):
        return size if _within_tolerance(ratio) else math.ceil(ratio * len(samples))
    if scaling_up:  # pods without a sample count as idle
        pods, total = size, sum(samples)
    else:  # missing pods count as at the target, and pending ones are left out
        pods, total = size - pending, sum(samples) + missing * target
    adjusted_ratio = total / pods / target
    if _within_tolerance(adjusted_ratio) or (adjusted_ratio > 1) != scaling_up:
        return size
    replicas = math.ceil(adjusted_ratio * pods)
    return max(size, replicas) if scaling_up else min(size, replicas)


def _within_tolerance(ratio: float) -> bool:
    return abs(ratio - 1) <= _TOLERANCE


class ScalingRules(NamedTuple):
    """The `scaleUp` or `scaleDown` half of an HPA's `behavior`."""

    window_s: float = 0  # the stabilization window
    pods: int | None = None
    percent: int | None = None
    period_s: float = 15
    select: Callable[[list[int]], int] = max  # `selectPolicy`

    def max_change(self, period_start_size: int) -> int:
        """Returns how many replicas may be added or removed within one period."""
        limits = []
        if self.pods is not None:
            limits.append(self.pods)
        if self.percent is not None:
            limits.append(math.ceil(period_start_size * self.percent / 100))
        return self.select(limits)


class Behavior(NamedTuple):
    """An HPA's `behavior` field. The defaults are what an empty one means."""

    up: ScalingRules = ScalingRules(pods=4, percent=100)
    down: ScalingRules = ScalingRules(window_s=_STABILIZATION_WINDOW_S, percent=100)


@dataclass
class Hpa:
    """Scales between zero and one replica as KEDA does, and above that as the HPA does."""

    behavior: Behavior | None = None
    metric: Literal["AverageValue", "Value", "Pods"] = "AverageValue"

    def __post_init__(self) -> None:
        # Both hold (time, replicas), oldest first.
        self._recommendations: deque[tuple[float, int]] = deque()
        self._changes: deque[tuple[float, int]] = deque()
        self._last_active_s = 0.0

    def __call__(self, observation: Observation, now_s: float) -> Decision:
        second, size = round(now_s), observation.size
        load = metric_value(observation, averaged=False)
        if not self._recommendations:
            self._recommendations.append((now_s, size))
        if second % _KEDA_POLLING_INTERVAL_S == 0:
            cooled_down = now_s - self._last_active_s >= _KEDA_COOLDOWN_S
            if load:
                self._last_active_s = now_s
                if not size:
                    return clamped(1, observation, "KEDA found the trigger active")
            elif cooled_down and observation.scaling.min_replicas == 0:
                return Decision(0, "KEDA's cooldown passed")
        has_metric = observation.ready > 0 or self.metric == "AverageValue"
        if second % _SYNC_PERIOD_S != 0 or not size or not has_metric:
            return Decision(size, "")
        replicas = self.stabilize(self._recommend(observation, load), size, now_s)
        decision = clamped(max(1, replicas), observation, f"{load:.0f} requests")
        if self.behavior:
            self._changes.append((now_s, decision.replicas - size))
        return decision

    def _recommend(self, observation: Observation, load: float) -> int:
        size, ready, target = observation.size, observation.ready, observation.scaling.target
        if self.metric == "Value":
            return replicas_for_value(load / ready, size, ready, target)
        if self.metric == "Pods":
            return replicas_for_pods([load / ready] * ready, size, target, pending=size - ready)
        return replicas_for_average_value(load, size, target)

    def stabilize(self, recommendation: int, size: int, now_s: float) -> int:
        """Records a recommendation, and applies the stabilization windows and rate limits to it."""
        keep_s: float = _STABILIZATION_WINDOW_S
        for rules in self.behavior or ():
            keep_s = max(keep_s, rules.window_s, rules.period_s)
        self._recommendations.append((now_s, recommendation))
        for history in (self._recommendations, self._changes):
            while history and history[0][0] < now_s - keep_s:
                history.popleft()
        if not self.behavior:
            highest = max(replicas for _, replicas in self._recommendations)
            return min(highest, max(2 * size, 4))
        up, down = self.behavior
        lowest = min([recommendation, *_since(self._recommendations, now_s - up.window_s)])
        highest = max([recommendation, *_since(self._recommendations, now_s - down.window_s)])
        if lowest > size:
            start_size = size - sum(_since(self._changes, now_s - up.period_s))
            return min(lowest, max(size, start_size + up.max_change(start_size)))
        start_size = size - sum(_since(self._changes, now_s - down.period_s))
        return min(size, max(highest, start_size - down.max_change(start_size)))


def _since(history: deque[tuple[float, int]], cut_off_s: float) -> list[int]:
    return [value for at_s, value in history if at_s > cut_off_s]
