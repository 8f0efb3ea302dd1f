"""Floods the gateway without a key, while one caller with a key keeps sending 1 MB prompts."""

import asyncio
import itertools
import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import orjson
import psutil
import uvloop

from benchmarks.overload.system import COLD_SERVICES, KEY, running_system
from serve.server import raise_file_limit

_SENDING_AT_ONCE = 200
_HOLD_S = 5  # for how long a flood stays after its last request has been sent
_SAMPLE_S = 0.02
_SPARE_FILES = 500


class Flood(NamedTuple):
    """Each connection sends one of `requests`, in turn, and stays until it is answered."""

    name: str
    connections: int
    requests: list[tuple[bytes, bytes]]  # head and body
    reads: bool = True


class FloodResult(NamedTuple):
    name: str
    peak_mib: float  # the gateway's resident memory
    statuses: Counter[int | str]
    keyed_statuses: Counter[int]


def _post(
    model: str, prompt: bytes, more: bytes = b"", unsent_bytes: int = 0
) -> tuple[bytes, bytes]:
    """Returns a request. Its prompt is in the second part alone, so requests can share that."""
    start = b'{"model": "%b", %b "prompt": ' % (model.encode(), more)
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    return head % (len(start) + len(prompt) + unsent_bytes) + start, prompt


def _floods() -> Iterator[Flood]:
    """Yields the floods. A prompt includes the brace that closes its body."""
    text = b'"%b"}' % (b"x" * 8_000_000)
    stalled = _post("keyed", text[:260_000], unsent_bytes=1)
    yield Flood("24,000 uploads of 260 kB that stall", 24_000, [stalled])
    pipelined = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n" + stalled[0], stalled[1]
    yield Flood("the same, each pipelined behind a GET", 24_000, [pipelined], reads=False)
    queued = [_post(f"cold-{number}", text) for number in range(COLD_SERVICES)]
    yield Flood("960 requests of 8 MB for 30 services without replicas", 960, queued)
    running = _post("open", text, b'"max_tokens": 2000,')
    yield Flood("100 long requests of 8 MB for a service with a replica", 100, [running])
    floats = b"[%b0.5]}" % (b"0.5," * 2_000_000)
    yield Flood("10 prompts of 2,000,000 floats", 10, [_post("open", floats)])
    floats = b"[%b0.5]}" % (b"0.5," * 20_000_000)
    yield Flood("a prompt of 20,000,000 floats", 1, [_post("open", floats)])
    token_ids = b"[%b1]}" % (b"1234," * 3_100_000)
    yield Flood("10 bodies of 15 MiB of token ids", 10, [_post("keyed", token_ids)])
    yield Flood("60,000 idle connections", 60_000, [(b"", b"")])
    unread = _post("open", b'"a"}', b'"stream": true, "max_tokens": 2000,')
    yield Flood("2,000 streams that are never read", 2000, [unread], reads=False)


def run_floods(folder: Path) -> Iterator[FloodResult]:
    """Runs each flood in turn against one gateway, which must outlive them all."""
    raise_file_limit()
    with running_system(folder) as system:
        (gateway,) = system.processes("headrace gateway")
        # This process needs a file for each connection too, and some more of its own.
        max_connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES
        for flood in _floods():
            if flood.connections > max_connections:
                name = f"{flood.name}; only {max_connections:,}, for the limit on open files"
                flood = flood._replace(name=name, connections=max_connections)
            yield uvloop.run(_run(flood, httpx.URL(system.url), gateway))


async def _run(flood: Flood, url: httpx.URL, gateway: psutil.Process) -> FloodResult:
    statuses: Counter[int | str] = Counter()
    keyed_statuses: Counter[int] = Counter()
    sending, resident_bytes = asyncio.Semaphore(_SENDING_AT_ONCE), [0]
    is_over = False

    async def flood_once(number: int, request: tuple[bytes, bytes]) -> None:
        outcome: int | str = "held"
        source = f"127.0.0.{2 + number // 10_000}"  # one address has too few ports
        writer = None
        try:
            try:
                reader, writer = await asyncio.open_connection(
                    url.host, url.port, local_addr=(source, 0)
                )
                with suppress(OSError):  # a refusal may have come, and can still be read
                    await _send(writer, *request)
            finally:
                sending.release()
            if not flood.reads:
                writer.transport.pause_reading()  # type: ignore[attr-defined]
            line = await reader.readline()
            outcome = int(line.split()[1]) if line else "closed"
        except OSError:
            outcome = "closed"
        finally:
            statuses[outcome] += 1
            if writer:
                writer.transport.abort()

    async def ask_with_key() -> None:
        body = orjson.dumps({"model": "keyed", "prompt": "x" * 1_000_000, "max_tokens": 2})
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {KEY}"}) as client:
            while not is_over:
                response = await client.post(url.join("/v1/completions"), content=body, timeout=300)
                keyed_statuses[response.status_code] += 1
                await asyncio.sleep(0.1)

    async def sample_memory() -> None:
        while not is_over:
            resident_bytes.append(gateway.memory_info().rss)
            await asyncio.sleep(_SAMPLE_S)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(ask_with_key())
        tasks.create_task(sample_memory())
        connections = []
        for number, request in zip(range(flood.connections), itertools.cycle(flood.requests)):
            await sending.acquire()
            connections.append(tasks.create_task(flood_once(number, request)))
        for _ in range(_SENDING_AT_ONCE):
            await sending.acquire()
        await asyncio.sleep(_HOLD_S)
        is_over = True
        for connection in connections:
            connection.cancel()
    return FloodResult(flood.name, max(resident_bytes) / 2**20, statuses, keyed_statuses)


async def _send(writer: asyncio.StreamWriter, head: bytes, body: bytes) -> None:
    writer.write(head)
    for start in range(0, len(body), 1 << 20):
        if writer.is_closing():
            return
        writer.write(memoryview(body)[start : start + (1 << 20)])
        await writer.drain()
