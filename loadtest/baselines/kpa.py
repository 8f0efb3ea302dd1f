"""Knative's pod autoscaler."""

import math
from dataclasses import dataclass

from autoscaler.policy.history import Peak
from autoscaler.policy.observation import Decision, Observation
from loadtest.baselines.signal import bounded, load_of

_TICK_S = 2


class Window:
    """A mean of one-second buckets. Holes count as zero, but not the time outside the data."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self._buckets: dict[int, float] = {}
        self._first = self._last = -seconds

    def write(self, second: int, value: float) -> None:
        if second <= self._last - self._seconds:
            return
        if second >= self._last + self._seconds:
            self._buckets, self._first = {}, second
        for old in range(self._last, second) if self._buckets else ():
            self._buckets.pop(old + 1 - self._seconds, None)
        self._buckets[second] = self._buckets.get(second, 0) + value
        self._first, self._last = min(self._first, second), max(self._last, second)

    def mean(self, second: int) -> float:
        count = min(self._last - self._first + 1, self._seconds - max(0, second - self._last))
        if count <= 0:
            return 0.0
        return round(
            sum(v for at, v in self._buckets.items() if at > self._last - count) / count, 6
        )


@dataclass
class Kpa:
    utilization: float = 0.7
    scale_down_delay_s: float = 0
    up_rate: float = 1000
    down_rate: float = 2
    panic_threshold: float = 2
    activation_scale: int = 1
    stable_s: int = 60

    def __post_init__(self) -> None:
        self._stable, self._panic = Window(self.stable_s), Window(max(1, self.stable_s // 10))
        self._hot_s: float | None = None
        self._high_water = 0
        self._recent = Peak()
        self._active_since_s: float | None = None
        self._started = False

    def __call__(self, seen: Observation, now_s: float) -> Decision:
        second, load = round(now_s), load_of(seen, averaged=True)
        if seen.ready or load:  # at zero pods nothing is scraped
            self._stable.write(second, load)
            self._panic.write(second, load)
        if not self._started and seen.ready > 1:
            self._hot_s, self._high_water = now_s, seen.ready
        self._started = True
        if second % _TICK_S and (seen.size or not load):
            return Decision(seen.size, "")
        stable, panic = self._stable.mean(second), self._panic.mean(second)
        replicas = self.tick(stable, panic, seen.ready, self.target(seen.scaling.target), now_s)
        if not seen.ready:
            self._active_since_s = None
        elif self._active_since_s is None:
            self._active_since_s = now_s
        if not replicas and seen.size:  # the last pod goes only after a stable window of service
            since_s = self._active_since_s
            replicas = seen.size if since_s is None else int(now_s - since_s < self.stable_s)
        mode = "stable" if self._hot_s is None else "panic"
        return bounded(replicas, seen, f"{mode}: means of {stable:.1f} and {panic:.1f}")

    def target(self, capacity: float) -> float:
        return max(0.01, capacity * self.utilization)

    def tick(self, stable: float, panic: float, ready: int, target: float, now_s: float) -> int:
        ready = max(1, ready)
        low, high = math.floor(ready / self.down_rate), math.ceil(ready * self.up_rate)

        def pods(load: float) -> int:
            limited = min(max(math.ceil(load / target), low), high)
            return max(limited, self.activation_scale) if load else limited

        if math.ceil(panic / target) / ready >= self.panic_threshold:
            self._hot_s = now_s
        elif self._hot_s is not None and now_s - self._hot_s > self.stable_s:
            self._hot_s, self._high_water = None, 0
        result = pods(stable)
        if self._hot_s is not None:
            result = self._high_water = max(self._high_water, result, pods(panic))
        if not self.scale_down_delay_s:
            return result
        return int(self._recent.add(result, now_s, self.scale_down_delay_s))
