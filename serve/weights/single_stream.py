"""Serves the ranges of a file from one stream, for a server that can only send the whole."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager


class SingleStream:
    """Lets readers take turns, the lowest range first, so that the stream seldom starts anew."""

    def __init__(self, open_stream: Callable[[], Iterator[bytes]]) -> None:
        self._open_stream = open_stream
        self._chunks: Iterator[bytes] | None = None
        self._pending = b""  # what has been taken from the stream and not yet passed on
        self._position = 0  # of the first pending byte
        self._waiting_starts: list[int] = []
        self._is_busy = False
        self._turn = threading.Condition()

    def read(self, start: int, end: int) -> Generator[bytes, None, None]:
        """Yields the bytes from `start` up to `end`, or fewer if the stream ends."""
        with self._take_turn(start):
            yield b""  # the download may have ended during the wait
            if self._chunks is None or self._position > start:
                self._chunks, self._pending, self._position = self._open_stream(), b"", 0
            # A stream that fails or ends here is not put back, so the next reader opens another.
            chunks, self._chunks = self._chunks, None
            while self._position < end:
                if not (data := self._pending or next(chunks, b"")):
                    return
                is_wanted = self._position >= start
                count = (end if is_wanted else start) - self._position
                data, self._pending = data[:count], data[count:]
                self._position += len(data)
                if self._position == end:
                    self._chunks = chunks
                yield data if is_wanted else b""

    @contextmanager
    def _take_turn(self, start: int) -> Iterator[None]:
        with self._turn:
            self._waiting_starts.append(start)
            self._turn.wait_for(lambda: not self._is_busy and start == min(self._waiting_starts))
            self._waiting_starts.remove(start)
            self._is_busy = True
        try:
            yield
        finally:
            with self._turn:
                self._is_busy = False
                self._turn.notify_all()
