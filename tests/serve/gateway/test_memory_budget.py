"""Tests who gives way when a gateway's memory is short."""

import asyncio
import re
from contextlib import suppress

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from serve.gateway.memory_budget import (
    CONNECTIONS,
    REQUEST_BYTES,
    Account,
    MemoryBudget,
    Reservation,
)
from serve.protocol import LoadReport
from tests.serve.gateway.test_admission import KEYS, bearer
from tests.serve.gateway.test_connection import BODY, head, read_status
from tests.testbed.clock import deadline
from tests.testbed.rig import MEMORY_LIMIT_BYTES, echo

LIMIT_BYTES = 1600  # 100 for connections, and 700 for requests


class Holders:
    def __init__(self):
        self.budget, self.evicted = MemoryBudget(LIMIT_BYTES), []
        self.budget.protects_keys = True

    def take(self, name, size_bytes, account):
        reservation = Reservation(self.budget, lambda: self.evicted.append(name))
        return reservation if reservation.grow(size_bytes, account) else None


def test_running_requests_without_a_key_leave_half_for_those_with_one():
    holders = Holders()
    while running := holders.take("keyless", 50, Account("", "open")):
        running.pin()
    assert holders.budget.keyless_bytes == 350
    assert holders.take("keyed", 350, Account("key"))


def test_one_key_s_running_requests_leave_room_for_another_key():
    holders = Holders()
    while running := holders.take("greedy", 25, Account("greedy", "s")):
        running.pin()
    assert holders.take("other", 175, Account("other", "s"))


def test_the_largest_queue_loses_its_newest_and_cannot_take_the_room_back():
    holders = Holders()
    holders.take("c", 200, Account("key", "c"))
    for number in range(5):
        holders.take(f"a{number}", 100, Account("key", "a"))
    assert holders.take("b", 150, Account("key", "b"))
    assert holders.evicted == ["a4", "a3"]
    assert not holders.take("a", 100, Account("key", "a"))


def test_of_uploads_and_connections_the_longest_silent_goes():
    for account, size_bytes in ((Account("key"), 300), (CONNECTIONS, 45)):
        holders = Holders()
        slow = holders.take("slow", size_bytes, account)
        holders.take("stalled", size_bytes, account)
        slow.grow(1)
        assert holders.take("new", size_bytes, account)
        assert holders.evicted == ["stalled"]


@pytest.mark.parametrize(
    ("account", "size_bytes", "protects_keys"),
    [
        (CONNECTIONS, 80, True),
        (Account("key"), 560, True),
        (Account("key", "s"), 420, True),
        (Account("", "s"), 280, True),
        (Account("", "s"), 420, False),
    ],
)
def test_the_share_in_use_is_that_of_the_limit_that_would_refuse_first(
    account, size_bytes, protects_keys
):
    holders = Holders()
    holders.budget.protects_keys = protects_keys
    reservation = holders.take("a", size_bytes, account)
    assert holders.budget.used_share == 0.8
    reservation.close()
    assert holders.budget.used_share == 0


async def test_the_load_report_shows_the_memory_that_a_waiting_request_holds(rig):
    async def share():
        return LoadReport.from_json((await rig.admin_get("/load")).content).memory_share

    await rig.route_to()
    body_bytes = 8 << 20
    waiting = rig.ask(prompt="x" * body_bytes)
    await rig.until(waiting=1)
    expected = body_bytes / (0.75 * MemoryBudget(MEMORY_LIMIT_BYTES).max_request_bytes)
    assert await share() == pytest.approx(expected, rel=0.05)
    await rig.route_to(echo)
    await waiting
    assert await share() < expected / 10


ACCOUNTS = [CONNECTIONS, Account(""), Account("", "s"), Account("k"), Account("k", "s")]
STEPS = st.tuples(
    st.integers(0, 7),
    st.sampled_from(["grow", "grow", "grow", "pin", "reset", "close"]),
    st.integers(0, 300),
    st.sampled_from(ACCOUNTS),
)


