"""Moves a plain HTTP body from its socket to a file inside the kernel, which saves a copy."""

import errno
import fcntl
import os
import select
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPResponse

_PIPE_BYTES = 1 << 20  # the most that an ordinary user may ask for


@dataclass(frozen=True)
class Piped:
    """Bytes that wait in a pipe. They must be written before the next are asked for."""

    pipe: int
    size: int

    def __len__(self) -> int:
        return self.size


def can_pipe(response: object) -> bool:
    """Whether the socket carries the body as it is: not in chunks, and without TLS."""
    if not (hasattr(os, "splice") and isinstance(response, HTTPResponse) and response.length):
        return False
    return type(getattr(getattr(response.fp, "raw", None), "_sock", None)) is socket.socket


def piped_body(response: HTTPResponse, timeout_s: float) -> Iterator[bytes | Piped]:
    """The body, which ends early if the server does."""
    yield response.read1(_PIPE_BYTES)  # what was read along with the head
    if not response.length or response.isclosed():
        return
    connection, waiting = response.fileno(), select.poll()
    waiting.register(connection, select.POLLIN)
    outlet, inlet = os.pipe()
    try:
        with suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while response.length:
            try:
                size = os.splice(connection, inlet, min(response.length, _PIPE_BYTES))
            except BlockingIOError:
                if not waiting.poll(timeout_s * 1000):
                    raise TimeoutError("timed out") from None
                continue
            if not size:
                return
            response.length -= size
            yield Piped(outlet, size)
    finally:
        os.close(outlet)
        os.close(inlet)


def write_at(descriptor: int, chunk: bytes | Piped, position: int) -> None:
    end = position + len(chunk)
    while position < end:
        if isinstance(chunk, bytes):
            position += os.pwrite(descriptor, chunk[position - end :], position)
            continue
        try:
            position += os.splice(chunk.pipe, descriptor, end - position, offset_dst=position)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that the file system cannot
                raise
            chunk = os.read(chunk.pipe, end - position)
