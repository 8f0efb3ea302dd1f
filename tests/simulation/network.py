"""Stands in for aiohttp's client, and joins it to simulated servers in memory."""

import asyncio
import errno
import selectors
from collections import deque
from contextlib import asynccontextmanager

import aiohttp

from serve.api.apis.completions import Completions
from serve.api.request_context import RequestContext


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop that jumps to its next timer whenever it has nothing to do."""

    def __init__(self):
        self._now_s = 0.0
        loop = self

        class JumpingSelector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits, and no timer is set"
                loop._now_s += timeout
                return []

        super().__init__(JumpingSelector())

    def time(self):
        return self._now_s


class Connection:
    """One request to a server. It is ASGI to the server, and aiohttp's response to the client."""

    def __init__(self, server, body):
        self.server, self.content = server, self
        self.status, self.headers, self.raw_headers = 0, {}, []
        self.content_type, self.content_length = "", None
        self.sent, self.sent_s = body, asyncio.get_running_loop().time()
        self._request_body = body
        self._parts, self._error, self._ended = deque(), None, False
        self._changed, self._closed = asyncio.Event(), asyncio.Event()

    async def receive(self):
        if (body := self._request_body) is not None:
            self._request_body = None
            return {"type": "http.request", "body": body}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        await self.server.transmit()
        if self._closed.is_set():
            return
        if message["type"] == "http.response.start":
            self.status, self.raw_headers = message["status"], message["headers"]
            self.headers = {name.decode(): value.decode() for name, value in self.raw_headers}
            self.content_type = self.headers["content-type"]
        else:
            self._parts.append(message["body"])
            self._ended = not message.get("more_body")
        self._changed.set()

    def lose(self, rng):
        """Breaks the connection, at any byte of what the client has yet to read."""
        if not self._ended:
            unread = b"".join(self._parts)
            self._parts = deque([unread[: rng.randrange(len(unread) + 1)]])
            self.set_exception(aiohttp.ServerDisconnectedError())
            self.close()

    def close(self):
        self._closed.set()

    def set_exception(self, error):
        self._error = error
        self._changed.set()

    async def wait_for_headers(self):
        while not self.status:
            await self._next_change()

    async def readany(self):
        while not any(self._parts) and not self._ended:
            await self._next_change()
        data = b"".join(self._parts)
        self._parts.clear()
        return data

    async def read(self):
        body = b""
        while part := await self.readany():
            body += part
        return body

    async def _next_change(self):
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()


class _Page:
    def __init__(self, status, body):
        self.status, self._body = status, body

    async def read(self):
        return self._body

    def raise_for_status(self):
        assert self.status == 200


class Network:
    """Has the two methods of `aiohttp.ClientSession` that the product calls."""

    def __init__(self):
        self.servers = {}  # by host

    @asynccontextmanager
    async def request(self, method, url, *, data, headers, allow_redirects):
        server, path = self._connect(url)
        connection = Connection(server, bytes(data))
        scope = {"path": path, "headers": [(k.encode(), v.encode()) for k, v in headers.items()]}
        scope["method"] = method
        ctx = RequestContext(Completions(), scope, connection.receive, connection.send)
        server.accept(connection, ctx)
        try:
            await connection.wait_for_headers()
            yield connection
        finally:
            connection.close()

    @asynccontextmanager
    async def get(self, url, timeout=None):
        server, path = self._connect(url)
        async with asyncio.timeout(timeout and timeout.total):
            page = _Page(*await server.get(path))
        yield page

    def _connect(self, url):
        host, _, path = url.removeprefix("http://").partition("/")
        if host not in self.servers:
            raise aiohttp.ClientConnectorError(None, OSError(errno.ECONNREFUSED, "refused"))
        return self.servers[host], f"/{path}"
