"""Provides the work queue of a controller: the keys of the objects that need reconciling."""

import asyncio
import itertools
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial

from headrace_core.backoff import Backoff
from headrace_core.errors import HeadraceError

log = logging.getLogger(__name__)
_SLOW_AFTER_S = 2  # a healthy reconcile makes a few requests, of some milliseconds each
_GIVE_WAY_CHECK_S = 0.25
_WORKERS_PER_SLOW_WORKER = 4
_MAX_SLOW_COUNT = 3  # keys that were slow this often in a row take equal turns
_SLOW_MEMORY_S = 300  # longer than the time between two resyncs
_MIN_INTERVAL_S = 0.1  # between the starts of two reconciles of one key

# Takes a key, and returns after how many seconds to reconcile it again, or None for never.
# It may be cancelled at any await, and is then called again.
Reconcile = Callable[[str], Awaitable[float | None]]


class WorkQueue:
    """Hands dirty keys to workers, as client-go's workqueue does.

    A key waits at most once, so the queue is bounded by the number of objects. No two workers have
    the same key: one that is added while it is being reconciled waits until that has finished.

    A key whose last reconcile was slow waits for separate workers, so that keys which hang cannot
    occupy the ordinary ones. A reconcile that turns slow on an ordinary worker is cancelled and
    moved there as soon as another key has no worker.
    """

    def __init__(self, retry: Backoff) -> None:
        self._retry = retry
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._idle_workers = 0  # of the ordinary ones
        # The keys that were slow least often come first, and of those the longest waiting.
        self._slow_ready: asyncio.PriorityQueue[tuple[int, int, str]] = asyncio.PriorityQueue()
        self._slow_counts: dict[str, int] = {}  # of slow reconciles in a row
        self._slow_expiries: dict[str, asyncio.TimerHandle] = {}
        self._sequence = itertools.count()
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

        Slow keys get a quarter as many workers again. One that raises is retried with back-off.
        """
        async with asyncio.TaskGroup() as tasks:
            for _ in range(workers):
                tasks.create_task(self._work(reconcile))
            for _ in range(math.ceil(workers / _WORKERS_PER_SLOW_WORKER)):
                tasks.create_task(self._work_on_slow_keys(reconcile))

    def _enqueue(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._processing:
                self._put(key)

    def _put(self, key: str) -> None:
        if key in self._slow_counts:
            self._slow_ready.put_nowait((self._slow_counts[key], next(self._sequence), key))
        else:
            self._ready.put_nowait(key)

    async def _work(self, reconcile: Reconcile) -> None:
        while True:
            self._idle_workers += 1
            key = await self._ready.get()
            self._idle_workers -= 1
            await self._process(key, partial(self._reconcile_or_give_way, reconcile))

    async def _work_on_slow_keys(self, reconcile: Reconcile) -> None:
        while True:
            *_, key = await self._slow_ready.get()
            await self._process(key, reconcile)

    async def _reconcile_or_give_way(self, reconcile: Reconcile, key: str) -> float | None:
        """Reconciles a key, but asks for it again instead if that is slow while others wait."""
        clock = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self._ready.qsize() > self._idle_workers:
                timeout.reschedule(clock.time())
            else:
                timer = clock.call_later(_GIVE_WAY_CHECK_S, check)

        timer = clock.call_later(_SLOW_AFTER_S, check)
        try:
            async with asyncio.timeout(None) as timeout:
                return await reconcile(key)
        except TimeoutError:
            if not timeout.expired():
                raise
            log.warning("%s: its reconcile is slow, and gives way to others", key)
            self._slow_counts[key] = 1
            return 0
        finally:
            timer.cancel()

    async def _process(self, key: str, reconcile: Reconcile) -> None:
        clock = asyncio.get_running_loop()
        began_s, slow_count = clock.time(), self._forget_slow(key)
        self._dirty.remove(key)
        self._processing.add(key)
        try:
            requeue_after_s = await reconcile(key)
            self._failures.pop(key, None)
        except Exception as error:  # whatever one object holds, the others must go on
            requeue_after_s = self._record_failure(key, error)
            self._dirty.discard(key)  # the retry will see whatever changed meanwhile
        if clock.time() - began_s >= _SLOW_AFTER_S:
            self._slow_counts[key] = min(slow_count + 1, _MAX_SLOW_COUNT)
        if key not in self._dirty and requeue_after_s is not None:
            self._timers[key] = clock.call_later(requeue_after_s, self._enqueue, key)
        # A reconcile that succeeds may cause its next too, as when another controller undoes it.
        clock.call_at(began_s + _MIN_INTERVAL_S, self._release, key)

    def _release(self, key: str) -> None:
        self._processing.remove(key)
        if key in self._dirty:
            self._put(key)
        elif key in self._slow_counts:  # its object may be gone for good
            clock = asyncio.get_running_loop()
            self._slow_expiries[key] = clock.call_later(_SLOW_MEMORY_S, self._forget_slow, key)

    def _forget_slow(self, key: str) -> int:
        """Makes a key an ordinary one again, and returns how often in a row it was slow."""
        if timer := self._slow_expiries.pop(key, None):
            timer.cancel()
        return self._slow_counts.pop(key, 0)

    def _record_failure(self, key: str, error: Exception) -> float:
        """Logs an error unless it repeats the one before, and returns the delay of the retry."""
        count, last_message = self._failures.get(key, (0, None))
        message = str(error) or type(error).__name__
        if message != last_message:
            log.warning("%s: %s", key, message, exc_info=not isinstance(error, HeadraceError))
        self._failures[key] = count + 1, message
        return self._retry.delay_s(count + 1)
