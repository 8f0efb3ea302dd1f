"""A client's connection, with the limits that uvicorn does not set."""

import asyncio
import math
import socket
from contextlib import suppress

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serve.api.request_context import OUTLET

HEAD_TIMEOUT_S = 20.0
MAX_HEAD_BYTES = 64 << 10
STALLED_READER_S = 30.0
# The kernel would otherwise take megabytes for each slow reader before we felt any pressure.
_UNSENT_BYTES = 64 << 10
# httpx, and so the openai client, uses an idle connection again for up to 5 s.
_LAST_REQUEST_S = 6


class ClientConnection(HttpToolsProtocol):
    _head_bytes: int | None = None  # while a request's head is unfinished
    _head_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(OSError, AttributeError):  # not every system has it
            option = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES
            transport.get_extra_info("socket").setsockopt(*option)
        self._idle_since_s = self.loop.time()
        self._close_if_idle_for(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.scope:  # or only the collector could free the two
            self.scope.pop(OUTLET, None)  # type: ignore[misc]
        self._unset_keepalive_if_required()
        for timer in filter(None, (self._head_timer, self._reader_timer)):
            timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._data = data
        super().data_received(data)
        self._data = b""
        # Any byte stops uvicorn's idle timer, so ours runs until a request is under way.
        if self._idle and not self._head_timer:
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are over {MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self.scope[OUTLET] = self  # type: ignore[literal-required]

    def has_room(self) -> bool:
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_chunk(self, data: bytes) -> None:
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self._head_timer:
            self._head_timer.cancel()
        self._head_bytes = self._head_timer = None

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._idle_since_s = self.loop.time()

    def _should_upgrade(self) -> bool:
        return True

    def handle_websocket_upgrade(self) -> None:
        """Java's client offers HTTP/2 with every request, and the parser then skips the body."""
        kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            return self.send_400_response("CONNECT is not served.")
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, b"".join(kept))
        self.parser = httptools.HttpRequestParser(self)
        return super().data_received(head + self._data.partition(b"\r\n\r\n")[2])

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reader_timer:
            self._reader_timer.cancel()

    def shutdown(self) -> None:
        """A client that was not told of the close may have a request on its way; it is answered."""
        self.retire(within=0)
        self.timeout_keep_alive = _LAST_REQUEST_S
        if self._idle:
            self._close_if_idle_for(
                max(0.0, self._idle_since_s + _LAST_REQUEST_S - self.loop.time())
            )

    @property
    def _idle(self) -> bool:
        return not self.cycle or self.cycle.response_complete

    def _watch_reader(self, unsent_before: float) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._reader_timer = self.loop.call_later(STALLED_READER_S, self._watch_reader, unsent)
        else:
            self.transport.abort()  # closing would wait for the reader to take what is buffered

    def _close_if_idle_for(self, idle_s: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(idle_s, self.timeout_keep_alive_handler)
