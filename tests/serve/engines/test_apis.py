"""Tests tools, schemas, Anthropic's messages and the tokenizer's routes, with the real clients."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel
from transformers import AutoTokenizer

from serve.protocol import DELIVERED_FIELD, RESUMABLE_HEADER
from tests.testbed.models import save_scripted
from tests.testbed.product import QUICK, events, replica

pytestmark = pytest.mark.heavy
SCRIPTS = {
    "?": [
        "Looking.",
        "<tool_call>",
        '{"name": "weather", "argu',
        'ments": {"city": "Troms\\u00f8"}}</tool',
        '_call>\n<tool_call>{"name": "clock"}</tool_call>\n',
    ],
    "!": ["It_is", "_sunny", "_today"],
    "%": ['<tool_call>{"name": oops}', "</tool_call>Sorry"],
}
ASK = [{"role": "user", "content": "Weather?"}]
TELL = [{"role": "user", "content": "Speak!"}]
CALLS = [("weather", {"city": "Tromsø"}), ("clock", {})]
USE = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
CORS = ["--allowed-origins=[]", "--allowed-methods=[]", "--allowed-headers=[]"]


class Place(BaseModel, extra="forbid"):
    city: Literal["Oslo", "水車"]


class Trip(BaseModel, extra="forbid"):
    to: Place  # which makes a `$ref`
    by_train: bool


SCHEMAS = {"weather": Place.model_json_schema(), "book": Trip.model_json_schema()}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
CLAUDE_TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("scripted"), SCRIPTS)


def with_anthropic(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        server.messages = client.messages
        yield server


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--enforce-eager", *CORS]
    with replica(folder, "--engine=transformers", "--", *flags) as server:
        yield from with_anthropic(server)


@pytest.fixture(scope="module")
def synthetic():
    with replica("none", "--engine=synthetic", "--", QUICK, "--max-model-len=2048") as server:
        yield from with_anthropic(server)


@pytest.fixture(params=["server", "synthetic"])
def either(request):
    return request.getfixturevalue(request.param)


def chat(server, messages, stream=False, **fields):
    """Returns the only choice, which the client puts together if it is streamed."""
    fields = {"model": "demo", "messages": messages, "max_tokens": 200} | fields
    if not stream:
        return server.openai.chat.completions.create(**fields).choices[0]
    with server.openai.chat.completions.stream(**fields) as chunks:
        return chunks.until_done().current_completion_snapshot.choices[0]


def message(server, messages, stream=False, **fields):
    fields = {"model": "demo", "messages": messages, "max_tokens": 200} | fields
    if not stream:
        return server.messages.create(**fields)
    with server.messages.stream(**fields) as chunks:
        return chunks.get_final_message()


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


def test_only_flags_without_effect_are_reported(server):
    notes = server.http.get("/status").json()["notes"]
    assert notes == ["the transformers engine ignores --enforce-eager"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_calls_tools_and_reads_their_results(server, stream):
    choice = chat(server, ASK, stream, tools=TOOLS)
    assert (choice.message.content, calls_of(choice)) == ("Looking.", CALLS)
    assert choice.finish_reason == "tool_calls"
    first, second = (call.id for call in choice.message.tool_calls)
    assert first != second

    result = {"role": "tool", "tool_call_id": first, "content": "Sun!"}
    history = [*ASK, choice.message.model_dump() | {"content": None}, result]
    answer = chat(server, history, stream, tools=TOOLS)
    assert (answer.message.content, answer.finish_reason) == ("It_is_sunny_today", "stop")
    tokens = server.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert '"arguments": {"city": "Tromsø"}}</tool_call>' in prompt
    assert "<s>tool\nSun!</s>" in prompt


def test_calls_can_be_limited_to_one_or_to_none(server):
    assert calls_of(chat(server, ASK, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
    choice = chat(server, ASK, tools=TOOLS, tool_choice="none")
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_malformed_or_cut_short_is_content(server, stream):
    malformed = chat(server, [{"role": "user", "content": "%"}], stream, tools=TOOLS)
    assert (malformed.message.content, malformed.finish_reason) == ("".join(SCRIPTS["%"]), "stop")
    cut = chat(server, ASK, stream, tools=TOOLS, max_tokens=3)
    assert (cut.message.content, cut.finish_reason) == ("".join(SCRIPTS["?"][:3]), "length")
    assert not malformed.message.tool_calls and not cut.message.tool_calls


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_matches_its_function_s_schema(server, stream):
    named = {"type": "function", "function": {"name": "book"}}
    choice = chat(server, TELL, stream, tools=TOOLS, tool_choice=named)
    ((name, arguments),) = calls_of(choice)
    assert (name, choice.finish_reason) == ("book", "stop")
    Trip.model_validate(arguments)

    required = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 1000}
    choices = [chat(server, TELL, stream, seed=seed, **required) for seed in range(3)]
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}
    calls = [call for choice in choices for call in calls_of(choice)]
    assert {name for name, _ in calls} == {"weather", "book"}
    for name, arguments in calls:
        (Trip if name == "book" else Place).model_validate(arguments)


def test_every_choice_matches_the_response_format(server):
    answer = server.openai.chat.completions.parse(
        model="demo",
        messages=TELL,
        response_format=Trip,
        n=6,
        seed=1,
        extra_body={"min_tokens": 99},
    )
    assert len({choice.message.parsed.model_dump_json() for choice in answer.choices}) > 1
    closes = {str(server.http.post("/tokenize", json={"prompt": "}"}).json()["tokens"][0]): 50}
    any_object = {"response_format": {"type": "json_object"}, "logit_bias": closes}
    assert isinstance(json.loads(chat(server, TELL, **any_object).message.content), dict)
    endless = {"structured_outputs": {"json": '{"const": 7}'}, "ignore_eos": True}
    choice = chat(server, TELL, max_tokens=5, extra_body=endless)
    assert (choice.message.content, choice.finish_reason) == ("7", "length")


def ref_chain(length):
    """Returns a schema that nests so deep, which at 2,000 would overflow llguidance's stack."""
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_the_deepest_schema_within_the_limit_compiles(server):
    outputs = {"structured_outputs": {"json": ref_chain(248)}}
    assert chat(server, TELL, max_tokens=1, extra_body=outputs).finish_reason == "length"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "wheel"}, "wheel"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#"}, "no JSON matches it"),
        ({"enum": list(range(100_000))}, "256 KiB"),
        ({"required": [str(n) for n in range(501)]}, "500 objects or properties"),
        ({"type": "array", "minItems": 10_001}, "minItems"),
        (ref_chain(2000), "500 objects or properties"),
    ],
)
def test_an_unusable_schema_is_a_400_that_names_the_cause(server, schema, cause):
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    body = {"messages": TELL, "stream": True, "response_format": wanted}
    response = server.http.post("/v1/chat/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "response_format")
    assert cause in error["message"]


def test_a_constrained_stream_resumes_with_the_same_text_and_usage(server):
    body = {"messages": TELL, "stream": True, "seed": 3}
    body["structured_outputs"] = {"json": SCHEMAS["book"]}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}

    def stream(mode, **fields):
        response = server.http.post(
            "/v1/chat/completions", json=body | fields, headers={RESUMABLE_HEADER: mode}
        )
        assert RESUMABLE_HEADER in response.headers
        return [(event["choices"], event["usage"]) for event in list(events(response))[:-1]]

    whole = stream("1")
    sent = [choice for (choice,), _ in whole[:9]]
    delivered = {
        "text": "".join(choice["delta"]["content"] for choice in sent),
        "token_ids": [token for choice in sent for token in choice["token_ids"]],
        "prompt_token_ids": [],
    }
    assert stream("continue", **{DELIVERED_FIELD: delivered}) == whole[9:]


