"""Forwards a request to another server, and relays the response as it comes.

The gateway uses this to reach replicas, and a replica to reach vLLM or a custom container.
"""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp

from serve.api.request_context import EVENT_STREAM, JSON, REQUEST_ID_HEADER, Header, RequestContext
from serve.api.sse import BrokenStream, EventReader
from serve.protocol import REFUSED_HEADER

# Shorter than the 5 s after which vLLM closes an idle connection, so we never reuse a closing one.
_KEEP_ALIVE_S = 4
_CONNECT_TIMEOUT_S = 3
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=1)  # within the time for which a gateway waits
_READ_BUFFER_BYTES = 32 << 10  # what a stream holds, twice over, while its client is behind
_FORWARDED_REQUEST_HEADERS = (
    *(REQUEST_ID_HEADER, "traceparent", "tracestate", "baggage", "b3"),
    *("anthropic-version", "anthropic-beta"),
)
_FORWARDED_RESPONSE_HEADERS = (b"retry-after",)
_REFUSALS = {
    "full": "is full",
    "draining": "is draining",
    "isolating": "is trying another suspect of a crash",
    "token": "refused the gateway's token",
    "down": "has an engine that does not answer",
    "failed": "has failed",
    "unreachable": "could not be reached",
    "other": "is not ready",
}


class UpstreamRefused(Exception):
    """The server refused the request or never got it, so it is safe to send elsewhere."""

    def __init__(self, reason: str, message: str = "") -> None:
        self.reason = reason if reason in _REFUSALS else "other"  # a label, so one of a few
        super().__init__(message or _REFUSALS[self.reason])


class UpstreamUnreachable(UpstreamRefused):
    """No connection to the server could be made."""

    def __init__(self, cause: str) -> None:
        super().__init__("unreachable", f"{_REFUSALS['unreachable']} ({cause})")


class UpstreamDisconnected(Exception):
    """The connection or the stream broke after the server had the request."""


def upstream_session(unix_socket: str | None = None) -> aiohttp.ClientSession:
    """Returns a client for proxying, with no cookies and no limit on connections or time."""
    connector = (
        aiohttp.UnixConnector(unix_socket, limit=0, keepalive_timeout=_KEEP_ALIVE_S)
        if unix_socket
        else aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept-encoding", "user-agent"),
        read_bufsize=_READ_BUFFER_BYTES,
    )


async def has_died(session: aiohttp.ClientSession, url: str) -> bool:
    """Returns whether a server's health route cannot be reached, or gives a server error."""
    try:
        async with session.get(url, timeout=_HEALTH_TIMEOUT, allow_redirects=False) as response:
            return response.status >= 500
    except TimeoutError:
        return False
    except aiohttp.ClientError:
        return True


async def relay(
    session: aiohttp.ClientSession,
    base_url: str,
    ctx: RequestContext,
    *stream_headers: Header,
    on_output: Callable[[bytes], None],
) -> None:
    """Forwards the request unchanged and relays the response. A stream gets `stream_headers`.

    `on_output` is shown the body, or each of the stream's chunks, before it is sent.
    """
    async with forward(session, base_url + ctx.target, ctx, ctx.body) as response:
        content_type, headers = client_headers(response)
        if not content_type.startswith(EVENT_STREAM):
            body = await response.read()
            on_output(body)
            await ctx.send_response(response.status, body, content_type, headers)
            return
        async for events in complete_events(response):
            on_output(events)
            if not ctx.status:  # as late as this, so a failure before any event keeps its status
                await ctx.start_response(response.status, content_type, [*headers, *stream_headers])
            await ctx.write(events)
        if not ctx.status:
            raise UpstreamDisconnected("the stream was empty")
        await ctx.end()


@asynccontextmanager
async def forward(
    session: aiohttp.ClientSession,
    url: str,
    ctx: RequestContext,
    body: bytes,
    headers: dict[str, str] | None = None,
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Sends `body` with the request's method, id and trace headers, and yields the response.

    Raises `UpstreamRefused` or `UpstreamDisconnected`, also while the block reads the response.
    Leaving the block early closes the connection, which tells the server to stop generating.
    """
    content_type = ctx.headers.get("content-type", "") if ctx.api.has_form else JSON.decode()
    all_headers = {"content-type": content_type}
    for name in _FORWARDED_REQUEST_HEADERS:
        value = ctx.headers.get(name)
        if value and value.isprintable():
            all_headers[name] = value
    all_headers |= headers or {}
    try:
        async with session.request(
            ctx.method, url, data=body, headers=all_headers, allow_redirects=False
        ) as response:
            if reason := response.headers.get(REFUSED_HEADER):
                await response.read()  # so that the connection can be reused
                raise UpstreamRefused(reason)
            yield response
    except (
        aiohttp.ClientConnectorError
    ) as error:  # its text has the address, which is not for callers
        cause = os.strerror(error.errno) if error.errno else "no connection"
        raise UpstreamUnreachable(cause.lower()) from None
    except aiohttp.ConnectionTimeoutError:
        raise UpstreamUnreachable("the connection timed out") from None
    except (aiohttp.ClientError, ConnectionError) as error:
        raise UpstreamDisconnected(str(error)) from None


def client_headers(response: aiohttp.ClientResponse) -> tuple[bytes, list[Header]]:
    """Returns the response's content type, and those of its other headers that the client gets."""
    headers = {name.lower(): value for name, value in response.raw_headers}
    forwarded = [(name, headers[name]) for name in _FORWARDED_RESPONSE_HEADERS if name in headers]
    return headers.get(b"content-type", JSON), forwarded


async def complete_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yields a stream's complete events, one or more at a time.

    The client thus never has half an event, so an error event or another replica's stream can
    follow a break at any byte.
    """
    reader = EventReader()
    try:
        while chunk := await response.content.readany():
            if events := reader.feed(chunk):
                yield events
        if events := reader.finish():
            yield events
    except BrokenStream as error:
        raise UpstreamDisconnected(str(error)) from None
