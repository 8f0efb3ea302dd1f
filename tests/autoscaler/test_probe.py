import asyncio
from contextlib import asynccontextmanager, closing

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from autoscaler.probe import Prober
from serve.protocol import ReplicaStatus

pytestmark = pytest.mark.looptime
READY = ReplicaStatus(phase="ready")


async def healthy(request):
    return web.json_response(text=READY.model_dump_json())


async def hangs(request):
    await asyncio.Future()


async def hangs_up(request):
    request.transport.close()
    return web.Response()


async def fails(request):
    return web.json_response(text=READY.model_dump_json(), status=503)


async def is_not_json(request):
    return web.Response(text="ready")


async def redirects(request):
    raise web.HTTPFound("/elsewhere")


async def is_huge(request):
    return web.json_response(text=READY.model_dump_json() + " " * 1_000_000)


@asynccontextmanager
async def probing(handlers):
    """Yields the probe of a replica that answers with the last of `handlers`."""

    async def status(request):
        return await handlers[-1](request)

    app = web.Application()
    app.router.add_get("/status", status)
    app.router.add_get("/elsewhere", healthy)
    async with Server(app) as server, aiohttp.ClientSession() as session:
        with closing(Prober(session)) as prober:
            prober.set_targets({"replica": f"http://127.0.0.1:{server.port}"})
            await prober.wait_for_first_attempts()
            yield prober.probes["replica"]


@pytest.mark.parametrize("bad", [hangs, hangs_up, fails, is_not_json, redirects, is_huge])
async def test_a_bad_answer_is_no_status_and_does_not_spoil_the_next(bad):
    handlers = [bad]
    async with probing(handlers) as probe:
        assert probe.status is None
        handlers.append(healthy)
        await asyncio.sleep(3)
        assert (probe.status, probe.unresponsive_s) == (READY, 0)


async def test_a_replica_that_stops_answering_counts_as_stalled_after_ten_seconds():
    handlers = [healthy]
    async with probing(handlers) as probe:
        handlers.append(hangs)
        await asyncio.sleep(9)
        assert probe.status == READY
        await asyncio.sleep(5)
        assert probe.status == ReplicaStatus(phase="ready", stalled=True)
