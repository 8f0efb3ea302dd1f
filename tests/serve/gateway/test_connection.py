"""Tests the guards against clients that are slow, stall or send too much, and the shutdown."""

import asyncio

import pytest

from serve.api.request_context import MAX_BODY_BYTES, MAX_UPLOADING_BYTES, UPLOAD_TIMEOUT_S
from serve.gateway.connection import HEADER_TIMEOUT_S, MAX_HEADER_BYTES, STALLED_READER_TIMEOUT_S
from tests.testbed.clock import deadline, wait_for
from tests.testbed.rig import COMPLETION, begin_stream, echo


def head(content_length):
    return (
        b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % content_length
    )


BODY = b'{"model": "demo"}'
REQUEST = head(len(BODY)) + BODY


async def read_to_close(reader):
    return await wait_for(reader.read(), "the gateway to close the connection")


async def read_status(reader):
    status_line = await wait_for(reader.readline(), "a status line")
    return int(status_line.split()[1])


@pytest.mark.parametrize("sent", [REQUEST[:30], b"\r\n"], ids=["half a head", "a blank line"])
async def test_a_connection_is_closed_when_its_headers_are_overdue_and_no_sooner(rig, sent):
    await rig.route_to(echo)
    reader, writer = await rig.connect()
    writer.write(sent)
    await rig.clock.wait_for_timer(HEADER_TIMEOUT_S)
    rig.clock.advance(HEADER_TIMEOUT_S - 1)
    assert (await rig.load()).arrivals == 0
    assert not reader.at_eof()
    rig.clock.advance(1)
    assert await read_to_close(reader) == b""


async def test_headers_that_are_slow_but_in_time_are_served(rig):
    await rig.route_to(echo)
    reader, writer = await rig.connect()
    writer.write(REQUEST[:30])
    await rig.clock.wait_for_timer(HEADER_TIMEOUT_S)
    rig.clock.advance(HEADER_TIMEOUT_S - 1)
    writer.write(REQUEST[30:])
    assert await read_status(reader) == 200


async def test_headers_past_the_size_limit_get_400(rig):
    await rig.route_to(echo)
    reader, writer = await rig.connect()
    writer.write(b"POST /v1/completions HTTP/1.1\r\nx: ".ljust(MAX_HEADER_BYTES + 1, b"y"))
    assert (await read_to_close(reader)).startswith(b"HTTP/1.1 400 ")
    assert (await rig.load()).arrivals == 0


async def test_a_body_that_is_overdue_gets_408(rig):
    await rig.route_to(echo)
    reader, writer = await rig.connect()
    writer.write(REQUEST[:-1])
    await rig.clock.skip(UPLOAD_TIMEOUT_S)
    assert (await read_to_close(reader)).startswith(b"HTTP/1.1 408 ")
    assert (await rig.load()).arrivals == 0


async def test_a_body_past_the_size_limit_is_refused_before_it_is_sent(rig):
    await rig.route_to(echo)
    reader, writer = await rig.connect()
    writer.write(head(MAX_BODY_BYTES + 1) + b"{")
    assert await read_status(reader) == 413


async def test_large_uploads_are_bounded_together_and_small_requests_pass(rig):
    await rig.route_to(echo)
    unfinished = head(MAX_BODY_BYTES) + bytes(MAX_BODY_BYTES - 1)
    statuses = []
    async with deadline("an upload to be refused"):
        for _ in range(MAX_UPLOADING_BYTES // MAX_BODY_BYTES + 1):
            assert not any(status.done() for status in statuses)
            reader, writer = await rig.connect()
            statuses.append(asyncio.create_task(read_status(reader)))
            for start in range(0, len(unfinished), 1 << 20):
                writer.write(unfinished[start : start + (1 << 20)])
                await writer.drain()
        refused, unanswered = await asyncio.wait(statuses, return_when=asyncio.FIRST_COMPLETED)
    for status in unanswered:
        status.cancel()
    assert {status.result() for status in refused} == {429}
    assert (await rig.ask()).status_code == 200


async def test_a_reader_that_stalls_slows_its_replica_and_is_then_dropped(rig):
    written_bytes, disconnected = 0, asyncio.Event()

    async def endless(request):
        nonlocal written_bytes
        response = await begin_stream(request, b"")
        try:
            while True:
                await response.write(b"data: %b\n\n" % (b"x" * 65536))
                written_bytes += 65536
        finally:
            disconnected.set()

    await rig.route_to(endless)
    _, writer = await rig.connect()
    writer.write(REQUEST)
    await rig.clock.wait_for_timer(STALLED_READER_TIMEOUT_S)
    written_before = 0
    while written_bytes > written_before:  # until back-pressure has stopped the replica
        assert written_bytes < 48 << 20  # what the kernel's buffers may hold
        written_before = written_bytes
        assert (await rig.load()).running == 1
    with rig.clock.skipping(STALLED_READER_TIMEOUT_S):
        await wait_for(disconnected.wait(), "the replica to be disconnected")
    await rig.until(running=0)


async def test_an_offer_to_upgrade_the_connection_is_ignored(rig):
    await rig.route_to(echo)
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    for _ in range(2):
        assert (await rig.ask(offer)).json()["body"] == COMPLETION


async def test_a_gateway_that_stops_answers_a_request_that_was_on_its_way(rig):
    await rig.route_to(echo)
    reader, writer = await rig.connect()
    writer.write(REQUEST)
    await wait_for(reader.readuntil(b"}}"), "the first answer")
    rig.stop.set()
    with pytest.raises(ConnectionError):
        for _ in range(20):  # uvicorn looks for a stop every 0.1 s, and then stops listening
            await rig.load()
            rig.clock.advance(0.1)
            await rig.connect()
    writer.write(REQUEST)
    answer = await read_to_close(reader)
    assert answer.startswith(b"HTTP/1.1 200 ")
    assert b"connection: close" in answer
