"""Hands the ranges of one download to its threads, in the order that a supplier allows."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from serve.weights.ranges import Range
from serve.weights.supplier import Advice, Offer

_MIN_PAUSE_S = 0.05
_PAUSE_PER_SCAN = 10  # keeps the asking to a tenth of a core, however many ranges there are


class RangeQueue:
    """Holds the ranges that no thread has. A range that fails comes back, so none is in twice."""

    def __init__(self, parts: Iterable[Range], advise: Callable[[Range], Offer | Advice]) -> None:
        self._parts, self._advise = deque(parts), advise
        self._changed = threading.Condition()
        self._next_scan_s = 0.0
        self._idle_threads = 0
        self._has_poller = self._is_closed = False

    @property
    def needs_threads(self) -> bool:
        return bool(self._parts) and not self._idle_threads

    def take(self) -> tuple[Range, Offer | None] | None:
        """Waits for a range and returns it, with any offer of it. Returns None once closed."""
        with self._changed:
            may_scan = True
            while not self._is_closed:
                if may_scan and (taken := self._scan()):
                    self._changed.notify()  # the next range may be ready too
                    return taken
                self._wait()
                may_scan = time.monotonic() >= self._next_scan_s
            return None

    def _wait(self) -> None:
        """Waits for a change. While ranges are put off, one thread wakes by itself to ask again."""
        polls = bool(self._parts) and not self._has_poller
        self._idle_threads += 1
        self._has_poller |= polls
        self._changed.wait(_MIN_PAUSE_S if polls else None)
        self._has_poller &= not polls
        self._idle_threads -= 1

    def _scan(self) -> tuple[Range, Offer | None] | None:
        began_s = time.monotonic()
        for _ in range(len(self._parts)):
            answer = self._advise(self._parts[0])
            if answer is not Advice.LATER:
                self._next_scan_s = 0.0
                return self._parts.popleft(), answer if isinstance(answer, Offer) else None
            self._parts.rotate(-1)
        now_s = time.monotonic()
        self._next_scan_s = now_s + max(_MIN_PAUSE_S, _PAUSE_PER_SCAN * (now_s - began_s))
        return None

    def put_back(self, parts: list[Range]) -> None:
        with self._changed:
            self._parts.extendleft(reversed(parts))
            self._next_scan_s = 0.0
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
