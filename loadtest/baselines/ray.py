"""Ray Serve's default policy, with its default delays and gains."""

import math
from collections import deque

from autoscaler.policy.observation import Decision, Observation
from loadtest.baselines.signal import bounded, load_of

_SAMPLE_S = 6
_PUSH_S = 10
_LOOK_BACK_S = 30
_UP_DELAY_S = 30
_DOWN_DELAY_S = 600


class RayServe:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()
        self._pushed: list[tuple[float, float]] = []
        self._direction, self._since_s = 0, 0.0

    def __call__(self, seen: Observation, now_s: float) -> Decision:
        load, goal = self._signal(seen, now_s), seen.size
        reason = f"{load:.1f} requests over {_LOOK_BACK_S} s"
        if not seen.ready:  # from zero it starts one, whatever the backlog
            return bounded(max(goal, int(load > 0)), seen, reason)
        wanted = bounded(math.ceil(load / seen.scaling.target), seen, reason).replicas
        direction = (wanted > goal) - (wanted < goal)
        if direction != self._direction:
            self._direction, self._since_s = direction, now_s
        if direction and now_s - self._since_s >= (_UP_DELAY_S if direction > 0 else _DOWN_DELAY_S):
            goal, self._direction = max(wanted, int(goal > 1)), 0  # 1 to 0 takes a wait of its own
        return bounded(goal, seen, reason)

    def _signal(self, seen: Observation, now_s: float) -> float:
        second, load = round(now_s), load_of(seen, averaged=False)
        urgent = not seen.size and load > 0
        if urgent or second % _SAMPLE_S == 0:
            self._samples.append((now_s, load))
        if urgent or second % _PUSH_S == 0:
            while self._samples and self._samples[0][0] < now_s - _LOOK_BACK_S:
                self._samples.popleft()
            self._pushed = list(self._samples)
        if not self._pushed:
            return 0.0
        # Each sample stands until the next, and the last until now; the loop runs every 0.1 s.
        ends = [at_s for at_s, _ in self._pushed[1:]] + [now_s + 0.1]
        area = sum(
            (end - at_s) * value for (at_s, value), end in zip(self._pushed, ends, strict=True)
        )
        return area / (ends[-1] - self._pushed[0][0])
