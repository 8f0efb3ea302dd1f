"""Times the parts of a replica's start that the replica itself can see."""

import time
from collections import defaultdict
from typing import Literal

from serve.protocol import StartTimes

Part = Literal["waiting_s", "pull_s", "load_s", "warm_up_s"]


class StartTimer:
    """Counts each moment of a start towards one part. The first imports count as the load."""

    def __init__(self, launched_s: float) -> None:
        self._seconds = defaultdict[str, float](float)
        self._part: Part | None = "load_s"
        self._since_s = launched_s

    def begin(self, part: Part | None) -> None:
        """Ends the part in progress, and begins another. None ends the start."""
        if self._part:
            now_s = time.monotonic()
            self._seconds[self._part] += now_s - self._since_s
            self._part, self._since_s = part, now_s

    @property
    def own_s(self) -> float:
        """The time of the parts that have ended, less any wait for the other ranks of a gang."""
        return round(sum(self._seconds.values()) - self._seconds["waiting_s"], 3)

    def times(self) -> StartTimes:
        """Returns the time of each part so far."""
        seconds = dict(self._seconds)
        if self._part:
            seconds[self._part] = self._seconds[self._part] + time.monotonic() - self._since_s
        return StartTimes(**{part: round(value, 1) for part, value in seconds.items()})