@pytest.mark.parametrize(
    ("path", "fields"), [("/v1/messages", {}), ("/v1/chat/completions", {"tools": TOOLS})]
)
def test_messages_and_tool_calls_are_not_marked_resumable(server, path, fields):
    body = {"messages": ASK, "max_tokens": 9, "stream": True} | fields
    response = server.http.post(path, json=body, headers={RESUMABLE_HEADER: "1"})
    assert response.status_code == 200
    assert RESUMABLE_HEADER not in response.headers


def test_usage_counts_a_prefix_that_a_running_request_has_computed(server):
    body = {"model": "demo", "messages": TELL, "max_tokens": 1}
    endless = body | {"max_tokens": 65000, "stream": True, "logit_bias": {"70": 100}}
    alone = server.openai.chat.completions.create(**body).usage
    assert alone.prompt_tokens_details.cached_tokens == 0
    with server.openai.chat.completions.create(**endless):
        shared = server.openai.chat.completions.create(**body).usage
        usage = server.messages.create(**body).usage
        salted = server.messages.create(**body, extra_body={"cache_salt": "mine"}).usage
    assert shared.prompt_tokens_details.cached_tokens == alone.prompt_tokens - 1
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, alone.prompt_tokens - 1)
    assert (salted.input_tokens, salted.cache_read_input_tokens) == (alone.prompt_tokens, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_messages_use_tools_and_say_why_they_stop(server, stream):
    answer = message(server, ASK, stream, tools=CLAUDE_TOOLS)
    text, *uses = answer.content
    assert (text.text, [(use.name, use.input) for use in uses]) == ("Looking.", CALLS)
    assert (answer.stop_reason, answer.usage.output_tokens) == ("tool_use", 6)

    result = {"type": "tool_result", "tool_use_id": uses[0].id, "content": "Sun!"}
    history = [*ASK, {"role": "assistant", "content": answer.content}]
    history.append({"role": "user", "content": [result]})
    answer = message(server, history, stream, tools=CLAUDE_TOOLS)
    assert (answer.content[0].text, answer.stop_reason) == ("It_is_sunny_today", "end_turn")
    answer = message(server, TELL, stream, stop_sequences=["never", "y_t"])
    assert answer.content[0].text == "It_is_sunn"
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "y_t")

    named = {"type": "tool", "name": "book"}
    answer = message(server, TELL, stream, tools=CLAUDE_TOOLS, tool_choice=named)
    assert answer.stop_reason == "tool_use"
    Trip.model_validate(answer.content[0].input)
    config = {"format": {"type": "json_schema", "schema": SCHEMAS["book"]}}
    Trip.model_validate_json(message(server, TELL, stream, output_config=config).content[0].text)


