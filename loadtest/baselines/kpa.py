"""Models Knative's pod autoscaler (KPA), with its stable and panic modes."""

import math
from dataclasses import dataclass

from autoscaler.policy.decision import Decision
from autoscaler.policy.history import Peak
from autoscaler.policy.observation import Observation
from loadtest.baselines.common import clamped, metric_value

_TICK_S = 2


class BucketWindow:
    """Averages a sliding window of one-second buckets.

    Empty buckets between two writes count as zero. Those before the first write and after the
    last are left out.
    """

    def __init__(self, length_s: int) -> None:
        self._length_s = length_s
        self._buckets: dict[int, float] = {}
        self._first_s = self._last_s = -length_s

    def write(self, second: int, value: float) -> None:
        if second <= self._last_s - self._length_s:
            return
        if second >= self._last_s + self._length_s:
            self._buckets, self._first_s = {}, second
        if self._buckets:
            for passed in range(self._last_s, second):
                self._buckets.pop(passed + 1 - self._length_s, None)
        self._buckets[second] = self._buckets.get(second, 0) + value
        self._first_s, self._last_s = min(self._first_s, second), max(self._last_s, second)

    def mean(self, second: int) -> float:
        written_s = self._last_s - self._first_s + 1
        count = min(written_s, self._length_s - max(0, second - self._last_s))
        if count <= 0:
            return 0.0
        total = sum(value for at_s, value in self._buckets.items() if at_s > self._last_s - count)
        return round(total / count, 6)


@dataclass
class Kpa:
    """Scales as Knative does. The fields are its settings, with its defaults."""

    utilization: float = 0.7
    scale_down_delay_s: float = 0
    max_scale_up_rate: float = 1000
    max_scale_down_rate: float = 2
    panic_threshold: float = 2
    activation_scale: int = 1
    stable_window_s: int = 60

    def __post_init__(self) -> None:
        self._stable_window = BucketWindow(self.stable_window_s)
        self._panic_window = BucketWindow(max(1, self.stable_window_s // 10))
        self._last_panic_s: float | None = None  # None in stable mode
        self._max_panic_pods = 0
        self._delay_window = Peak()
        self._active_since_s: float | None = None
        self._started = False

    def __call__(self, observation: Observation, now_s: float) -> Decision:
        second, size, ready = round(now_s), observation.size, observation.ready
        load = metric_value(observation, averaged=True)
        if ready or load:  # at zero pods nothing is scraped
            self._stable_window.write(second, load)
            self._panic_window.write(second, load)
        if not self._started and ready > 1:  # Knative starts in panic mode, so as not to shrink
            self._last_panic_s, self._max_panic_pods = now_s, ready
        self._started = True
        activating = size == 0 and load != 0
        if second % _TICK_S != 0 and not activating:
            return Decision(size, "")
        stable, panic = self._stable_window.mean(second), self._panic_window.mean(second)
        replicas = self.tick(stable, panic, ready, self.target(observation.scaling.target), now_s)
        if not ready:
            self._active_since_s = None
        elif self._active_since_s is None:
            self._active_since_s = now_s
        if size and not replicas:  # the last pod goes only after it has served a stable window
            if self._active_since_s is None:
                replicas = size
            elif now_s - self._active_since_s < self.stable_window_s:
                replicas = 1
        mode = "stable" if self._last_panic_s is None else "panic"
        return clamped(replicas, observation, f"{mode}: means of {stable:.1f} and {panic:.1f}")

    def target(self, capacity: float) -> float:
        """Returns the load that Knative aims at on each pod."""
        return max(0.01, capacity * self.utilization)

    def tick(self, stable: float, panic: float, ready: int, target: float, now_s: float) -> int:
        """Returns the pods wanted for the mean loads of the stable and the panic window."""
        ready = max(1, ready)
        min_pods = math.floor(ready / self.max_scale_down_rate)
        max_pods = math.ceil(ready * self.max_scale_up_rate)

        def pods_for(load: float) -> int:
            limited = min(max(math.ceil(load / target), min_pods), max_pods)
            return max(limited, self.activation_scale) if load else limited

        if math.ceil(panic / target) / ready >= self.panic_threshold:
            self._last_panic_s = now_s
        elif self._last_panic_s is not None and now_s - self._last_panic_s > self.stable_window_s:
            self._last_panic_s, self._max_panic_pods = None, 0
        pods = pods_for(stable)
        if self._last_panic_s is not None:  # panic mode never scales down
            pods = self._max_panic_pods = max(self._max_panic_pods, pods, pods_for(panic))
        if not self.scale_down_delay_s:
            return pods
        return int(self._delay_window.add(pods, now_s, self.scale_down_delay_s))
