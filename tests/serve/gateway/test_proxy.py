"""Tests a request from end to end: how it is queued, forwarded, relayed and timed out."""

import asyncio

import pytest
from aiohttp import web

from serve.gateway.proxy import FIRST_HEARTBEAT_S, HEARTBEAT_INTERVAL_S
from tests.serve.gateway.replicas import parse_event
from tests.testbed.clock import wait_for
from tests.testbed.rig import COMPLETION, begin_stream, die, echo


async def test_it_is_unready_until_its_first_table_and_serves_on_from_the_last(rig):
    early = rig.ask()
    assert (await rig.http.get("/health")).status_code == 200
    assert (await rig.http.get("/ready")).status_code == 503
    await rig.route_to(echo)
    assert (await early).status_code == 200
    await rig.fail_autoscaler()
    assert (await rig.ask()).status_code == 200


async def test_the_replica_gets_its_token_and_served_name_and_not_the_client_s_key(rig):
    await rig.route_to(echo)
    headers = {"authorization": "Bearer key", "x-headrace-token": "forged"}
    received = (await rig.ask(headers, model="default/demo")).json()
    assert received["body"] == COMPLETION
    assert received["headers"]["x-headrace-token"] == "secret"
    assert "authorization" not in map(str.lower, received["headers"])


async def test_trace_headers_are_forwarded(rig):
    await rig.route_to(echo)
    trace = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b", "baggage": "c=d"}
    assert trace.items() <= (await rig.ask(trace)).json()["headers"].items()


async def test_requests_wait_at_zero_replicas_up_to_the_bound(rig):
    await rig.route_to()
    pending = [rig.ask(), rig.ask()]
    await rig.until(waiting=2)
    refused = await rig.ask()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    await rig.route_to(echo)
    assert [(await task).status_code for task in pending] == [200, 200]


async def test_a_model_that_fails_to_load_fails_the_waiting_requests_with_its_cause(rig):
    await rig.route_to()
    pending = rig.ask()
    await rig.until(waiting=1)
    await rig.route_to(failure="bucket b does not exist")
    response = await pending
    assert response.status_code == 503
    assert "bucket b does not exist" in response.json()["error"]["message"]
    await rig.until(failures=1)


@pytest.mark.heavy
async def test_a_request_that_fails_on_every_replica_is_one_failure(rig):
    await rig.route_to(die, die)
    with rig.clock.ticking():
        assert (await rig.ask()).status_code == 502
    await rig.until(running=0, waiting=0, failures=1)


async def test_a_request_past_its_timeout_gets_504(rig):
    await rig.route_to(timeout_s=7)
    pending = rig.ask()
    await rig.clock.skip(7)
    assert (await pending).status_code == 504
    await rig.until(waiting=0, completions=0, failures=1)


async def test_a_stream_past_its_timeout_ends_with_an_error_event(rig):
    async def stall(request):
        await begin_stream(request, b"data: {}\n\n")
        await asyncio.Future()

    await rig.route_to(stall, timeout_s=7)
    async with rig.stream() as lines:
        assert await anext(lines) == "data: {}"
        await rig.clock.skip(7)
        (last,) = [line async for line in lines]
    assert parse_event(last)["error"]["code"] == "timeout"


async def test_a_client_that_disconnects_leaves_the_queue(rig):
    await rig.route_to()
    pending = rig.ask()
    await rig.until(waiting=1)
    pending.cancel()
    await rig.until(waiting=0, failures=1)


async def test_a_stream_is_relayed_as_it_comes_and_a_disconnect_reaches_the_replica(rig):
    disconnected = asyncio.Event()

    async def one_event(request):
        try:
            await begin_stream(request, b"data: 1\n\n")
            await asyncio.Future()
        finally:
            disconnected.set()

    await rig.route_to(one_event)
    async with rig.stream() as lines:
        assert await anext(lines) == "data: 1"
    await wait_for(disconnected.wait(), "the replica to be disconnected")
    await rig.until(running=0, failures=0)


async def too_long(request):
    return web.json_response({"error": {"message": "too long", "param": "prompt"}}, status=400)


async def empty_answer(request):
    return await begin_stream(request, b"data: [DONE]\n\n")


async def test_an_error_before_a_stream_s_first_heartbeat_keeps_its_status(rig):
    await rig.route_to()
    pending = rig.ask(stream=True)
    await rig.clock.wait_for_timer(FIRST_HEARTBEAT_S)
    rig.clock.advance(FIRST_HEARTBEAT_S - 1)
    await rig.route_to(too_long)
    assert (await pending).status_code == 400


@pytest.mark.parametrize(
    ("replica", "ending", "completions"),
    [(empty_answer, "data: [DONE]", 1), (too_long, 'data: {"error":{"message":"too long"', 0)],
    ids=["answer", "error"],
)
async def test_a_stream_that_waits_long_gets_heartbeats(rig, replica, ending, completions):
    await rig.route_to()
    with rig.clock.skipping(FIRST_HEARTBEAT_S):
        async with rig.stream() as lines:
            assert await anext(lines) == ": waiting for the model"
            await rig.clock.skip(HEARTBEAT_INTERVAL_S)
            assert await anext(lines) == ": waiting for the model"
            await rig.route_to(replica)
            (last,) = [line async for line in lines]
    assert last.startswith(ending)
    await rig.until(running=0, completions=completions, failures=0)
