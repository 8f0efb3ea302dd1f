"""Tells an engine that hangs from one that is idle or slow."""

from serve.engines.engine import Activity

# A long prompt on a large model shows no progress for tens of seconds.
DEFAULT_HANG_TIMEOUT_S = 180.0


class Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._progress: float | None = None
        self._moved_s = self._now_s = 0.0

    def observe(self, activity: Activity, now_s: float) -> None:
        if not activity.busy or activity.progress != self._progress:
            self._progress, self._moved_s = activity.progress, now_s
        self._now_s = now_s

    @property
    def stalled(self) -> bool:
        """Suspect enough to be given no new requests."""
        return self._now_s - self._moved_s >= self.timeout_s / 6

    @property
    def hung(self) -> bool:
        return self._now_s - self._moved_s >= self.timeout_s
