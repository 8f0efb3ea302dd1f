"""Tells a stalled or hung engine from a busy one."""

from serve.engines.engine import EngineStats


class Watchdog:
    """Detects an engine that has work but makes no progress. An idle or slow one is healthy."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._progress: float | None = None
        self._last_progress_s = 0.0
        self._stalled_for_s = 0.0

    def observe(self, stats: EngineStats, now_s: float) -> None:
        if not stats.busy or stats.progress != self._progress:
            self._progress, self._last_progress_s = stats.progress, now_s
        self._stalled_for_s = now_s - self._last_progress_s

    @property
    def stalled(self) -> bool:
        """Returns whether the replica should get no new requests, though it may yet recover."""
        return self._stalled_for_s >= self.timeout_s / 6

    @property
    def hung(self) -> bool:
        """Returns whether the replica should fail, and so be restarted."""
        return self._stalled_for_s >= self.timeout_s
