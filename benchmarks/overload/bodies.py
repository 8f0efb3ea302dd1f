"""Measures how long the costliest bodies keep a gateway and a replica from answering a probe."""

import http.client
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from benchmarks.overload.system import running_system
from serve.api.apis.api import MAX_BODY_BYTES

_RUNS = 5
_PROBE_INTERVAL_S = 0.002


class Pause(NamedTuple):
    """The longest wait for `GET /health` while one body was served; a median over the runs."""

    body: str
    status: int
    gateway_ms: float
    replica_ms: float


def _bodies() -> Iterator[tuple[str, str, bytes]]:
    """Yields a name, a path and a body just under the size limit, for each costly kind of body."""

    def repeated(start: bytes, item: bytes, end: bytes, model: bytes = b"open") -> bytes:
        items = item * ((MAX_BODY_BYTES - len(end) - 200) // len(item))
        return b'{"model": "%b", "max_tokens": 1, %b%b%b}' % (model, start, items, end)

    path = "/v1/completions"
    yield "text", path, repeated(b'"prompt": "', b"word ", b'"')
    yield "text of escaped JSON", path, repeated(b'"prompt": "', rb"{\"a\":[1]}", b'"')
    yield "token ids", path, repeated(b'"prompt": [', b"1,", b"1]")
    yield "token ids, without a key", path, repeated(b'"prompt": [', b"1,", b"1]", b"keyed")
    yield "floats", path, repeated(b'"prompt": [', b"0.5,", b"1]")
    yield "short prompts", path, repeated(b'"prompt": [', b'"",', b'""]')
    yield "empty arrays", path, repeated(b'"prompt": [', b"[],", b"[]]")
    yield "fields", path, repeated(b"", b'"a":1,', b'"prompt": "a"')
    message = b'{"role": "user", "content": "%b"}' % (b"word " * 340)
    yield (
        "messages",
        "/v1/chat/completions",
        repeated(b'"messages": [', message + b",", message + b"]"),
    )


def measure_pauses(folder: Path) -> Iterator[Pause]:
    with running_system(folder) as system, ThreadPoolExecutor() as threads:
        (replica,) = system.status("open")["replicas"]
        for name, path, body in _bodies():
            runs = []
            for _ in range(_RUNS):
                answer = threads.submit(system.http.post, path, content=body)
                urls = system.url, replica["url"]
                runs.append(list(threads.map(_longest_probe_ms, urls, [answer] * 2)))
            gateway_ms, replica_ms = map(median, zip(*runs, strict=True))
            yield Pause(name, answer.result().status_code, gateway_ms, replica_ms)


def _longest_probe_ms(url: str, answer: Future[httpx.Response]) -> float:
    connection, longest_s = http.client.HTTPConnection(url.removeprefix("http://")), 0.0
    while not answer.done():
        began_s = time.monotonic()
        connection.request("GET", "/health")
        connection.getresponse().read()
        longest_s = max(longest_s, time.monotonic() - began_s)
        time.sleep(_PROBE_INTERVAL_S)
    connection.close()
    return 1000 * longest_s
