"""Asks one address the same thing again and again, for less CPU than a general client takes."""

import asyncio
import re
from contextlib import suppress
from urllib.parse import urlsplit

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,6})\r\n", re.I)


class Asker:
    """Plain HTTP on a connection of its own. The answer must state its length."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._request = (
            f"GET {self._url.path} HTTP/1.1\r\nhost: {self._url.netloc}\r\n\r\n".encode()
        )
        self._writer: asyncio.StreamWriter | None = None
        self._reader: asyncio.StreamReader

    async def get(self) -> bytes:
        """The body of a 200. Anything else raises an `OSError`."""
        if self._writer and not self._writer.is_closing():
            with suppress(ConnectionError):  # the server may have closed it for being idle
                return await self._ask(self._writer)
        self._reader, self._writer = await asyncio.open_connection(
            self._url.hostname, self._url.port
        )
        return await self._ask(self._writer)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    async def _ask(self, writer: asyncio.StreamWriter) -> bytes:
        try:
            writer.write(self._request)
            head = await self._reader.readuntil(b"\r\n\r\n")
            if head[8:13] != b" 200 " or not (length := _LENGTH.search(head)):
                raise OSError(f"unexpected answer: {head[:100]!r}")
            return await self._reader.readexactly(int(length[1]))
        except BaseException as error:
            self.close()  # or a late answer would be taken for the next one
            if isinstance(error, EOFError | asyncio.LimitOverrunError):
                raise ConnectionError(str(error)) from None
            raise
