"""Tests API keys, priorities, and the checks of a request's body."""

import asyncio

import pytest
from aiohttp import web

from serve.protocol import DELIVERED_FIELD, ApiKey, token_digest
from tests.testbed.clock import wait_for
from tests.testbed.rig import COMPLETION, echo

KEYS = [ApiKey(digest=token_digest("plain")), ApiKey(digest=token_digest("vip"), priority="high")]


def bearer(key, priority=""):
    return {"authorization": f"Bearer {key}", "x-headrace-priority": priority}


@pytest.mark.parametrize(
    "headers", [{}, bearer("wrong"), bearer(KEYS[0].digest), {"authorization": "plain"}]
)
async def test_a_request_without_a_key_is_refused_and_is_no_load(rig, headers):
    await rig.route_to(keys=KEYS)
    response = await rig.ask(headers)
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert (await rig.http.get("/v1/models/demo", headers=headers)).status_code == 401
    assert (await rig.load()).arrivals == 0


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
    ("first", "second", "expected_order"),
    [
        (bearer("plain"), bearer("vip", "high"), ["second", "first"]),
        (bearer("vip"), bearer("plain", "high"), ["first", "second"]),
        (bearer("plain"), bearer("vip"), ["first", "second"]),
        (bearer("plain", "LOW"), bearer("plain"), ["second", "first"]),
    ],
)
async def test_a_priority_is_honoured_where_the_key_allows_it(rig, first, second, expected_order):
    order = []

    async def record_prompt(request):
        order.append((await request.json())["prompt"])
        return web.json_response({})

    await rig.route_to(keys=KEYS)
    pending = [rig.ask(first, prompt="first")]
    await rig.until(waiting=1)
    pending.append(rig.ask(second, prompt="second"))
    await rig.until(waiting=2)
    await rig.route_to(record_prompt, keys=KEYS, hard_limit=1)
    await asyncio.gather(*pending)
    assert order == expected_order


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
    statuses = sorted(response.status_code for response in await asyncio.gather(*flood))
    assert statuses == [200] + [429] * 19


async def test_each_key_s_prefix_cache_can_be_kept_apart_whatever_salt_a_client_sends(rig):
    async def salt(key, **fields):
        return (await rig.ask(bearer(key), **fields)).json()["body"]["cache_salt"]

    await rig.route_to(echo, keys=KEYS, cache_per_key=True)
    first = await salt("plain")
    assert await salt("plain") == first
    others = [
        await salt("vip"),
        await salt("vip", cache_salt=first),
        await salt("plain", cache_salt="x"),
    ]
    assert len({first, *others}) == 4


@pytest.mark.parametrize("host", ["gateway", "demo-predictor.default"])
@pytest.mark.parametrize("length", [b"content-length: 9000000", b"transfer-encoding: chunked"])
async def test_a_large_body_without_a_key_is_refused_before_it_is_sent(rig, host, length):
    await rig.route_to(keys=KEYS, host="demo-predictor")
    reader, writer = await rig.connect()
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nhost: %b\r\n%b\r\n\r\n" % (host.encode(), length)
    )
    assert (await wait_for(reader.readline(), "a status")).startswith(b"HTTP/1.1 401 ")


async def test_the_key_is_checked_before_the_body_s_limits_where_other_services_are_open(rig):
    await rig.publish(await rig.route(keys=KEYS), await rig.route(name="open"))
    assert (await rig.ask(prompt=[[]] * 300_000)).status_code == 401


async def test_what_only_an_operator_may_ask_never_reaches_an_engine(rig):
    await rig.route_to(echo, keys=KEYS)
    remote = {"remote_host": "elsewhere"}
    fields = {"kv_transfer_params": remote, "ec_transfer_params": remote, "watermarking": False}
    fields |= {DELIVERED_FIELD: {}, "vllm_xargs": {"kv_transfer_params": "x", "mine": 1}}
    for key, priority, kept in [
        ("plain", -1, 0),
        ("plain", "-1", 0),
        ("plain", 1, 1),
        ("vip", -1, 1),
    ]:
        received = (await rig.ask(bearer(key), priority=priority, **fields)).json()["body"]
        assert received == COMPLETION | {"vllm_xargs": {"mine": 1}} | (
            {"priority": priority} if kept else {}
        )


async def test_brackets_inside_a_string_are_text(rig):
    await rig.route_to(echo)
    prompt = '{"log": [[{"a": "\\"}]], ' * 100_000
    assert (await rig.ask(prompt=prompt)).json()["body"]["prompt"] == prompt


BAD_BODIES = [
    b"{",
    b"[]",
    b"\xff",
    b"[" * 100_000,
    b"{}",
    b'{"model": ["demo"]}',
    b'{"model": "demo", "a": %b}' % (b"[" * 64 + b"]" * 64),
    b'{"model": "demo", "n": 129}',
    b'{"model": "demo", "n": "1000000"}',
    b'{"model": "demo", "n": 128, "prompt": [%b""]}' % (b'"",' * 8),
    b'{"model": "demo", "a": [%b0]}' % (b"{}," * 200_000),
    b'{"model": "demo", "prompt": "\xff"}',
    b'{"model": "demo", "prompt": [%b""]}' % (b'"%b",' % (b"x" * 1000) * 1024),
    b'{"model": "demo"%b}' % b"".join(b', "%d": 0' % number for number in range(1000)),
]


async def test_bad_requests_get_openai_errors_and_count_as_no_load(rig):
    await rig.route_to(echo)
    for method, path, body, status in [
        *[("POST", "/v1/completions", body, 400) for body in BAD_BODIES],
        ("POST", "/v1/completions", b'{"model": "absent"}', 404),
        ("GET", "/v1/completions", b"", 405),
        ("POST", "/sleep", b'{"model": "demo"}', 404),
        ("GET", "/metrics", b"", 404),
        ("GET", "/load", b"", 404),
        ("GET", "/status", b"", 404),
    ]:
        response = await rig.http.request(method, path, content=body)
        assert response.status_code == status, (method, path, body[:80])
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert (await rig.load()).arrivals == 0
