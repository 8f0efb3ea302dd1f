"""Tests each API through the gateway: its key, errors, last event, form and stored responses."""

import gzip
import json
import zlib

import anthropic
import openai
import pytest
from aiohttp import web

from serve.api.apis.anthropic import Messages
from serve.api.apis.api import MAX_BODY_BYTES
from serve.protocol import ApiKey, Cors, token_digest
from tests.testbed.clock import wait_for
from tests.testbed.rig import COMPLETION, begin_stream, die, echo

HELLO = {"model": "demo", "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
MESSAGE = {"id": "m", "role": "assistant", "content": [], "usage": {"input_tokens": 7}}
MESSAGE_EVENTS = [
    {"type": "message_start", "message": MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop"},
]
RESPONSE_EVENTS = [
    {"type": "response.created", "response": {"error": None, "usage": None}},
    {"type": "response.output_text.delta", "delta": 'event: response.completed "error"'},
    {"type": "response.completed", "response": {"usage": {"input_tokens": 7, "output_tokens": 2}}},
]


def key(text, **fields):
    return ApiKey(digest=token_digest(text), **fields)


def named_events(events):
    async def handler(request):
        text = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
        return await begin_stream(request, text.encode())

    return handler


async def read_message(rig, api_key="none"):
    async with (
        anthropic.AsyncAnthropic(base_url=rig.url, api_key=api_key, max_retries=0) as client,
        client.messages.stream(**HELLO) as stream,
    ):
        return await wait_for(stream.get_final_text(), "the message")


@pytest.mark.parametrize(
    "path",
    [
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/tokenize",
        "/detokenize",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/score",
        "/v1/score",
        "/classify",
        "/pooling",
        "/v2/embed",
        "/v1/embeddings/",
        "/openai/v1/responses",
    ],
)
async def test_a_listed_route_needs_the_key_and_takes_it_in_either_header(rig, path):
    await rig.route_to(echo, keys=[key("sk")])
    assert (await rig.ask(path=path)).status_code == 401
    both = {"authorization": "Bearer placeholder", "x-api-key": "sk", "anthropic-beta": "b"}
    seen = (await rig.ask(both, path)).json()["headers"]
    assert seen["anthropic-beta"] == "b"
    assert "sk" not in seen.values()


@pytest.mark.parametrize(
    "path",
    [
        "/sleep",
        "/collective_rpc",
        "/v1/load_lora_adapter",
        "/v1/responses/render",
        "/invocations",
        "/v1/responses/resp_1%2F..%2F..%2Fsleep",
        "/v1/messages/render",
        "/tokenize/../pause",
    ],
)
async def test_no_other_route_reaches_a_replica(rig, path):
    await rig.route_to(echo)
    assert (await rig.ask(path=path)).status_code == 404
    assert (await rig.load()).arrivals == 0


async def test_anthropic_s_client_gets_its_own_errors_and_its_stream(rig):
    await rig.route_to(named_events(MESSAGE_EVENTS), keys=[key("sk")])
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        await read_message(rig, "wrong")
    assert (refusal.value.body["type"], refusal.value.type) == ("error", "authentication_error")
    assert await read_message(rig, "sk") == "Hello"


async def test_a_message_that_stops_before_its_text_is_retried_and_after_it_is_an_error(rig):
    await rig.route_to(named_events(MESSAGE_EVENTS[:1]), named_events(MESSAGE_EVENTS))
    assert await read_message(rig) == "Hello"
    await rig.route_to(named_events(MESSAGE_EVENTS[:-1]))
    with pytest.raises(anthropic.APIStatusError, match="cannot be resumed"):
        await read_message(rig)


async def test_a_response_that_stops_before_its_text_is_retried_and_after_it_is_an_error(rig):
    async def read_types():
        async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="none") as client:
            stream = await client.responses.create(model="demo", input="Hi", stream=True)
            return [event.type async for event in stream]

    await rig.route_to(named_events(RESPONSE_EVENTS[:1]), named_events(RESPONSE_EVENTS))
    assert await wait_for(read_types(), "events") == [each["type"] for each in RESPONSE_EVENTS]
    await rig.route_to(named_events(RESPONSE_EVENTS[:-1]))
    with pytest.raises(openai.APIError, match="cannot be resumed"):
        await wait_for(read_types(), "an error")


def test_claude_code_s_billing_header_does_not_change_a_prefix():
    def hashes(header, system="Be brief. " * 200):
        blocks = [{"text": f"x-anthropic-billing-header: {header}"}, {"text": system}]
        return Messages().prefix_hashes(HELLO | {"system": blocks})

    assert len(hashes(1)) == 2
    assert hashes(1) == hashes(2) != hashes(1, "Be kind. " * 200)


def response_store():
    """Returns the handler of a replica that knows only the responses which it made itself."""
    ids = set()

    async def handler(request):
        body = await request.json() if request.path == "/v1/responses" else {}
        wanted = body.get("previous_response_id") if body else request.path.split("/")[3]
        if wanted and wanted not in ids:
            return web.Response(status=418)
        ids.add(body.get("request_id"))
        return web.json_response({"id": body.get("request_id"), "query": request.query_string})

    return handler


async def test_a_stored_response_is_found_at_its_replica_by_its_team_alone(rig):
    replicas = [await rig.endpoint(response_store()) for _ in range(3)]
    keys = [key("old", name="a"), key("new", name="a"), key("other", name="b")]
    await rig.route_to(*replicas, keys=keys)
    rig.http.headers["x-api-key"] = "old"
    made = (await rig.ask(path="/v1/responses")).json()["id"]
    path, rig.http.headers["x-api-key"] = f"/v1/responses/{made}", "new"
    for _ in range(3):
        assert (await rig.ask(path="/v1/responses", previous_response_id=made)).is_success
        assert (await rig.http.get(f"{path}?stream=false")).json()["query"] == "stream=false"
    assert (await rig.http.post(f"{path}/cancel")).is_success
    other = {"x-api-key": "other"}
    assert (await rig.http.get(path, headers=other)).status_code == 404
    assert (await rig.ask(other, "/v1/responses", previous_response_id=made)).status_code == 404
    assert (await rig.ask(other, "/v1/responses", request_id=made)).json()["id"] != made
    await rig.route_to(response_store(), keys=keys)
    assert "has gone" in (await rig.http.get(path)).json()["error"]["message"]


async def test_a_form_is_routed_by_its_model_and_fails_over(rig):
    async def transcribe(request):
        form = await request.post()
        return web.json_response({"text": f"{form['model']} {len(form['file'].file.read())}"})

    await rig.route_to(die, transcribe, served_name="whisper")
    audio = bytes(MAX_BODY_BYTES + 1)
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="none") as client:
        request = client.audio.transcriptions.create(model="default/demo", file=("a.wav", audio))
        assert (await wait_for(request, "the text")).text == f"whisper {len(audio)}"


