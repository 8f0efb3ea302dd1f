"""Passes a request to another server, and its answer back as it comes."""

import aiohttp

from serve.exchange import EVENT_STREAM, JSON, Exchange
from serve.wire import REFUSED_HEADER

# Shorter than the 5 s after which vLLM closes an idle connection, so we never reuse a dying one.
KEEP_ALIVE_S = 4
_PASSED_ON = ("x-request-id", "traceparent", "tracestate")
_PASSED_BACK = (b"x-request-id", b"retry-after")


class NotTaken(Exception):
    """The server refused the request or never got it, so it can go elsewhere at no risk."""


class BrokeOff(Exception):
    """The server went away after it had the request."""


def relay_session(unix_socket: str | None = None) -> aiohttp.ClientSession:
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
    session: aiohttp.ClientSession, base_url: str, exchange: Exchange, headers: dict[str, str]
) -> None:
    """Cancelling this closes the connection, which tells the server to stop generating."""
    passed = {name: exchange.headers[name] for name in _PASSED_ON if name in exchange.headers}
    try:
        async with session.post(
            base_url + exchange.path,
            data=exchange.body,
            headers={"content-type": "application/json", **passed, **headers},
            allow_redirects=False,
        ) as response:
            if reason := response.headers.get(REFUSED_HEADER):
                await response.read()
                raise NotTaken(reason)
            await _pass_back(response, exchange)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise NotTaken(str(error)) from None
    except (aiohttp.ClientError, ConnectionError) as error:
        raise BrokeOff(str(error)) from None


async def _pass_back(response: aiohttp.ClientResponse, exchange: Exchange) -> None:
    raw = {name.lower(): value for name, value in response.raw_headers}
    content_type = raw.get(b"content-type", JSON)
    headers = [(name, raw[name]) for name in _PASSED_BACK if name in raw]
    if not content_type.startswith(EVENT_STREAM):
        await exchange.answer(response.status, await response.read(), content_type, headers)
        return
    # Only whole lines go out, so that an error event can follow a cut at any byte. The status
    # waits for the first of them, since until then another replica can still take over.
    unfinished = b""
    while chunk := await response.content.readany():
        lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
        if newline:
            if not exchange.status:
                await exchange.begin(response.status, content_type, headers)
            await exchange.write(lines + newline)
    if not exchange.status:
        await exchange.begin(response.status, content_type, headers)
    await exchange.end(unfinished)
