"""Tells a client that has closed only its sending side from one that has left.

Both send the same FIN. Only data shows the difference, since a closed socket answers it with a
reset. So the client is sent bytes that change nothing: the start of the status line, which every
response shares, or a comment in a stream.
"""

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

_STATUS_LINE_START = b"HTTP/1.1 "
_COMMENT_CHUNK = b"3\r\n:\n\n\r\n"
_CHECK_INTERVAL_S = 0.1


class HalfClosed:
    """Probes one connection, and takes the transport's place for uvicorn's rest of the response."""

    def __init__(self, cycle: RequestResponseCycle, transport: asyncio.Transport) -> None:
        self._transport, self._already_sent = transport, b""
        self.close, self.is_closing = transport.close, transport.is_closing
        cycle.keep_alive = False
        if not cycle.response_started:
            cycle.transport = self  # type: ignore[assignment]
            self._already_sent = _STATUS_LINE_START
            transport.write(_STATUS_LINE_START)
        elif cycle.chunked_encoding:  # only streams are, and they are written in whole events
            transport.write(_COMMENT_CHUNK)

    def write(self, data: bytes) -> None:
        self._transport.write(data.removeprefix(self._already_sent))
        self._already_sent = b""

    def watch(self) -> None:
        """Aborts the connection once it is reset. Nothing reads it, so nothing else would."""
        if self._transport.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            asyncio.get_running_loop().call_later(_CHECK_INTERVAL_S, self.watch)
