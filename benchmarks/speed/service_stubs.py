"""Runs stub replicas or clients for the `services` row, in the test cluster's network.

python -m benchmarks.speed.service_stubs replicas | clients SERVICES GATEWAY_URL...
"""

import asyncio
import random
import sys
from collections import Counter
from ipaddress import IPv4Address

import aiohttp
import uvloop
from aiohttp import web

from serve.protocol import ReplicaStatus
from serve.server import raise_file_limit

API_KEY = "benchmark-key"
BUSY_EVERY = 10
REPLICA_PORT = 8080
_FIRST_IP = IPv4Address("127.1.0.1")
_MEAN_REQUEST_S = 3
# A busy service has a client for each mean pause. Two keep its load above zero, and two vary it.
_PAUSES_S = (0, 0, 3, 3)


def name_of(number: int) -> str:
    return f"model-{number}"


def address_of(name: str) -> str:
    """Returns a service's replica IP. Each has its own, so that no two share a connection."""
    return str(_FIRST_IP + int(name.rpartition("-")[2]))


async def replicas() -> None:
    """Serves as every service's replica, which it tells apart by the address called."""
    running = Counter[str]()

    async def status(request: web.Request) -> web.Response:
        name = name_of(int(IPv4Address(request.url.host)) - int(_FIRST_IP))
        body = ReplicaStatus(phase="ready", served_name=name, capacity=64, running=running[name])
        return web.json_response(text=body.model_dump_json())

    async def complete(request: web.Request) -> web.Response:
        name = (await request.json())["model"]
        running[name] += 1
        await asyncio.sleep(random.uniform(0, 2 * _MEAN_REQUEST_S))
        running[name] -= 1
        return web.json_response({"choices": [{"text": "water", "finish_reason": "length"}]})

    async def healthy(request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.get("/status", status), web.post("/v1/completions", complete)])
    app.add_routes([web.get("/health", healthy), web.get("/ready", healthy)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "0.0.0.0", REPLICA_PORT, backlog=4096).start()
    await asyncio.Future()


async def clients(services: int, gateways: list[str]) -> None:
    """Sends requests to every `BUSY_EVERY`th service, until one fails."""

    async def user(session: aiohttp.ClientSession, name: str, pause_s: float) -> None:
        while True:
            url = f"{random.choice(gateways)}/v1/completions"
            async with session.post(url, json={"model": name, "prompt": "Why?"}) as response:
                assert b"water" in await response.read(), await response.text()
            await asyncio.sleep(random.uniform(0, 2 * pause_s))

    headers, connector = {"authorization": f"Bearer {API_KEY}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        busy = map(name_of, range(0, services, BUSY_EVERY))
        await asyncio.gather(*(user(session, name, s) for name in busy for s in _PAUSES_S))


if __name__ == "__main__":
    raise_file_limit()
    role, *args = sys.argv[1:]
    uvloop.run(replicas() if role == "replicas" else clients(int(args[0]), args[1:]))