def test_a_message_is_the_same_chat_and_every_count_agrees(either):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    request = {"model": "demo", "messages": TELL, "system": system, "tools": CLAUDE_TOOLS}
    as_chat = {"messages": [{"role": "system", "content": "Be brief."}, *TELL], "tools": TOOLS}
    expected = either.openai.chat.completions.create(model="demo", max_tokens=2, **as_chat)
    count = expected.usage.prompt_tokens
    assert either.messages.count_tokens(**request).input_tokens == count
    assert either.http.post("/tokenize", json=as_chat).json()["count"] == count

    request |= {"max_tokens": 2, "metadata": {"user_id": "u"}}
    answer = either.messages.create(**request, extra_body={"context_management": {}})
    assert answer.content[0].text == expected.choices[0].message.content
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (count, 2)
    assert (answer.stop_reason, answer.model) == ("max_tokens", "demo")
    stream = list(either.messages.create(**request, stream=True))
    assert [event.type for event in stream] == [
        "message_start",
        "content_block_start",
        *["content_block_delta"] * 2,
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    assert (stream[0].message.usage.input_tokens, stream[-2].usage.output_tokens) == (count, 2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "vllm engine"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content[0].text"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "content": [USE] * 10_001}]}, "10,000 tool calls"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2048}, "2048 tokens"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tools": CLAUDE_TOOLS, "tool_choice": {"type": "tool", "name": "a"}}, "not in tools"),
    ],
)
def test_a_bad_message_gets_an_error_in_anthropic_s_shape(synthetic, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as raised:
        synthetic.messages.create(**{"model": "demo", "messages": ASK, "max_tokens": 1} | fields)
    assert raised.value.body["type"] == "error"
    assert cause in raised.value.body["error"]["message"]


def test_tokenize_agrees_with_the_tokenizer_and_detokenize_undoes_it(server, folder):
    text, tokenizer = "<s>水車 It_is", AutoTokenizer.from_pretrained(folder)
    answer = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    tokens, strings = tokenizer.encode(text), tokenizer.tokenize(text)
    assert answer == {"count": 9, "max_model_len": 65536, "tokens": tokens, "token_strs": strings}
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}


def test_the_tokenizer_s_routes_go_past_the_context_but_have_limits(either):
    assert either.http.post("/tokenize", json={"prompt": "a " * 70_000}).json()["count"] >= 70_000
    for path, body, status, cause in [
        ("/tokenize", {"prompt": "a" * (2 << 20)}, 400, "1 MiB"),
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "absent"}, 404, "absent"),
        ("/detokenize", {"tokens": [-1]}, 400, "vocabulary"),
        ("/detokenize", {"tokens": [1] * 300_001}, 400, "300,000"),
    ]:
        response = either.http.post(path, json=body)
        assert (response.status_code, cause in response.text) == (status, True), response.text


def test_other_routes_name_the_vllm_engine_whatever_their_body(either):
    paths = ["/v1/responses", "/v1/responses/resp_1/cancel", "/v2/embed", "/v1/rerank", "/score"]
    responses = [either.http.post(p, content=b"{") for p in [*paths, "/classify", "/pooling"]]
    responses.append(either.http.get("/v1/responses/resp_1"))
    responses.append(either.http.post("/v1/audio/transcriptions", files={"file": b"\xff"}))
    for response in responses:
        assert response.status_code == 400
        assert "vllm engine" in response.json()["error"]["message"]


def test_what_a_replica_cannot_do_names_what_can(server, synthetic):
    with pytest.raises(openai.BadRequestError, match="--task=embed"):
        server.openai.embeddings.create(model="demo", input="a")
    for fields in {"response_format": {"type": "json_object"}}, {"tool_choice": "required"}:
        with pytest.raises(openai.BadRequestError, match="transformers or the vllm engine"):
            chat(synthetic, ASK, tools=TOOLS, **fields)


def test_synthetic_embeddings_are_unit_vectors_that_depend_on_the_text(synthetic):
    answer = synthetic.openai.embeddings.create(model="demo", input=["a b", "c", "a b"])
    first, other, again = (item.embedding for item in answer.data)
    assert first == again != other
    assert (len(first), sum(value**2 for value in first)) == (384, pytest.approx(1))
    assert answer.usage.prompt_tokens == 5
