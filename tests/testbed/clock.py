"""Gives an event loop a virtual clock, and its tests deadlines in real time."""

import asyncio
import math
import threading
import time
from contextlib import asynccontextmanager, contextmanager

DEADLINE_S = 120  # only ends the wait of a broken test


@asynccontextmanager
async def deadline(what):
    """Fails the test if the block takes too long in real time, whatever the loop's clock does."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(None) as timeout:
            timer = threading.Timer(DEADLINE_S, loop.call_soon_threadsafe, (timeout.reschedule, 0))
            timer.start()
            try:
                yield
            finally:
                timer.cancel()
    except TimeoutError:
        if not timeout.expired():
            raise
        raise AssertionError(f"waited {DEADLINE_S} s for {what}") from None


async def wait_for(awaitable, what):
    async with deadline(what):
        return await awaitable


async def wait_until_true(condition, what):
    async with deadline(what):
        while not condition():
            await real_pause()


async def real_pause():
    """Lets the loop do I/O between two polls. `asyncio.sleep` would wait for the virtual clock."""
    await asyncio.to_thread(time.sleep, 0.001)


class VirtualClock:
    """Replaces the running loop's clock, while it is entered, with one that only the test moves.

    A clock that jumps whenever the loop is idle, as looptime's does, could expire a timeout while
    bytes are on their way between real sockets. This one stands still, so no I/O is ever too slow.

    A timer counts from the moment at which it is set. So before moving the clock, a test waits for
    something that shows that the timer exists, or uses `skip`, which waits for the timer itself.
    """

    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self._call_at = self._loop.call_at
        self._now_s = 1000.0
        self._timers = []  # each as its delay and its handle
        self._timer_added = asyncio.Event()

    def __enter__(self):
        self._loop.time = lambda: self._now_s
        self._loop.call_at = self._add_timer
        return self

    def __exit__(self, *exception):
        del self._loop.time, self._loop.call_at

    def advance(self, seconds):
        """Moves the clock in one jump. Timers that are then due run once the caller awaits."""
        self._now_s += seconds

    async def wait_for_timer(self, delay_s):
        """Waits until a timer that was set for this delay is pending."""
        await wait_for(self._next_timer(delay_s), f"a timer of {delay_s} s")

    async def skip(self, delay_s):
        """Waits for a timer that was set for this delay, and jumps to when it is due."""
        timer = await wait_for(self._next_timer(delay_s), f"a timer of {delay_s} s")
        self._now_s = timer.when()

    def skipping(self, delay_s):
        """Returns a context in which every timer that is set for this delay is skipped."""

        async def skip_all():
            while True:
                self._now_s = (await self._next_timer(delay_s)).when()

        return _in_background(skip_all())

    def ticking(self):
        """Returns a context in which time passes about as it really does."""

        async def keep_advancing():
            while True:
                await real_pause()
                self.advance(0.001)

        return _in_background(keep_advancing())

    def fast_forward(self):
        """Returns a context in which time passes very fast: for teardown, as I/O may time out."""

        async def keep_advancing():
            while True:
                self.advance(0.1)
                await asyncio.sleep(0)

        return _in_background(keep_advancing())

    def _add_timer(self, when, callback, *args, context=None):
        timer = self._call_at(when, callback, *args, context=context)
        self._timers.append((when - self._now_s, timer))
        self._timer_added.set()
        return timer

    async def _next_timer(self, delay_s):
        while True:
            self._timers = [
                (set_for_s, timer)
                for set_for_s, timer in self._timers
                if not timer.cancelled() and timer.when() > self._now_s
            ]
            for set_for_s, timer in self._timers:
                if math.isclose(set_for_s, delay_s):
                    return timer
            self._timer_added.clear()
            await self._timer_added.wait()


@contextmanager
def _in_background(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
