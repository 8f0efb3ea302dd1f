"""Tests that a request which kills replicas gets few tries, and those beside it get more."""

import asyncio

import openai
import pytest
from aiohttp import web

from serve.gateway.poison import QUARANTINE_S
from serve.protocol import REFUSED_HEADER
from tests.testbed.clock import wait_for
from tests.testbed.rig import echo


class Fragile:
    """Replicas that die of the prompt `poison`, with all their requests. Others wait for `go`."""

    def __init__(self, rig, end):
        self.dead, self.go = set(), asyncio.Event()
        self._end, self._changed = getattr(rig, end), asyncio.Event()

    async def handle(self, request):
        if request.url.port in self.dead:
            return web.Response(status=503, headers={REFUSED_HEADER: "down"})
        if (await request.json())["prompt"] == "poison":
            self.dead.add(request.url.port)
            self.wake()
        while request.url.port not in self.dead and not self.go.is_set():
            await self._changed.wait()
        return await (self._end if request.url.port in self.dead else echo)(request)

    def wake(self):
        self._changed.set()
        self._changed = asyncio.Event()


@pytest.mark.parametrize("end", ["crash", "kill"])
async def test_a_poison_request_costs_two_replicas_with_the_stock_client_s_retries(rig, end):
    replicas = Fragile(rig, end)
    await rig.route_to(*[replicas.handle] * 6)
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="none") as client:
        with pytest.raises(openai.InternalServerError) as raised:
            await wait_for(client.completions.create(model="demo", prompt="poison"), "its error")
    assert (raised.value.code, len(replicas.dead)) == ("poison_request", 2)


async def test_the_requests_beside_a_poison_request_are_all_answered(rig):
    replicas = Fragile(rig, "crash")
    await rig.route_to(*[replicas.handle] * 4)
    innocents = [rig.ask() for _ in range(8)]
    await rig.until(running=8)
    rig.clock.advance(0.5)
    with rig.clock.ticking():
        assert (await rig.ask(prompt="poison")).json()["error"]["code"] == "poison_request"
        replicas.go.set()
        replicas.wake()
        assert [(await innocent).status_code for innocent in innocents] == [200] * 8
    assert len(replicas.dead) == 2


async def test_a_poison_request_that_is_sent_again_reaches_no_replica_for_a_while(rig):
    replicas = Fragile(rig, "crash")
    await rig.route_to(*[replicas.handle] * 4)
    close = {"connection": "close"}  # one that was kept would be closing after the clock's jump
    for _ in range(3):
        assert (await rig.ask(close, prompt="poison")).status_code == 502
    assert len(replicas.dead) == 2
    await rig.route_to(echo)
    rig.clock.advance(QUARANTINE_S)
    assert (await rig.ask(close, prompt="poison")).status_code == 200


async def test_a_request_outlives_replicas_that_are_killed_under_it_one_after_another(rig):
    arrivals = asyncio.Queue()

    async def wait_to_be_killed(request):
        arrivals.put_nowait(request)
        await asyncio.Future()

    async def answer(request):
        return web.json_response({})

    await rig.route_to(*[wait_to_be_killed] * 4, answer)
    pending = rig.ask()
    for run_s in (0.1, 0.4, 0.9, 0.4):
        request = await wait_for(arrivals.get(), "the next attempt")
        rig.clock.advance(run_s)
        await rig.kill(request)
    assert (await pending).status_code == 200