@pytest.mark.parametrize(
    ("encoding", "content", "status"),
    [
        ("gzip", gzip.compress(json.dumps(COMPLETION).encode()), 200),
        ("deflate", zlib.compress(json.dumps(COMPLETION).encode()), 200),
        ("GZIP", gzip.compress(json.dumps(COMPLETION).encode() + b" " * (8 << 20)), 200),
        ("gzip", gzip.compress(json.dumps(COMPLETION).encode())[:-9], 400),
        ("gzip", b"{}", 400),
        ("gzip", gzip.compress(bytes(MAX_BODY_BYTES + 1), 1), 413),
        ("br", b"{}", 415),
    ],
    ids=range(7),
)
async def test_a_compressed_body_is_unpacked_within_the_limit(rig, encoding, content, status):
    await rig.route_to(echo)
    headers = {"content-encoding": encoding}
    response = await rig.http.post("/v1/completions", content=content, headers=headers)
    assert response.status_code == status
    assert status in (200, 413) or encoding in response.text


async def test_every_served_name_answers_and_its_card_keeps_the_length_at_zero(rig):
    await rig.route_to(echo, aliases=["legacy"], context_tokens=2048)
    for name in ("legacy", "default/demo/legacy"):
        assert (await rig.ask(model=name)).json()["body"]["model"] == "demo"
    newer = await rig.route(echo, name="legacy")
    await rig.publish(await rig.route(aliases=["legacy"]), newer)
    assert (await rig.ask(model="legacy")).json()["body"]["model"] == "legacy"
    await rig.route_to(aliases=["legacy"])
    cards = (await rig.http.get("/v1/models/")).json()["data"]
    assert [(c["id"], c["max_model_len"]) for c in cards] == [("demo", 2048), ("legacy", 2048)]


async def test_cors_follows_each_service_s_own_flags(rig):
    page = {"origin": "https://chat.example"}
    allowing = await rig.route(echo, cors=Cors((page["origin"],)), keys=[key("sk")])
    await rig.publish(allowing, await rig.route(echo, name="private"))
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    for origin, status in ((page, 200), ({"origin": "https://other.example"}, 400)):
        answer = await rig.http.options("/v1/completions", headers=preflight | origin)
        assert answer.status_code == status
    for headers in (page, page | {"x-api-key": "sk"}):  # a page can read its 401 too
        assert (await rig.ask(headers)).headers["access-control-allow-origin"] == page["origin"]
    assert "access-control-allow-origin" not in (await rig.ask(page, model="private")).headers
