"""Measures tokens a second through gateway and replica, beside the same vLLM on its own socket."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.speed.row import Figure, RequestsFailed, installed, interleave
from tests.testbed import models, vllm
from tests.testbed.product import manifest, up, write

USERS, TOKENS, REQUESTS_PER_USER = 16, 200, 2


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    installed("vllm", "vllm", "tests/testbed/install.sh")
    flags = [*vllm.FLAGS[:-1], "--worker-cls=benchmarks.speed.paced_worker.PacedWorker"]
    model = manifest(uri=models.save_tiny(scratch / "model"), model={"args": flags})
    env = vllm.environment() | {"TMPDIR": str(scratch)}
    with up(write(scratch / "demo.yaml", model), "--engine=vllm", env=env) as system:
        system.wait_for(ready=1)
        (socket,) = scratch.glob("vllm-*/s")
        contenders = {
            "headrace": partial(_tokens_per_s, system.url, None),
            "direct": partial(_tokens_per_s, "http://vllm", str(socket)),
        }
        interleave(1, contenders)  # a warm-up
        psutil.cpu_percent()  # starts the interval that the next call reports
        rates = interleave(runs, contenders)
        yield Figure("the machine's CPU in use meanwhile", "%", [psutil.cpu_percent()])
    yield Figure(f"{USERS} streams", "tokens/s", rates["headrace"], "direct", rates["direct"])


def _tokens_per_s(url: str, socket: str | None) -> float:
    async def user(session: aiohttp.ClientSession, index: int) -> None:
        body = {"model": "demo", "messages": [{"role": "user", "content": f"Question {index}"}]}
        body |= {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}
        for _ in range(REQUESTS_PER_USER):
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                answer = await response.read()
            if b'"completion_tokens":%d' % TOKENS not in answer:
                raise RequestsFailed(f"an answer from {url} was incomplete: {answer[-300:]!r}")

    async def run_users() -> float:
        connector = aiohttp.UnixConnector(socket) if socket else aiohttp.TCPConnector()
        async with aiohttp.ClientSession(connector=connector) as session:
            began_s = time.monotonic()
            await asyncio.gather(*(user(session, index) for index in range(USERS)))
            return USERS * REQUESTS_PER_USER * TOKENS / (time.monotonic() - began_s)

    return asyncio.run(run_users())
