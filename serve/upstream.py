"""Passes a request to another server, and its answer back as it comes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from serve.api.request_context import EVENT_STREAM, JSON, REQUEST_ID_HEADER, Header, RequestContext
from serve.protocol import REFUSED_HEADER

# Shorter than the 5 s after which vLLM closes an idle connection, so we never reuse a dying one.
KEEP_ALIVE_S = 4
_PASSED_ON = (REQUEST_ID_HEADER, "traceparent", "tracestate", "baggage", "b3")
_PASSED_BACK = (b"retry-after",)
_BLANK = (b"\n\n", b"\n\r\n")
_MAX_EVENT_BYTES = 16 << 20


class UpstreamRefused(Exception):
    """The server refused the request or never got it, so it can go elsewhere at no risk."""


class UpstreamUnreachable(UpstreamRefused):
    pass


class UpstreamDisconnected(Exception):
    """The server went away after it had the request."""


def upstream_session(unix_socket: str | None = None) -> aiohttp.ClientSession:
    connector = (
        aiohttp.UnixConnector(unix_socket, limit=0, keepalive_timeout=KEEP_ALIVE_S)
        if unix_socket
        else aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S)
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=3),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept-encoding", "user-agent"),
    )


async def relay(
    session: aiohttp.ClientSession, base_url: str, ctx: RequestContext, *added: Header
) -> None:
    """`added` are headers for the answer."""
    async with forward(session, base_url + ctx.path, ctx, ctx.body) as response:
        await pass_back(response, ctx, *added)


@asynccontextmanager
async def forward(
    session: aiohttp.ClientSession,
    url: str,
    ctx: RequestContext,
    body: bytes,
    headers: dict[str, str] | None = None,
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Leaving early closes the connection, which tells the server to stop generating."""
    passed = {name: v for name in _PASSED_ON if (v := ctx.headers.get(name)) and v.isprintable()}
    headers = {"content-type": "application/json", **passed, **(headers or {})}
    try:
        async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
            if reason := response.headers.get(REFUSED_HEADER):
                await response.read()
                raise UpstreamRefused(reason)
            yield response
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise UpstreamUnreachable(str(error)) from None
    except (aiohttp.ClientError, ConnectionError) as error:
        raise UpstreamDisconnected(str(error)) from None


async def pass_back(response: aiohttp.ClientResponse, ctx: RequestContext, *added: Header) -> None:
    content_type, headers = head_of(response)
    if not content_type.startswith(EVENT_STREAM):
        await ctx.send_response(response.status, await response.read(), content_type, headers)
        return
    async for events in whole_events(response):
        if not ctx.status:
            await ctx.start_response(response.status, content_type, [*headers, *added])
        await ctx.write(events)
    if not ctx.status:
        raise UpstreamDisconnected("the stream was empty")
    await ctx.end()


def head_of(response: aiohttp.ClientResponse) -> tuple[bytes, list[Header]]:
    """The content type, and the other headers that go back to the caller."""
    raw = {name.lower(): value for name, value in response.raw_headers}
    return raw.get(b"content-type", JSON), [(n, raw[n]) for n in _PASSED_BACK if n in raw]


async def whole_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """One or more at a time, so that an error or another replica's can follow a cut at any byte."""
    data = b""
    while chunk := await response.content.readany():
        data += chunk
        if data.endswith(b"\n\n"):
            events, data = data, b""
            yield events
        elif end := max(data.rfind(blank) + len(blank) if blank in data else 0 for blank in _BLANK):
            events, data = data[:end], data[end:]
            yield events
        elif len(data) > _MAX_EVENT_BYTES:
            raise UpstreamDisconnected("an event has no end")
    if data.endswith((b"\n", b"[DONE]")):  # some servers leave the last blank line out
        yield data + b"\n\n"
    elif data:
        raise UpstreamDisconnected("the stream ended inside an event")
