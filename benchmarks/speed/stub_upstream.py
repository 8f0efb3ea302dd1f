"""Runs stubs of two replicas and an autoscaler, which cost almost no CPU, behind a measured proxy.

python -m benchmarks.speed.stub_upstream PORT PORT

A request gives the number of chunks in `max_tokens`, and the seconds between them in `user`. The
chunks have the shape of vLLM's, and each is a separate write.
"""

import asyncio
import sys
from typing import Any

import httptools
import orjson
import uvloop

from serve.api import sse
from serve.protocol import RESUMABLE_HEADER, ApiKey, Endpoint, Route, RouteTable, token_digest
from serve.server import raise_file_limit

API_KEY = "benchmark-key"
_COMMON_FIELDS = {
    "id": "chatcmpl-" + "9" * 32,
    "object": "chat.completion.chunk",
    "created": 1,
    "model": "demo",
}


def _chunk(data: bytes) -> bytes:
    """Frames data for HTTP's chunked transfer encoding."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(with_ids: bool, finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": " water"}, "logprobs": None}
    choice |= {"finish_reason": finish_reason, "token_ids": [1234] if with_ids else None}
    return _chunk(sse.encode_event(orjson.dumps(_COMMON_FIELDS | {"choices": [choice]})))


# A token's event and the last token's, without and with the token ids that resumption needs.
_PLAIN_EVENTS = _event(False, None), _event(False, "length")
_RESUMABLE_EVENTS = _event(True, None), _event(True, "length")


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
            self._stream(fields["max_tokens"], float(fields["user"]))
        else:
            choice = {"index": 0, "message": {"content": "water"}, "finish_reason": "length"}
            self._answer(orjson.dumps(_COMMON_FIELDS | {"choices": [choice]}))

    def _answer(self, body: bytes) -> None:
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        if not self._transport.is_closing():
            self._transport.write(head % len(body) + body)

    def _stream(self, remaining: int, gap_s: float) -> None:
        token, last = _RESUMABLE_EVENTS if self._with_ids else _PLAIN_EVENTS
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
        keys=(ApiKey(digest=token_digest(API_KEY), priority="high"),),
        cache_per_key=True,
    )
    table = RouteTable(version="1", routes=(route,)).model_dump_json().encode()
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(lambda: StubConnection(table), "127.0.0.1", port, backlog=4096)
    await asyncio.Future()


if __name__ == "__main__":
    raise_file_limit()
    uvloop.run(main([int(port) for port in sys.argv[1:]]))
