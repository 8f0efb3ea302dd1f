"""Keys, priorities, and clients that flood, dawdle or wait long."""

import asyncio
from contextlib import suppress

import pytest
from aiohttp import web

from serve.api import request_context as ctx
from serve.gateway import connection, proxy
from serve.protocol import ApiKey, token_digest
from tests.testbed.product import events
from tests.testbed.rig import ASK, begin_stream, echo

KEYS = [ApiKey(digest=token_digest("plain")), ApiKey(digest=token_digest("vip"), priority="high")]


def bearer(key, priority=""):
    return {"authorization": f"Bearer {key}", "x-headrace-priority": priority}


@pytest.mark.parametrize(
    "offered", [{}, bearer("wrong"), bearer(KEYS[0].digest), {"authorization": "plain"}]
)
async def test_a_request_without_a_key_is_refused_and_is_no_load(rig, offered):
    await rig.route_to(keys=KEYS)
    response = await rig.ask(offered)
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert (await rig.http.get("/v1/models/demo", headers=offered)).status_code == 401
    await rig.until(arrivals=0)


async def test_keys_rotate_and_no_keys_shut_everyone_out(rig):
    for keys, statuses in [(KEYS[:1], [200, 401]), (KEYS[1:], [401, 200]), ([], [401, 401])]:
        await rig.route_to(echo, keys=keys)
        assert [(await rig.ask(bearer(key))).status_code for key in ("plain", "vip")] == statuses


async def test_models_are_listed_by_what_the_key_may_use(rig):
    services = {"open": None, "both": KEYS, "few": KEYS[1:]}
    await rig.publish(*[await rig.route(name=name, keys=keys) for name, keys in services.items()])
    for key, names in [("x", ["open"]), ("plain", ["open", "both"]), ("vip", list(services))]:
        listing = (await rig.http.get("/v1/models", headers=bearer(key))).json()
        assert [model["id"] for model in listing["data"]] == names


@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [
        (("plain", ""), ("vip", "high"), True),
        (("vip", ""), ("plain", "high"), False),
        (("plain", ""), ("vip", ""), False),
        (("plain", "LOW"), ("plain", ""), True),
    ],
)
async def test_a_priority_is_honoured_where_the_key_allows_it(rig, first, second, passes):
    served = []

    async def note(request):
        served.append((await request.json())["prompt"])
        return web.json_response({})

    await rig.route_to(keys=KEYS)
    held = []
    for place, caller in enumerate((first, second)):
        held.append(rig.ask(bearer(*caller), prompt=place))
        await rig.until(waiting=place + 1)
    await rig.route_to(note, keys=KEYS, hard_limit=1)
    await asyncio.gather(*held)
    assert served == ([1, 0] if passes else [0, 1])


async def test_a_flood_shuts_out_neither_another_key_nor_another_service(rig):
    other = await rig.route(echo, name="other")
    await rig.publish(await rig.route(keys=KEYS), other)
    flood = [rig.ask(bearer("plain")) for _ in range(20)]
    await rig.until(refusals=18)
    assert (await rig.ask(model="other")).status_code == 200
    late = rig.ask(bearer("vip"))
    await rig.until(refusals=19)
    await rig.publish(await rig.route(echo, keys=KEYS), other)
    assert (await late).status_code == 200
    assert sorted(r.status_code for r in await asyncio.gather(*flood)) == [200] + [429] * 19


async def refuse(request):
    return web.json_response({"error": {"message": "too long", "param": "prompt"}}, status=400)


async def test_an_error_found_while_a_stream_is_held_keeps_its_status(rig):
    await rig.route_to()
    held = rig.ask(stream=True)
    await rig.until(waiting=1)
    await rig.route_to(refuse)
    assert (await held).status_code == 400


