"""Tests request parameters on the transformers engine, over HTTP."""

import json
import math

import pytest

from tests.testbed.models import save_tiny
from tests.testbed.product import events, headrace, replica

pytestmark = pytest.mark.heavy
HELLO = [{"role": "user", "content": "Say hello."}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.fixture(scope="module")
def server(real_model):
    with replica(real_model, "--engine=transformers") as server:
        yield server


def chat(server, **fields):
    return server.http.post(
        "/v1/chat/completions", json={"messages": HELLO, "max_tokens": 8} | fields
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"structured_outputs": {"regex": "a+"}}, "structured_outputs.regex"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "function", "content": "4"}]}, "messages[0].role"),
        ({"guided_regex": "a+"}, "guided_regex"),
    ],
)
def test_unsupported_parameters_are_rejected_by_name(server, fields, param):
    response = chat(server, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert param in error["message"] and "vllm engine" in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -1},
        {"top_p": 0},
        {"n": 1000},
        {"max_tokens": 0},
        {"stop": [""]},
        {"messages": []},
        {"logit_bias": {"999999999": 1}},
        {"top_logprobs": 2},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {}}},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    ],
)
def test_bad_values_are_rejected_by_name(server, fields):
    response = chat(server, **fields)
    assert response.status_code == 400
    (name,) = fields
    assert response.json()["error"]["param"].startswith(name)


def test_fields_that_ask_for_nothing_are_accepted(server):
    no_op_fields = {"tools": [], "response_format": {"type": "text"}, "user": "u", "stop": None}
    assert chat(server, **no_op_fields).status_code == 200


def test_a_real_vocabulary_keeps_to_a_schema(server):
    properties = {"city": {"type": "string", "maxLength": 20}, "is_large": {"type": "boolean"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    answer = chat(
        server,
        messages=[{"role": "user", "content": "Name the capital of France, in JSON."}],
        structured_outputs={"json": schema | {"type": "object"}},
        temperature=0,
        max_tokens=40,
    )
    assert json.loads(answer.json()["choices"][0]["message"]["content"])["city"] == "Paris"


def test_n_choices_differ_and_a_seed_repeats_them(server):
    first, again = (chat(server, n=3, seed=7, temperature=1.5).json() for _ in range(2))
    assert first["choices"] == again["choices"]
    assert [choice["index"] for choice in first["choices"]] == [0, 1, 2]
    assert len({choice["message"]["content"] for choice in first["choices"]}) == 3
    assert first["usage"]["prompt_tokens"] == chat(server).json()["usage"]["prompt_tokens"]


def test_logprob_bytes_join_to_the_text_even_when_tokens_split_characters(server):
    request = {
        "messages": [{"role": "user", "content": "Repeat: 🦀🦀🦀 水車水車"}],
        "max_tokens": 24,
    }
    request |= {"temperature": 0, "logprobs": True, "top_logprobs": 3}
    choice = chat(server, **request).json()["choices"][0]
    text, entries = choice["message"]["content"], choice["logprobs"]["content"]
    joined = b"".join(bytes(entry["bytes"]) for entry in entries).removesuffix(b"<|im_end|>")
    assert joined.decode(errors="ignore") == text
    for entry in entries:
        assert entry["top_logprobs"][0]["logprob"] == entry["logprob"]
        assert 0 < sum(math.exp(top["logprob"]) for top in entry["top_logprobs"]) <= 1.001
    chunks = [
        e["choices"][0] for e in events(chat(server, stream=True, **request)) if e != "[DONE]"
    ]
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == text
    assert sum(len(chunk["logprobs"]["content"]) for chunk in chunks) == len(entries)


def test_completions_take_several_prompts_token_ids_echo_and_logprobs(server):
    def complete(**fields):
        return server.openai.completions.create(model="demo", temperature=0, max_tokens=3, **fields)

    both = complete(prompt=["1, 2, 3,", "a, b, c,"], echo=True)
    assert both.choices[0].text == "1, 2, 3, 4,"
    assert both.choices[1].text.startswith("a, b, c, d")
    assert both.usage.completion_tokens == 6
    assert complete(prompt=[504, 3575]).usage.prompt_tokens == 2
    choice = complete(prompt="1, 2, 3,", logprobs=2).choices[0]
    assert choice.logprobs.tokens == [" ", "4", ","]
    assert choice.logprobs.text_offset == [0, 1, 2]


def test_a_base_model_points_to_completions(tmp_path):
    with replica(save_tiny(tmp_path, chat=False), "--engine=transformers") as server:
        response = chat(server)
        assert response.status_code == 400
        assert "/v1/completions" in response.json()["error"]["message"]
        assert server.http.get("/status").json()["chat"] is False
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


def test_damaged_weights_give_one_message(tmp_path):
    (save_tiny(tmp_path) / "model.safetensors").write_bytes(b"not tensors")
    result = headrace("serve", tmp_path, "--port=0", "--engine=transformers")
    assert result.returncode == 1
    assert "error: the model cannot be loaded: SafetensorError" in result.stderr
