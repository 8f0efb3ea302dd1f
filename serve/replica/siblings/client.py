"""Makes the requests to siblings, over connections that are kept open. No proxy applies."""

import http.client
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from headrace_core.errors import HeadraceError
from serve.weights.source import CHUNK_BYTES

KEY_HEADER = "x-headrace-sibling-key"
MAX_MESSAGE_BYTES = 16 << 20
_CONNECT_TIMEOUT_S = 2  # a NetworkPolicy drops the packets, and so does a pod that is gone
_READ_TIMEOUT_S = 10
_MIN_BYTES_PER_S = 1 << 18  # a sibling that is slower has failed, however steadily it sends


class SiblingFailed(HeadraceError):
    """A sibling did not answer as it should."""


class SiblingSilent(SiblingFailed):
    """A sibling let a request time out, so the next would cost as much."""


class SiblingClient:
    """Is shared by many threads. Each request takes an idle connection, or opens one."""

    def __init__(self) -> None:
        self.key = ""
        self._idle = defaultdict[str, list[http.client.HTTPConnection]](list)

    def ask(self, url: str, path: str, message: bytes | None = None) -> bytes:
        """Returns a sibling's short answer. With a message, the request is a POST."""
        with self._request(url, path, message) as response:
            if response.length is None or response.length > MAX_MESSAGE_BYTES:
                raise SiblingFailed(f"the answer of {url} is too long")
            return b"".join(_chunks(response, url, time.monotonic() + _READ_TIMEOUT_S))

    def read(self, url: str, path: str, size_bytes: int) -> Generator[bytes]:
        """Yields exactly so many bytes from a sibling."""
        deadline_s = time.monotonic() + _READ_TIMEOUT_S + size_bytes / _MIN_BYTES_PER_S
        with self._request(url, path, None) as response:
            if response.length != size_bytes:
                raise SiblingFailed(f"{url} would send {response.length} bytes for {size_bytes}")
            yield from _chunks(response, url, deadline_s)

    def close_idle(self) -> None:
        for url in list(self._idle):
            for connection in self._idle.pop(url, ()):
                connection.close()

    @contextmanager
    def _request(
        self, url: str, path: str, body: bytes | None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yields a successful response, which the caller reads to its end."""
        try:
            connection = self._idle[url].pop()
        except IndexError:
            connection = http.client.HTTPConnection(
                urlsplit(url).netloc, timeout=_CONNECT_TIMEOUT_S
            )
        try:
            response = self._send(connection, path, body)
            if response.status != HTTPStatus.OK:
                raise SiblingFailed(f"{url} answered {response.status}")
            yield response
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise SiblingSilent(f"{url} did not answer in time") from None
            if isinstance(error, OSError | http.client.HTTPException):
                raise SiblingFailed(f"{url} did not answer: {error}") from None
            raise
        response.close()
        self._idle[url].append(connection)

    def _send(
        self,
        connection: http.client.HTTPConnection,
        path: str,
        body: bytes | None,
    ) -> http.client.HTTPResponse:
        def send() -> http.client.HTTPResponse:
            connection.request("POST" if body else "GET", path, body, {KEY_HEADER: self.key})
            connection.sock.settimeout(_READ_TIMEOUT_S)
            return connection.getresponse()

        if connection.sock:
            with suppress(ConnectionError):  # the sibling has closed it while it was idle
                return send()
            connection.close()
        return send()


def _chunks(response: http.client.HTTPResponse, url: str, deadline_s: float) -> Iterator[bytes]:
    while response.length:
        if not (chunk := response.read1(CHUNK_BYTES)):
            raise SiblingFailed(f"{url} stopped {response.length} bytes early")
        if time.monotonic() > deadline_s:
            raise SiblingSilent(f"{url} sends too slowly")
        yield chunk
