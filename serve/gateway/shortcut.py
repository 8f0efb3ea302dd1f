"""Passes a stream's ordinary tokens from socket to socket, without waking its task.

That is a third of what a token costs the gateway. An HTTP chunk is complete in itself, so
aiohttp's parser can do without those that are taken here. All else goes the long way.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp

# Our replicas' events hold no carriage return, so this can only be the end of a chunk.
_EVENT_AND_CHUNK_END = b"\n\n\r\n"


class Shortcut(asyncio.Protocol):
    """`take` is offered an event only when the task has dealt with all before it."""

    def __init__(self, response: aiohttp.ClientResponse, take: Callable[[bytes], bool]) -> None:
        self.handled_bytes = 0  # of the body, which the task counts here
        self._response, self._body, self._take = response, response.content, take
        self._between_chunks = False
        self._transport: asyncio.Transport | None = None
        self._parser: Any

    @contextmanager
    def opened(self) -> Iterator[None]:
        connection = self._response.connection
        if connection and (transport := connection.transport) and not self._body.is_eof():
            self._transport, self._parser = transport, transport.get_protocol()
            transport.set_protocol(self)
            self._body.on_eof(self._close)  # at which the connection goes back to the pool
        try:
            yield
        finally:
            self._close()

    def _close(self) -> None:
        if self._transport:
            self._transport.set_protocol(self._parser)
            self._transport = None

    def data_received(self, data: bytes) -> None:
        ends_chunk = data.endswith(_EVENT_AND_CHUNK_END)
        if ends_chunk and self._between_chunks and self.handled_bytes == self._body.total_bytes:
            size, _, rest = data.partition(b"\r\n")
            if size == b"%x" % (len(rest) - 2) and self._take(rest[:-2]):
                return
        self._between_chunks = ends_chunk
        self._parser.data_received(data)

    def eof_received(self) -> Any:
        return self._parser.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self._parser.connection_lost(error)

    def pause_writing(self) -> None:
        self._parser.pause_writing()

    def resume_writing(self) -> None:
        self._parser.resume_writing()
