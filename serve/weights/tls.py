"""Reads TLS in batches of records, which many threads can do without fighting for the GIL.

Python decrypts one record of 16 KiB for each call, and gives up the GIL during it. With a thread
for each connection, every record then wakes another thread and passes through the whole HTTP
client. Here one thread at a time takes all the records that its connection has ready.
"""

import ssl
import threading
from contextlib import suppress
from typing import Any

_turn = threading.Lock()


def with_batched_reads(context: ssl.SSLContext) -> ssl.SSLContext:
    context.sslsocket_class = _BatchingSocket
    return context


class _BatchingSocket(ssl.SSLSocket):
    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        buffer = memoryview(bytearray(buflen))
        return bytes(buffer[: self.recv_into(buffer, flags=flags)])

    def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
        """Waits for one record, and adds those that have arrived behind it."""
        view = memoryview(buffer)[: nbytes or None]
        size, room = super().recv_into(view, len(view), flags), len(view)
        if not 0 < size < room:
            return size
        timeout_s = self.gettimeout()
        self.settimeout(0)
        # The usual error is that no more has arrived. After any other, the next read fails too.
        with _turn, suppress(OSError):
            while size < room and (count := super().recv_into(view[size:], room - size)):
                size += count
        self.settimeout(timeout_s)
        return size
