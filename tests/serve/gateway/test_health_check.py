"""Tests replicas that hang without closing their connections."""

import asyncio

from serve.gateway.connection import STALLED_READER_TIMEOUT_S
from serve.gateway.health_check import HEALTH_CHECK_INTERVAL_S, MISSES_UNTIL_UNHEALTHY
from tests.serve.gateway.replicas import parse_event, resumable_replica, text_and_last_event
from tests.testbed.clock import wait_for
from tests.testbed.rig import echo


async def hang(request, response=None):
    await asyncio.Future()


class HangingHealth:
    """A `/health` route that never answers."""

    def __init__(self, rig):
        self._rig = rig
        self._checks = asyncio.Queue()

    async def handle(self, request):
        self._checks.put_nowait(request)
        await hang(request)

    async def next_checks(self, count):
        """Moves the clock until this many more checks have come. Each times the last one out."""
        for _ in range(count):
            self._rig.clock.advance(HEALTH_CHECK_INTERVAL_S)
            await wait_for(self._checks.get(), "a health check")


async def test_a_stream_leaves_a_hung_replica_after_the_last_missed_check(rig):
    health = HangingHealth(rig)
    hung = await rig.endpoint(resumable_replica(stop_after=2, then=hang), health.handle)
    await rig.route_to(hung, resumable_replica())
    async with rig.stream() as lines:
        received = [await anext(lines), await anext(lines)]
        await health.next_checks(MISSES_UNTIL_UNHEALTHY)
        load = await rig.load()
        assert (load.running, load.completions) == (1, 0)
        await health.next_checks(1)
        received += [line async for line in lines]
    assert text_and_last_event(map(parse_event, received)) == ("abcde", "[DONE]")


async def test_a_request_on_a_hung_only_replica_waits_for_the_next(rig):
    health, arrived = HangingHealth(rig), asyncio.Event()

    async def hang_before_headers(request):
        arrived.set()
        await hang(request)

    await rig.route_to(await rig.endpoint(hang_before_headers, health.handle))
    pending = rig.ask()
    await wait_for(arrived.wait(), "the request to reach the replica")
    await health.next_checks(MISSES_UNTIL_UNHEALTHY + 1)
    await rig.until(waiting=1)
    await rig.route_to(echo)
    assert (await pending).status_code == 200


async def test_a_slow_reader_loses_nothing_when_its_replica_hangs(rig):
    words = [f" {number}" for number in range(1000)]
    health = HangingHealth(rig)
    verbose = resumable_replica(words, stop_after=900, then=hang, padding=20_000)
    await rig.route_to(await rig.endpoint(verbose, health.handle), resumable_replica(words))
    async with rig.stream() as lines:
        await rig.clock.wait_for_timer(STALLED_READER_TIMEOUT_S)  # the gateway waits for us
        await health.next_checks(MISSES_UNTIL_UNHEALTHY + 2)
        received = [await anext(lines) for _ in range(900)]
        await health.next_checks(1)
        received += [line async for line in lines]
    assert text_and_last_event(map(parse_event, received)) == ("".join(words), "[DONE]")
