"""A real gateway between scripted replicas and a scripted autoscaler, on real sockets."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from prometheus_client.parser import text_string_to_metric_families

from autoscaler.routes import RouteBoard
from serve.exchange import MAX_BODY_BYTES
from serve.gateway.run import run_gateway
from serve.server import listen, url_of
from serve.wire import REFUSED_HEADER, Endpoint, LoadReport, Route

ASK = {"model": "demo", "prompt": "hello"}


class Rig:
    def __init__(self, stack):
        self.stack, self.board = stack, RouteBoard()

    async def start(self):
        async def routes(request):
            assert request.headers["authorization"] == "Bearer t"
            table = await self.board.other_than(request.query["after"], 0.1)
            return web.Response(text=table.model_dump_json()) if table else web.Response(status=204)

        self.autoscaler = await self.server(routes)
        public, admin, stop = listen("127.0.0.1", 0), listen("127.0.0.1", 0), asyncio.Event()
        self.url, self.admin_url = url_of(public), url_of(admin)
        settings = {"autoscaler_url": str(self.autoscaler.make_url("")), "token": "t"}
        gateway = asyncio.create_task(run_gateway(public, admin, stop, max_waiting=2, **settings))
        self.stack.push_async_callback(asyncio.wait_for, gateway, 60)
        self.stack.callback(stop.set)
        client = httpx.AsyncClient(base_url=self.url, timeout=60)
        self.http = await self.stack.enter_async_context(client)

    async def server(self, handler):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        return await self.stack.enter_async_context(Server(app))

    async def route_to(self, *handlers, **fields):
        urls = [
            h if isinstance(h, str) else str((await self.server(h)).make_url("")) for h in handlers
        ]
        endpoints = [Endpoint(id=url, url=url, revision="r", capacity=9) for url in urls]
        names = {"namespace": "default", "name": "demo", "served_name": "demo"}
        self.board.publish((Route(endpoints=endpoints, token="secret", **names, **fields),))
        while not (await self.http.get("/ready")).is_success:
            await asyncio.sleep(0.01)

    def ask(self, **fields):
        return asyncio.create_task(self.http.post("/v1/completions", json=ASK | fields))

    async def until(self, **expected):
        while True:
            text = (await self.http.get(f"{self.admin_url}/metrics")).text
            if (
                expected.items()
                <= LoadReport.from_text(text).services["default/demo"]._asdict().items()
            ):
                return text
            await asyncio.sleep(0.01)


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        await rig.start()
        yield rig


async def echo(request):
    return web.json_response({"body": await request.json(), "headers": dict(request.headers)})


async def die(request):
    request.transport.abort()
    return web.Response()


async def begin_stream(request, data):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(data)
    return response


async def test_it_is_unready_until_its_first_table_and_serves_on_from_the_last(rig):
    assert (await rig.http.get("/health")).status_code == 200
    assert (await rig.http.get("/ready")).status_code == 503
    assert (await rig.ask()).status_code == 503
    await rig.route_to(echo)
    await rig.autoscaler.close()
    assert (await rig.ask()).status_code == 200


async def test_the_replica_gets_its_token_and_served_name_and_not_the_caller_s_key(rig):
    await rig.route_to(echo)
    rig.http.headers.update({"authorization": "Bearer key", "x-headrace-token": "forged"})
    seen = (await rig.ask(model="default/demo")).json()
    assert seen["body"] == ASK
    assert seen["headers"]["x-headrace-token"] == "secret"
    assert "authorization" not in map(str.lower, seen["headers"])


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


async def test_a_stream_that_is_cut_ends_with_an_error_event(rig):
    async def cut(request):
        response = await begin_stream(request, b'data: 1\n\ndata: {"half')
        await relayed.wait()
        request.transport.abort()
        return response

    relayed = asyncio.Event()
    await rig.route_to(cut)
    async with rig.http.stream("POST", "/v1/completions", json=ASK) as response:
        lines = [relayed.set() or line async for line in response.aiter_lines() if line]
    assert lines[0] == "data: 1"
    assert lines[1].startswith('data: {"error":') and len(lines) == 2


async def test_refusals_and_dead_addresses_spend_no_retry(rig):
    refusals = [web.Response(status=429, headers={REFUSED_HEADER: "full"}) for _ in range(3)]

    async def reluctant(request):
        return refusals.pop() if refusals else await echo(request)

    await rig.route_to("http://127.0.0.1:1", reluctant)
    assert (await rig.ask()).status_code == 200
    assert not refusals


async def test_a_replica_that_dies_before_answering_costs_one_retry(rig):
    await rig.route_to(die, echo)
    assert (await rig.ask()).status_code == 200


async def test_a_request_that_kills_replicas_is_not_sent_to_all(rig):
    killed = []

    async def fragile(request):
        killed.append(request)
        return await die(request)

    await rig.route_to(*[fragile] * 5)
    assert (await rig.ask()).status_code == 502
    assert len(killed) == 2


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
        ("GET", "/v1/completions", b"", 405),
        ("POST", "/sleep", b'{"model": "demo"}', 404),
        ("GET", "/metrics", b"", 404),
        ("GET", "/status", b"", 404),
    ],
    ids=range(11),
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
