"""Tokens a second through gateway and replica, beside the same vLLM on its own socket."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.speed.row import Figure, Target, in_turns, installed
from tests.testbed import models, vllm
from tests.testbed.product import manifest, up, write

USERS, TOKENS, EACH = 16, 200, 2


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    installed("vllm", "vllm", "tests/testbed/install.sh")
    flags = [*vllm.FLAGS[:-1], "--worker-cls=benchmarks.speed.paced_worker.Worker"]
    model = manifest(uri=models.save_tiny(scratch / "model"), model={"args": flags})
    env = vllm.environment() | {"TMPDIR": str(scratch)}
    with up(write(scratch / "demo.yaml", model), "--engine=vllm", env=env) as system:
        system.wait_for(ready=1)
        (socket,) = scratch.glob("vllm-*/s")
        ways = {"ours": (system.url, None), "direct": ("http://vllm", str(socket))}
        contenders = {name: partial(_tokens_per_s, *way) for name, way in ways.items()}
        in_turns(1, contenders)  # to warm them
        psutil.cpu_percent()
        rates = in_turns(runs, contenders)
        yield Figure("the machine's CPU in use meanwhile", "%", [psutil.cpu_percent()])
    yield Figure(
        f"{USERS} streams",
        "tokens/s",
        rates["ours"],
        "direct",
        rates["direct"],
        Target("at least", 0.97),
    )


def _tokens_per_s(url: str, socket: str | None) -> float:
    async def user(session: aiohttp.ClientSession, index: int) -> None:
        body = {"model": "demo", "messages": [{"role": "user", "content": f"Question {index}"}]}
        body |= {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}
        for _ in range(EACH):
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                assert b'"completion_tokens":%d' % TOKENS in await response.read()

    async def everyone() -> float:
        connector = aiohttp.UnixConnector(socket) if socket else aiohttp.TCPConnector()
        async with aiohttp.ClientSession(connector=connector) as session:
            began_s = time.monotonic()
            await asyncio.gather(*(user(session, index) for index in range(USERS)))
            return USERS * EACH * TOKENS / (time.monotonic() - began_s)

    return asyncio.run(everyone())
