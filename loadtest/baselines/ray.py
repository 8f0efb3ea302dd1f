"""Models Ray Serve's default policy, with its default delays and scaling factors."""

import math
from collections import deque

from autoscaler.policy.decision import Decision
from autoscaler.policy.observation import Observation
from loadtest.baselines.common import clamped, metric_value

_SAMPLE_INTERVAL_S = 6
_PUSH_INTERVAL_S = 10
_CONTROL_LOOP_S = 0.1
_LOOK_BACK_S = 30
_UPSCALE_DELAY_S = 30
_DOWNSCALE_DELAY_S = 600


class RayServe:
    """Changes the size once the wanted size has been above it, or below it, for a whole delay."""

    def __init__(self) -> None:
        # Both hold (time, load): as replicas sample it, and as the controller last received it.
        self._samples: deque[tuple[float, float]] = deque()
        self._pushed: list[tuple[float, float]] = []
        self._direction = 0  # 1 while more replicas are wanted, and -1 while fewer are
        self._direction_since_s = 0.0

    def __call__(self, observation: Observation, now_s: float) -> Decision:
        load, size = self._mean_load(observation, now_s), observation.size
        reason = f"{load:.1f} requests over {_LOOK_BACK_S} s"
        if not observation.ready:  # from zero it starts one, whatever the backlog
            return clamped(max(size, 1) if load > 0 else size, observation, reason)
        wanted = clamped(math.ceil(load / observation.scaling.target), observation, reason).replicas
        if wanted > size:
            direction, delay_s = 1, _UPSCALE_DELAY_S
        elif wanted < size:
            direction, delay_s = -1, _DOWNSCALE_DELAY_S
        else:
            direction, delay_s = 0, 0
        if direction != self._direction:
            self._direction, self._direction_since_s = direction, now_s
        if direction and now_s - self._direction_since_s >= delay_s:
            self._direction = 0
            size = max(wanted, 1) if size > 1 else wanted  # from 1 to 0 takes a delay of its own
        return clamped(size, observation, reason)

    def _mean_load(self, observation: Observation, now_s: float) -> float:
        """Returns the time-weighted mean of the samples that the controller has received."""
        second, load = round(now_s), metric_value(observation, averaged=False)
        activating = observation.size == 0 and load > 0
        if activating or second % _SAMPLE_INTERVAL_S == 0:
            self._samples.append((now_s, load))
        if activating or second % _PUSH_INTERVAL_S == 0:
            while self._samples and self._samples[0][0] < now_s - _LOOK_BACK_S:
                self._samples.popleft()
            self._pushed = list(self._samples)
        if not self._pushed:
            return 0.0
        # Each sample holds until the next one, and the last until the control loop next runs.
        ends_s = [at_s for at_s, _ in self._pushed[1:]] + [now_s + _CONTROL_LOOP_S]
        spans = zip(self._pushed, ends_s, strict=True)
        area = sum((end_s - at_s) * value for (at_s, value), end_s in spans)
        return area / (ends_s[-1] - self._pushed[0][0])
