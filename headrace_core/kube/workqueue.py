"""Provides the work queue of a controller: the keys of the objects that need reconciling."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from headrace_core.backoff import Backoff
from headrace_core.errors import HeadraceError

log = logging.getLogger(__name__)

# Takes a key, and returns after how many seconds to reconcile it again, or None for never.
Reconcile = Callable[[str], Awaitable[float | None]]


class WorkQueue:
    """Hands dirty keys to workers, as client-go's workqueue does.

    A key waits at most once, so the queue is bounded by the number of objects. No two workers have
    the same key: one that is added while it is being reconciled waits until that has finished.
    """

    def __init__(self, retry: Backoff) -> None:
        self._retry = retry
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._dirty: set[str] = set()
        self._processing: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, tuple[int, str]] = {}  # how many in a row, and the last message

    def add(self, key: str) -> None:
        """Marks a key as dirty, so that it is reconciled now, or when its back-off has passed.

        A failing reconcile often causes events of its own, which must not make it spin.
        """
        is_backing_off = key in self._failures and key in self._timers
        if not is_backing_off:
            self._enqueue(key)

    async def run(self, reconcile: Reconcile, workers: int) -> None:
        """Reconciles keys until it is cancelled, which also cancels the reconciles in progress.

        A slow key occupies only its own worker. One that raises is retried with back-off.
        """
        async with asyncio.TaskGroup() as tasks:
            for _ in range(workers):
                tasks.create_task(self._work(reconcile))

    def _enqueue(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._processing:
                self._ready.put_nowait(key)

    async def _work(self, reconcile: Reconcile) -> None:
        while True:
            key = await self._ready.get()
            self._dirty.remove(key)
            self._processing.add(key)
            try:
                requeue_after_s = await reconcile(key)
                self._failures.pop(key, None)
            except Exception as error:  # whatever one object holds, the others must go on
                requeue_after_s = self._record_failure(key, error)
                self._dirty.discard(key)  # the retry will see whatever changed meanwhile
            finally:
                self._processing.remove(key)
            if key in self._dirty:
                self._ready.put_nowait(key)
            elif requeue_after_s is not None:
                loop = asyncio.get_running_loop()
                self._timers[key] = loop.call_later(requeue_after_s, self._enqueue, key)

    def _record_failure(self, key: str, error: Exception) -> float:
        """Logs an error unless it repeats the one before, and returns the delay of the retry."""
        count, last_message = self._failures.get(key, (0, None))
        message = str(error) or type(error).__name__
        if message != last_message:
            log.warning("%s: %s", key, message, exc_info=not isinstance(error, HeadraceError))
        self._failures[key] = count + 1, message
        return self._retry.delay_s(count + 1)