@pytest.mark.parametrize("good", [True, False])
async def test_a_stream_held_for_long_shows_signs_of_life(rig, monkeypatch, good):
    async def answer(request):
        return await begin_stream(request, b"data: [DONE]\n\n")

    monkeypatch.setattr(proxy, "FIRST_SIGN_OF_LIFE_S", 0)
    monkeypatch.setattr(proxy, "SIGN_OF_LIFE_EVERY_S", 0.01)
    await rig.route_to()
    async with rig.http.stream("POST", "/v1/completions", json=ASK | {"stream": True}) as response:
        lines = response.aiter_lines()
        assert [(await anext(lines))[:1] for _ in range(4)] == [":", "", ":", ""]
        await rig.route_to(answer if good else refuse)
        (last,) = [line async for line in lines if line.startswith("data:")]
    assert last == "data: [DONE]" if good else '"message":"too long"' in last
    await rig.until(running=0, completions=int(good))


async def test_a_stream_past_its_timeout_ends_with_an_error_event(rig):
    async def stall(request):
        await begin_stream(request, b"data: {}\n\n")
        await asyncio.Future()

    await rig.route_to(stall, timeout_s=0.3)
    response = await rig.ask(stream=True)
    last = list(events(response))[-1] if response.is_success else response.json()
    assert last["error"]["type"] == "timeout_error"


HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 17\r\n\r\n"
REQUEST = HEAD + b'{"model": "demo"}'


async def connect(rig):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.http.base_url.port)
    rig.stack.callback(writer.close)
    return reader, writer


async def test_a_reader_that_stalls_is_pushed_back_on_and_then_dropped(rig, monkeypatch):
    written, hung_up = [], asyncio.Event()

    async def endless(request):
        response = await begin_stream(request, b"")
        try:
            while True:
                await response.write(b"data: %b\n\n" % (b"x" * 65536))
                written.append(65536)
        finally:
            hung_up.set()

    monkeypatch.setattr(connection, "STALLED_READER_S", 0.3)
    await rig.route_to(endless)
    (await connect(rig))[1].write(REQUEST)
    await hung_up.wait()
    assert sum(written) < 48 << 20  # what the kernel's buffers may hold
    await rig.until(running=0)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (HEAD[:30], b""),
        (b"\r\n", b""),
        (HEAD + b"{", b" 408 "),
        (HEAD[:-2] + b"x: " + b"y" * 70_000, b" 400 "),
    ],
    ids=["head", "blank", "body", "huge head"],
)
async def test_a_request_that_never_arrives_whole_is_ended(rig, monkeypatch, sent, answer):
    monkeypatch.setattr(connection, "HEAD_TIMEOUT_S", 60 if answer else 0.05)
    monkeypatch.setattr(ctx, "UPLOAD_TIMEOUT_S", 0.05)
    await rig.route_to(echo)
    reader, writer = await connect(rig)
    writer.write(sent)
    assert answer in (await reader.read())[:20]
    await rig.until(arrivals=0)


async def test_large_uploads_are_bounded_together_and_small_requests_pass(rig, monkeypatch):
    monkeypatch.setattr(ctx, "MAX_UPLOADING_BYTES", 0)
    await rig.route_to(echo)
    reader, writer = await connect(rig)
    writer.write(HEAD.replace(b"17", b"900000") + b" " * 800_000)
    assert b" 429 " in await reader.readline()
    assert (await rig.ask()).status_code == 200


async def test_a_gateway_that_stops_answers_a_request_that_was_on_its_way(rig, monkeypatch):
    monkeypatch.setattr(connection, "_LAST_REQUEST_S", 60)
    await rig.route_to(echo)
    reader, writer = await connect(rig)
    writer.write(REQUEST)
    await reader.readuntil(b"}}")
    rig.stop.set()
    with suppress(ConnectionError):
        while True:
            (await connect(rig))[1].close()
            await asyncio.sleep(0.01)
    writer.write(REQUEST)
    answer = await reader.read()
    assert b" 200 " in answer and b"connection: close" in answer
