"""Guards the gateway against slow clients, with limits that uvicorn does not set."""

import asyncio
import math
import socket
from contextlib import suppress

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_S = 20.0
MAX_HEADER_BYTES = 64 << 10
STALLED_READER_TIMEOUT_S = 30.0
# The kernel would otherwise buffer megabytes for each slow reader before we saw any back-pressure.
_MAX_UNSENT_BYTES = 64 << 10
# httpx, and so the openai client, reuses an idle connection for up to 5 s.
_SHUTDOWN_KEEP_ALIVE_S = 6


class ClientConnection(HttpToolsProtocol):
    """Extends uvicorn's HTTP/1.1 connection with four guards.

    1. A request's headers must arrive within a time limit and a size limit.
    2. A client that stops reading its answer is dropped, which frees its replica.
    3. A request that offers an upgrade, as Java's client does for HTTP/2, is served as HTTP/1.1.
    4. At shutdown, an idle connection stays open for a request that may already be on its way.

    ASGI shows none of this to an application, so the class overrides and reads internals of uvicorn
    (`_should_upgrade`, `_unset_keepalive_if_required`, `cycle`, `retire` and more). Any release may
    change them and silently switch a guard off, which is why pyproject.toml pins uvicorn to one
    minor version. Run tests/serve/gateway/test_connection.py before moving the pin.
    """

    _header_bytes: int | None = None  # received so far; None unless headers are arriving
    _header_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(OSError, AttributeError):  # not every system has this option
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES
            )
        self._idle_since_s = self.loop.time()
        self._close_if_idle_for(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        for timer in (self._header_timer, self._reader_timer):
            if timer:
                timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._data_being_parsed = data  # `handle_websocket_upgrade` may need it
        super().data_received(data)
        self._data_being_parsed = b""
        # Any byte stops uvicorn's keep-alive timer, so ours runs until the headers are complete.
        if self._is_idle and not self._header_timer:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_S, self.transport.close)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self._header_timer:
            self._header_timer.cancel()
        self._header_bytes = self._header_timer = None

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._idle_since_s = self.loop.time()

    def _should_upgrade(self) -> bool:
        """Makes uvicorn pass every upgrade, of any protocol, to `handle_websocket_upgrade`."""
        return True

    def handle_websocket_upgrade(self) -> None:
        """Parses the request again without its Upgrade header.

        Java's client offers HTTP/2 with every request, and the parser skips the body of a request
        that offers an upgrade.
        """
        lines = [
            b"%b: %b\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"
        ]
        if len(lines) == len(self.headers):  # the parser takes only CONNECT for an upgrade then
            self.send_400_response("CONNECT is not served.")
            return
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, b"".join(lines))
        _, _, body = self._data_being_parsed.partition(b"\r\n\r\n")
        self.parser = httptools.HttpRequestParser(self)
        super().data_received(head + body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_if_reader_stalled(unsent_bytes_before=math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reader_timer:
            self._reader_timer.cancel()

    def shutdown(self) -> None:
        """Closes the connection after its next answer, or when its client will no longer reuse it.

        uvicorn would close an idle connection at once, and lose a request that is on its way.
        """
        self.retire(within=0)
        self.timeout_keep_alive = _SHUTDOWN_KEEP_ALIVE_S
        if self._is_idle:
            idle_s = self.loop.time() - self._idle_since_s
            self._close_if_idle_for(max(0.0, _SHUTDOWN_KEEP_ALIVE_S - idle_s))

    @property
    def _is_idle(self) -> bool:
        return not self.cycle or self.cycle.response_complete

    def _drop_if_reader_stalled(self, unsent_bytes_before: float) -> None:
        """Aborts the connection if the client has read nothing since the last check."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes < unsent_bytes_before:
            self._reader_timer = self.loop.call_later(
                STALLED_READER_TIMEOUT_S, self._drop_if_reader_stalled, unsent_bytes
            )
        else:
            self.transport.abort()  # closing would wait for the client to read what is buffered

    def _close_if_idle_for(self, idle_s: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(idle_s, self.timeout_keep_alive_handler)