@given(st.lists(STEPS, max_size=60))
def test_no_limit_is_passed_nothing_pinned_is_evicted_and_nothing_leaks(steps):
    budget = MemoryBudget(LIMIT_BYTES)
    budget.protects_keys = True
    reservations = [Reservation(budget, lambda: None) for _ in range(8)]
    for index, action, size_bytes, account in steps:
        chosen = reservations[index]
        pinned = {r: r.size_bytes for r in reservations if r.pinned and r is not chosen}
        getattr(chosen, action)(*((size_bytes, account) if action == "grow" else ()))
        assert all(r.size_bytes == before for r, before in pinned.items())
        assert budget.connection_bytes + budget.request_bytes == sum(
            r.size_bytes for r in reservations
        )
        assert budget.connection_bytes <= 100
        assert budget.request_bytes <= 700
        assert budget.keyless_bytes <= 350
    for reservation in reservations:
        reservation.close()
    assert (budget.connection_bytes, budget.request_bytes, budget.keyless_bytes) == (0, 0, 0)


async def test_an_upload_that_is_pipelined_behind_another_request_is_charged(rig):
    async def held_bytes():
        metrics = (await rig.admin_get("/metrics")).text
        return float(re.search(r'memory_bytes{holder="keyless"} (\S+)', metrics)[1])

    await rig.route_to(echo)
    reader, writer = await rig.connect()
    writer.write(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n" + head(50_001) + bytes(50_000))
    assert await read_status(reader) == 200
    assert await held_bytes() >= REQUEST_BYTES + 50_000


async def test_uploads_that_stall_get_429_and_a_large_keyed_request_is_served(rig):
    await rig.publish(await rig.route(echo, keys=KEYS), await rig.route(name="open"))
    upload_bytes, statuses = 2 << 20, []
    async with deadline("an upload to be refused"):
        for _ in range(MEMORY_LIMIT_BYTES // 4 // upload_bytes):
            reader, writer = await rig.connect()
            statuses.append(asyncio.create_task(read_status(reader)))
            writer.write(head(upload_bytes + 1) + bytes(upload_bytes))
            await writer.drain()
        refused, unanswered = await asyncio.wait(statuses, return_when=asyncio.FIRST_COMPLETED)
    for status in unanswered:
        status.cancel()
    assert {status.result() for status in refused} == {429}
    assert (await rig.ask(bearer("plain"), prompt="x" * (8 << 20))).status_code == 200


async def test_an_answer_that_is_larger_than_the_budget_is_relayed_whole(rig):
    size_bytes = MEMORY_LIMIT_BYTES // 4

    async def large(request):
        return web.Response(body=bytes(size_bytes))

    await rig.route_to(large)
    assert len((await rig.ask()).content) == size_bytes
    assert "headrace_gateway_memory_evictions_total 1.0" in (await rig.admin_get("/metrics")).text


async def test_a_flood_without_a_key_does_not_close_a_keyed_caller_s_idle_connection(rig):
    async def ask_with_key():
        start = head(len(BODY)).replace(b"host:", b"authorization: Bearer plain\r\nhost:")
        keyed_writer.write(start + BODY)
        async with deadline("the keyed caller's answer"):
            answer = await keyed_reader.readuntil(b"\r\n\r\n")
            await keyed_reader.readexactly(int(re.search(rb"content-length: (\d+)", answer)[1]))
        assert answer.startswith(b"HTTP/1.1 200")

    await rig.publish(await rig.route(echo, keys=KEYS))
    keyed_reader, keyed_writer = await rig.connect()
    await ask_with_key()
    header_bytes, readers = 60_000, []
    for _ in range(MemoryBudget(MEMORY_LIMIT_BYTES).max_connection_bytes // header_bytes):
        reader, writer = await rig.connect()
        writer.write(b"POST / HTTP/1.1\r\nx: " + b"x" * header_bytes)
        readers.append(reader)
    async with deadline("the flood's oldest connection to be closed"):
        with suppress(ConnectionResetError):
            await readers[0].read()
    await ask_with_key()
