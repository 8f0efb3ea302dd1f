"""Runs stubs of two replicas and an autoscaler, which cost almost no CPU, behind a measured proxy.

python -m benchmarks.speed.stub_upstream PORT PORT

A request gives the number of chunks in `max_tokens`, and the seconds between them in `user`. The
chunks have the shape of vLLM's, and each is a separate write. The first port's route has limits and
usage; the second's has neither, as far as a gateway can do without.
"""

import asyncio
import sys
from functools import cache, partial
from typing import Any

import httptools
import orjson
import uvloop

from serve.api import sse
from serve.protocol import (
    RESUMABLE_HEADER,
    ApiKey,
    Endpoint,
    Limits,
    Route,
    RouteTable,
    token_digest,
)
from serve.server import raise_file_limit

API_KEY = "benchmark-key"
_COMMON_FIELDS = {
    "id": "chatcmpl-" + "9" * 32,
    "object": "chat.completion.chunk",
    "created": 1,
    "model": "demo",
}
_USAGE = {"usage": {"prompt_tokens": 140, "total_tokens": 240, "completion_tokens": 100}}


def _chunk(data: bytes) -> bytes:
    """Frames data for HTTP's chunked transfer encoding."""
    return b"%x\r\n%b\r\n" % (len(data), data)


@cache
def _event(with_ids: bool, with_usage: bool, finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": " water"}, "logprobs": None}
    choice |= {"finish_reason": finish_reason, "token_ids": [1234] if with_ids else None}
    chunk = _COMMON_FIELDS | {"choices": [choice]} | (_USAGE if with_usage else {})
    events = _chunk(sse.encode_event(orjson.dumps(chunk)))
    if finish_reason and with_usage:
        events += _chunk(sse.encode_event(orjson.dumps(chunk | {"choices": []})))
    return events


class StubConnection(asyncio.Protocol):
    """Answers the route table's long poll, and completions, on one connection."""

    def __init__(self, table: bytes) -> None:
        self._table, self._parser = table, httptools.HttpRequestParser(self)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url, self._body, self._with_ids = url, b"", False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._with_ids |= name.decode() == RESUMABLE_HEADER

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        fields = orjson.loads(self._body or b"{}")
        if self._url.startswith(b"/routes"):
            wait_s = 5 if self._url.endswith(b"after=1") else 0
            asyncio.get_running_loop().call_later(wait_s, self._answer, self._table)
        elif fields.get("stream"):
            head = (
                "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked"
            )
            if self._with_ids:
                head += f"\r\n{RESUMABLE_HEADER}: 0"
            self._transport.write(f"{head}\r\n\r\n".encode())
            self._with_usage = "continuous_usage_stats" in fields.get("stream_options", {})
            self._stream(fields["max_tokens"], float(fields["user"]))
        else:
            choice = {"index": 0, "message": {"content": "water"}, "finish_reason": "length"}
            self._answer(orjson.dumps(_COMMON_FIELDS | {"choices": [choice]} | _USAGE))

    def _answer(self, body: bytes) -> None:
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        if not self._transport.is_closing():
            self._transport.write(head % len(body) + body)

    def _stream(self, remaining: int, gap_s: float) -> None:
        token, last = (_event(self._with_ids, self._with_usage, end) for end in (None, "length"))
        if self._transport.is_closing():
            return
        if remaining > 1:
            self._transport.write(token)
            asyncio.get_running_loop().call_later(gap_s, self._stream, remaining - 1, gap_s)
        else:
            self._transport.write(last + _chunk(sse.encode_event(sse.DONE)) + _chunk(b""))


async def main(ports: list[int]) -> None:
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    route = Route(
        namespace="default",
        name="demo",
        served_name="demo",
        endpoints=tuple(Endpoint(id=url, url=url, revision="r", capacity=10**4) for url in urls),
        cache_per_key=True,
    )
    key = ApiKey(digest=token_digest(API_KEY), priority="high")
    limited = key.model_copy(update={"name": "team", "limits": Limits(*[10**12] * 4)})
    variants = [
        {"keys": (limited,)},
        {"keys": (key,), "forces_usage": True, "continuous_usage": False},
    ]
    loop = asyncio.get_running_loop()
    for port, variant in zip(ports, variants, strict=True):
        routes = RouteTable(version="1", routes=(route.model_copy(update=variant),))
        connection = partial(StubConnection, routes.model_dump_json().encode())
        await loop.create_server(connection, "127.0.0.1", port, backlog=4096)
    await asyncio.Future()


if __name__ == "__main__":
    raise_file_limit()
    uvloop.run(main([int(port) for port in sys.argv[1:]]))
