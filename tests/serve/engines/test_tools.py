"""Tests how a model's format for tool calls is found, and how its answers are parsed."""

import random

import pytest

from serve.api.errors import ApiError
from serve.engines.native.model import ToolCall
from serve.engines.native.request import ChatRequest
from serve.engines.native.sequences import build_sequences
from serve.engines.transformers.load import ModelOptions, load_model
from serve.engines.transformers.tools import FreeCallParser, find_call_format
from tests.testbed.models import TOOL_TEMPLATE, byte_tokenizer

pytestmark = pytest.mark.heavy
HERMES = "<tool_call>{{ call.function | tojson }}</tool_call>"
LLAMA = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
OWN = "[{{ call.function.name }}]{{ call.function.arguments | tojson }}[end]"
OWN_FORMAT = {
    "open_pattern": r"\[(?P<name>\w+)\]",
    "close": "[end]",
    "content": "json",
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}


def parser_for(call_template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE.replace(HERMES, call_template)
    tokenizer.response_template = {"fields": {"tool_calls": OWN_FORMAT}}
    call_format = find_call_format(tokenizer, {tokenizer.eos_token_id})
    return lambda: FreeCallParser(call_format, [], several=True)


@pytest.mark.parametrize(
    ("call_template", "text"),
    [
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": {"b": "}"}}}\n</tool_call>\n'),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"a": {"b": "}"}}}'),
        (OWN, '[f]{"a": {"b": "}"}}[end]'),
    ],
)
def test_a_call_is_read_however_its_text_is_split(call_template, text):
    new_parser = parser_for(call_template)
    for cut in range(len(text) + 1):
        parser = new_parser()
        parts = parser.feed(text[:cut], False) + parser.feed(text[cut:], True)
        calls = [part for part in parts if not (isinstance(part, str) and part.isspace())]
        assert calls == [ToolCall("f", '{"a": {"b": "}"}}')]


@pytest.mark.parametrize("call_template", [HERMES, LLAMA])
def test_text_without_a_valid_call_loses_nothing(call_template):
    pieces = [
        "<tool_call>",
        "</tool_call>",
        "<tool",
        " ",
        "\n",
        "a",
        "{",
        "}",
        "[1]",
        '{"name": 1}',
    ]
    pieces += ['{"name": "\\ud800"}', '{"name": "f", "parameters": ['][call_template == LLAMA :]
    new_parser, rng = parser_for(call_template), random.Random(0)
    for _ in range(300):
        parser, chosen = new_parser(), rng.choices(pieces, k=rng.randrange(7))
        parts = [part for piece in chosen for part in parser.feed(piece, False)]
        assert "".join(parts + parser.feed("", True)) == "".join(chosen)


def test_a_format_that_cannot_be_parsed_still_allows_forced_calls(tiny_model):
    options = ModelOptions(device="cpu", chat_template=TOOL_TEMPLATE.replace(HERMES, OWN))
    model = load_model(tiny_model, options)
    fields = {
        "messages": [{"role": "user", "content": "a"}],
        "tools": [{"function": {"name": "f"}}],
    }
    with pytest.raises(ApiError, match=r"cannot parse.*vllm engine"):
        build_sequences(ChatRequest.from_fields(fields), model)
    (forced,) = build_sequences(
        ChatRequest.from_fields(fields | {"tool_choice": "required"}), model
    )
    assert forced.grammar
