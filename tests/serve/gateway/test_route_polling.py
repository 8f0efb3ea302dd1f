"""Tests how often a gateway asks for routes when the answers come at once."""

import asyncio
import itertools

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from serve.gateway.memory_budget import MemoryBudget
from serve.gateway.router import Router
from serve.gateway.run import POLL_RETRY_DELAY_S, _poll_routes
from serve.protocol import RouteTable
from tests.testbed.clock import VirtualClock, wait_until_true


@pytest.mark.parametrize(
    ("versions", "polls_before_a_pause"),
    [([None], 1), (["a"], 2), (["a", "b"], 3), ([*"abcdef", None], 7)],
    ids=["a proxy ends the poll", "a cache answers", "two autoscalers differ", "new tables"],
)
async def test_an_answer_that_comes_at_once_with_nothing_new_is_followed_by_a_pause(
    versions, polls_before_a_pause
):
    answers, polls = itertools.cycle(versions), []

    async def answer(request):
        polls.append(request)
        if version := next(answers):
            return web.Response(text=RouteTable(version=version, routes=()).model_dump_json())
        return web.Response(status=204)

    app = web.Application()
    app.router.add_get("/routes", answer)
    router = Router(10, MemoryBudget(1 << 30))
    async with Server(app) as server, aiohttp.ClientSession() as session:
        with VirtualClock() as clock:
            url = f"http://127.0.0.1:{server.port}"
            polling = asyncio.create_task(_poll_routes(router, session, url, "t"))
            paused = asyncio.create_task(clock.wait_for_timer(POLL_RETRY_DELAY_S))
            await wait_until_true(lambda: paused.done() or len(polls) > 50, "a pause")
            polling.cancel()
            paused.cancel()
    assert len(polls) == polls_before_a_pause
