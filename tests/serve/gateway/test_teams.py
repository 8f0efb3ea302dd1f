"""Tests keys' limits and the counting of their tokens, on one gateway."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from serve.gateway.metrics import MAX_KEY_LABELS
from serve.gateway.teams import FIRST_SHARE_WAIT_S
from serve.protocol import DELIVERED_FIELD, RESUMABLE_HEADER, Limits, UsageReply, UsageReport
from tests.serve.gateway.replicas import parse_event
from tests.serve.gateway.test_apis import MESSAGE_EVENTS, RESPONSE_EVENTS, key, named_events
from tests.testbed.rig import begin_stream, die, echo

TOKEN = {"authorization": "Bearer t", "connection": "close"}
SEARCH = {"x-api-key": "sk", "connection": "close"}  # a kept one would close after a clock's jump


def usage(completion_tokens, **more):
    return {"prompt_tokens": 10, "completion_tokens": completion_tokens, **more}


async def answer(request):
    return web.json_response({"usage": usage(90, prompt_tokens_details={"cached_tokens": 4})})


def streaming(resumable, stop_after=None, then=None):
    """Returns a replica that streams five tokens, and their usage where vLLM would."""

    async def handler(request):
        body = await request.json()
        options = body.get("stream_options") or {}
        delivered = len(body.get(DELIVERED_FIELD, {}).get("token_ids", []))
        chunks = []
        for token in range(delivered, 5):
            choice = {"text": "a", "finish_reason": "stop" if token == 4 else None}
            chunks.append({"id": "i", "created": 1, "choices": [choice | {"token_ids": [token]}]})
            if options.get("continuous_usage_stats"):
                chunks[-1]["usage"] = usage(token + 1)
        if options.get("include_usage"):
            chunks.append({"id": "i", "created": 1, "choices": [], "usage": usage(5)})
        sent = "".join(f"data: {d}\n\n" for d in [*map(json.dumps, chunks), "[DONE]"][:stop_after])
        headers = {RESUMABLE_HEADER: str(delivered)} if resumable else {}
        response = await begin_stream(request, sent.encode(), headers)
        if then:
            await then(request)
        return response

    return handler


async def counted(rig):
    """Returns the usage since the last call, as an autoscaler reads it and says it is stored."""
    await rig.until(running=0)
    url = f"{rig.admin_url}/usage"
    report = UsageReport.model_validate_json((await rig.http.get(url, headers=TOKEN)).content)
    reply = UsageReply(boot_id=report.boot_id, day=report.day, stored_batch=10**6, shares={})
    await rig.http.put(url, content=reply.model_dump_json(), headers=TOKEN)
    return [row[3:] for batch in report.batches for row in batch.rows]


async def limit_to(rig, *replicas, **limits):
    await rig.route_to(*replicas, keys=[key("sk", name="search", limits=Limits(**limits))])
    rig.clock.advance(FIRST_SHARE_WAIT_S)


@pytest.mark.parametrize("resumable", [True, False])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (None, ["absent"] * 5),
        ({"include_usage": False, "continuous_usage_stats": True}, ["absent"] * 5),
        ({"include_usage": True}, [*[None] * 5, usage(5)]),
        (
            {"include_usage": True, "continuous_usage_stats": True},
            [*map(usage, [1, 2, 3, 4, 5, 5])],
        ),
    ],
)
async def test_a_stream_is_counted_and_has_only_the_usage_that_was_asked_for(
    rig, resumable, options, expected
):
    await rig.route_to(streaming(resumable))
    text = (await rig.ask(stream=True, stream_options=options)).text
    *chunks, done = map(parse_event, text.split("\n\n")[:-1])
    assert ([chunk.get("usage", "absent") for chunk in chunks], done) == (expected, "[DONE]")
    assert await counted(rig) == [("", 1, 10, 0, 5)]


@pytest.mark.parametrize("resumable", [True, False])
async def test_a_stream_that_its_caller_leaves_is_counted_up_to_there(rig, resumable):
    await rig.route_to(streaming(resumable, stop_after=3, then=lambda _: asyncio.Future()))
    async with rig.stream() as lines:
        for _ in range(3):
            await anext(lines)
    with rig.clock.ticking():
        assert await counted(rig) == [("", 1, 10, 0, 3)]


@pytest.mark.parametrize("stream", [1, "true"])
async def test_a_stream_is_counted_however_it_is_asked_for(rig, stream):
    await rig.route_to(streaming(False))
    await rig.ask(stream=stream)
    assert await counted(rig) == [("", 1, 10, 0, 5)]


async def test_usage_that_a_server_sends_with_its_last_choice_still_reaches_the_caller(rig):
    async def with_last_choice(request):
        chunk = {"choices": [{"finish_reason": "stop"}], "usage": usage(5)}
        return await begin_stream(
            request, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()
        )

    await rig.route_to(with_last_choice)
    text = (await rig.ask(stream=True, stream_options={"include_usage": True})).text
    assert parse_event(text.split("\n\n")[-3])["usage"] == usage(5)


async def test_a_resumed_stream_and_a_retried_request_are_counted_once_and_an_error_not(rig):
    await rig.route_to(streaming(True, stop_after=3, then=die), streaming(True))
    assert (await rig.ask(stream=True)).text.count('"text":"a"') == 5
    assert await counted(rig) == [("", 1, 10, 0, 5)]
    await rig.route_to(die, answer)
    assert (await rig.ask()).is_success
    assert (await rig.ask(n=0)).status_code == 400
    assert await counted(rig) == [("", 1, 10, 4, 90)]


@pytest.mark.parametrize(
    ("path", "events"), [("/v1/messages", MESSAGE_EVENTS), ("/v1/responses", RESPONSE_EVENTS)]
)
async def test_other_apis_are_counted_by_their_own_usage(rig, path, events):
    await rig.route_to(named_events(events))
    await rig.ask(path=path, stream=True)
    assert await counted(rig) == [("", 1, 7, 0, 2)]


async def test_usage_needs_the_token_and_its_metric_has_bounded_labels(rig):
    names = [f'"{number}"' for number in range(MAX_KEY_LABELS + 2)]
    await rig.route_to(answer, keys=[key(name, name=name) for name in names])
    for name in names:
        await rig.ask({"x-api-key": name})
    assert (await rig.http.get(f"{rig.admin_url}/usage")).status_code == 401
    lines = (await rig.admin_get("/metrics")).text.splitlines()
    prompts = [line for line in lines if 'type="prompt"' in line]
    assert len(prompts) == MAX_KEY_LABELS + 1
    assert 'key="(other keys)"' in prompts[-1] and prompts[-1].endswith(" 20.0")
    assert len(await counted(rig)) == len(names)


async def test_past_its_rpm_a_request_gets_429_in_its_api_s_form_and_is_no_load(rig):
    await limit_to(rig, answer, rpm=2)
    first, _ = await rig.ask(SEARCH), await rig.ask(SEARCH)
    assert first.headers["x-ratelimit-remaining-requests"] == "1"
    rig.clock.advance(20)
    refused = await rig.ask(SEARCH, "/v1/messages")
    assert (refused.status_code, refused.json()["type"]) == (429, "error")
    expected = {"retry-after": "40", "x-ratelimit-limit-requests": "2"}
    expected |= {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "40s"}
    assert expected.items() <= dict(refused.headers).items()
    assert (await rig.load()).arrivals == 2
    rig.clock.advance(40.1)
    assert (await rig.ask(SEARCH)).is_success


async def test_tokens_are_reserved_first_and_settled_on_the_real_usage(rig):
    await limit_to(rig, tpm=1000)
    waiting = rig.ask(SEARCH, max_tokens=600)
    await rig.until(waiting=1)
    assert (await rig.ask(SEARCH, max_tokens=600)).json()["error"]["code"] == "rate_limit_exceeded"
    assert "lower max_tokens" in (await rig.ask(SEARCH, max_tokens=600, n=2)).text
    for fields in ({"max_tokens": 1200.0}, {"max_tokens": 400, "prompt": ["a", "b", "c"]}):
        assert "may generate 1,200 tokens" in (await rig.ask(SEARCH, **fields)).text
    await limit_to(rig, answer, tpm=1000)
    await waiting
    statuses = [(await rig.ask(SEARCH, max_tokens=600)).status_code for _ in range(4)]
    assert statuses == [200, 200, 200, 429]  # each has used 100


async def test_an_image_is_not_reserved_for_by_its_bytes(rig):
    await limit_to(rig, answer, tpm=5000)
    image = {"image_url": {"url": "data:image/png;base64," + "A" * 100_000}}
    for _ in range(2):
        assert (await rig.ask(SEARCH, messages=[{"content": [image]}])).is_success


async def test_a_spent_day_tells_the_client_not_to_retry_before_midnight(rig, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 20_000.5 * 86_400)
    await limit_to(rig, answer, daily_tokens=100)
    assert (await rig.ask(SEARCH)).is_success
    refused = await rig.ask(SEARCH)
    assert refused.json()["error"]["code"] == "insufficient_quota"
    assert (refused.headers["retry-after"], refused.headers["x-should-retry"]) == ("43200", "false")


async def test_a_limit_holds_across_its_namespace_and_no_other(rig):
    limited, plain = key("sk", name="search", limits=Limits(concurrency=1)), key("sk")
    elsewhere = await rig.route(echo, name="far", keys=[limited])
    await rig.publish(
        await rig.route(keys=[limited]),
        await rig.route(echo, name="near", keys=[plain]),
        elsewhere.model_copy(update={"namespace": "other"}),
    )
    rig.clock.advance(FIRST_SHARE_WAIT_S)
    waiting = rig.ask(SEARCH)
    await rig.until(waiting=1)
    assert (await rig.ask(SEARCH, model="near")).status_code == 429
    assert (await rig.ask(SEARCH, model="far")).status_code == 200
    await rig.publish()
    assert (await waiting).status_code == 503


async def test_an_expired_key_is_refused_and_sees_no_model(rig):
    await rig.route_to(echo, keys=[key("sk", expires_s=1), key("later", expires_s=4e9)])
    assert "has expired" in (await rig.ask(SEARCH)).json()["error"]["message"]
    assert (await rig.http.get("/v1/models", headers=SEARCH)).json()["data"] == []
    assert (await rig.ask({"x-api-key": "later"})).is_success


async def test_of_several_services_with_one_name_a_key_finds_its_own(rig):
    async def route(namespace, keys):
        async def say_namespace(request):
            return web.Response(text=namespace)

        made = await rig.route(say_namespace, keys=keys and list(map(key, keys)))
        return made.model_copy(update={"namespace": namespace})

    await rig.publish(
        await route("open", None),
        await route("search", ["a", "both"]),
        await route("support", ["b", "both", "EMPTY"]),
    )
    found = [(await rig.ask({"x-api-key": k})).text for k in ("a", "b", "both", "EMPTY", "wrong")]
    assert found == ["search", "support", "search", "open", "open"]
    listed = (await rig.http.get("/v1/models", headers={"x-api-key": "b"})).json()["data"]
    assert [card["id"] for card in listed] == ["open/demo", "demo"]
