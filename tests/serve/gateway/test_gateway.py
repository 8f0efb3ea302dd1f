"""Matching, holding and relaying."""

import asyncio

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from serve.api.request_context import MAX_BODY_BYTES
from tests.testbed.rig import ASK, begin_stream, echo


async def test_it_is_unready_until_its_first_table_and_serves_on_from_the_last(rig):
    assert (await rig.http.get("/health")).status_code == 200
    assert (await rig.http.get("/ready")).status_code == 503
    early = rig.ask()
    await rig.route_to(echo)
    assert (await early).status_code == 200
    await rig.autoscaler.close()
    assert (await rig.ask()).status_code == 200


async def test_the_replica_gets_its_token_and_served_name_and_not_the_caller_s_key(rig):
    await rig.route_to(echo)
    rig.http.headers.update({"authorization": "Bearer key", "x-headrace-token": "forged"})
    seen = (await rig.ask(model="default/demo")).json()
    assert seen["body"] == ASK
    assert seen["headers"]["x-headrace-token"] == "secret"
    assert "authorization" not in map(str.lower, seen["headers"])


async def test_an_offer_to_upgrade_the_connection_is_passed_over(rig):
    await rig.route_to(echo)
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    for _ in range(2):
        assert (await rig.ask(offer)).json()["body"] == ASK


async def test_trace_headers_are_passed_on(rig):
    await rig.route_to(echo)
    trace = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b", "baggage": "c=d"}
    assert trace.items() <= (await rig.ask(trace)).json()["headers"].items()


async def test_requests_are_held_at_zero_replicas_up_to_the_bound(rig):
    await rig.route_to()
    held = [rig.ask(), rig.ask()]
    metrics = await rig.until(waiting=2)
    assert len(list(text_string_to_metric_families(metrics))) == 9
    refused = await rig.ask()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    await rig.route_to(echo)
    assert [(await task).status_code for task in held] == [200, 200]


async def test_a_failed_load_fails_the_waiting_with_its_cause(rig):
    await rig.route_to()
    held = rig.ask()
    await rig.until(waiting=1)
    await rig.route_to(failure="bucket b does not exist")
    assert (await held).status_code == 503
    assert "bucket b does not exist" in (await held).json()["error"]["message"]


async def test_a_request_past_its_timeout_gets_504(rig):
    await rig.route_to(timeout_s=0.05)
    assert (await rig.ask()).status_code == 504
    await rig.until(waiting=0, completions=0)


async def test_a_client_that_leaves_the_queue_frees_its_place(rig):
    await rig.route_to()
    held = rig.ask()
    await rig.until(waiting=1)
    held.cancel()
    await rig.until(waiting=0)


async def test_a_stream_is_relayed_as_it_comes_and_a_hang_up_is_passed_on(rig):
    hung_up = asyncio.Event()

    async def one_event(request):
        try:
            await begin_stream(request, b"data: 1\n\n")
            await asyncio.Future()
        finally:
            hung_up.set()

    await rig.route_to(one_event)
    async with rig.http.stream("POST", "/v1/completions", json=ASK) as response:
        assert await anext(response.aiter_bytes()) == b"data: 1\n\n"
    await hung_up.wait()
    await rig.until(running=0)


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b"\xff", 400),
        ("POST", "/v1/completions", b"[" * 100_000, 400),
        ("POST", "/v1/completions", b"{}", 400),
        ("POST", "/v1/completions", b'{"model": ["demo"]}', 400),
        ("POST", "/v1/completions", b'{"model": "absent"}', 404),
        ("POST", "/v1/completions", b'{"model": "demo", "a": %b}' % (b"[" * 64 + b"]" * 64), 400),
        ("POST", "/v1/completions", b'{"model": "demo", "n": 129}', 400),
        ("POST", "/v1/completions", b'{"model": "demo", "n": "1000000"}', 400),
        (
            "POST",
            "/v1/completions",
            b'{"model": "demo", "n": 128, "prompt": [%b""]}' % (b'"",' * 8),
            400,
        ),
        ("POST", "/v1/completions", b'{"model": "demo", "a": [%b0]}' % (b"{}," * 200_000), 400),
        ("GET", "/v1/completions", b"", 405),
        ("POST", "/sleep", b'{"model": "demo"}', 404),
        ("GET", "/metrics", b"", 404),
        ("GET", "/status", b"", 404),
    ],
    ids=range(16),
)
async def test_bad_requests_get_openai_errors_and_count_as_no_load(rig, method, path, body, status):
    await rig.route_to(echo)
    response = await rig.http.request(method, path, content=body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    await rig.until(arrivals=0)


async def test_a_body_past_the_limit_is_refused_before_it_is_sent(rig):
    await rig.route_to(echo)

    async def never():
        yield b"{"
        await asyncio.Future()

    headers = {"content-length": str(MAX_BODY_BYTES + 1)}
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{rig.url}/v1/completions", data=never(), headers=headers) as response,
    ):
        assert response.status == 413
