"""Finds how a model writes tool calls, and parses them with transformers' response parser."""

import json
from collections.abc import Collection
from itertools import takewhile
from os.path import commonprefix
from typing import Any

import msgspec
from transformers.utils.chat_parsing import ResponseParser

from serve.engines.native.model import ToolCall
from serve.engines.native.validation import Json

# Each is the `tool_calls` field of a transformers response template, for a model that has none.
_COMMON_FORMATS: list[Json] = [
    {  # Hermes, Qwen and others
        "open_pattern": r"\s*<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"function": "{content}"},
    },
    {  # Llama 3, whose whole answer is one call
        "open_pattern": r'\A\s*(?:<\|python_tag\|>)?\{(?:"type": "function", )?'
        r'"name": "(?P<name>[^"]+)", "parameters":',
        "close_pattern": r"\}\s*\Z",
        "content": "json",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    },
]
_PROBE_CALL = ToolCall("probe_tool", '{"city": "Oslo"}')
_PROBE_QUESTION = {"role": "user", "content": "Where?"}
_PROBE_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "."}}}
_PROBE_FUNCTION = {"name": _PROBE_CALL.name, "description": ".", "parameters": _PROBE_SCHEMA}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]


def takes_tools(tokenizer: Any) -> bool:
    """Returns whether the chat template puts a request's tools in the prompt."""
    if "tools" not in str(tokenizer.chat_template):  # which spares compiling it
        return False
    return _PROBE_CALL.name in _render(tokenizer, [_PROBE_QUESTION], add_generation_prompt=True)


def find_call_format(tokenizer: Any, stop_token_ids: Collection[int]) -> Json | None:
    """Has the chat template write a call, and returns the first format that reads it back."""
    function = {"name": _PROBE_CALL.name, "arguments": json.loads(_PROBE_CALL.arguments)}
    call = {"id": "probe0001", "type": "function", "function": function}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    prompt = _render(tokenizer, [_PROBE_QUESTION], add_generation_prompt=True)
    chat = _render(tokenizer, [_PROBE_QUESTION, answer], add_generation_prompt=False)
    answer_start = len(commonprefix([prompt, chat]))  # noqa: RUF071 (these are not paths)
    tokens = tokenizer.encode(chat[answer_start:], add_special_tokens=False)
    text = tokenizer.decode(list(takewhile(lambda token: token not in stop_token_ids, tokens)))

    own_fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for call_format in filter(None, [own_fields.get("tool_calls"), *_COMMON_FORMATS]):
        try:
            parser = FreeCallParser(call_format, _PROBE_TOOLS, several=True)
        except ValueError:  # the model's own, written for a newer transformers
            continue
        if _PROBE_CALL in parser.feed(text, is_last=True):
            return dict(call_format)
    return None


def _render(tokenizer: Any, messages: list[Json], **options: bool) -> str:
    try:
        return str(
            tokenizer.apply_chat_template(messages, tools=_PROBE_TOOLS, tokenize=False, **options)
        )
    except Exception:  # a template is a program, and may raise anything
        return ""


class FreeCallParser:
    """Implements `ToolParser` for the calls that a model makes unforced, in its own format."""

    def __init__(self, call_format: Json, tools: list[Json], several: bool) -> None:
        # All else is content, reasoning included, as it is in an answer without tools.
        fields = {"tool_calls": call_format, "content": {"content": "text"}}
        self._template = {"start_anchor_pattern": r"\A", "fields": fields}
        self._tools = tools
        self._several = several
        self._has_called = False
        self._restart()

    def _restart(self) -> None:
        self._parser = ResponseParser(self._template, prefix="", tools=self._tools)
        self._held_text = ""

    def feed(self, text: str, is_last: bool) -> list[str | ToolCall]:
        parts: list[str | ToolCall] = []
        # One character at a time, so that the text of a malformed call is known exactly.
        for character in [*text, *([""] if is_last else [])]:
            self._held_text += character
            try:
                events = self._parser.feed(character) if character else self._parser.finalize()[1]
                new_parts = [part for event in events for part in self._read(event)]
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                new_parts = [self._held_text] if self._held_text else []
                self._restart()
            for part in new_parts:
                if isinstance(part, str) and parts and isinstance(parts[-1], str):
                    parts[-1] += part
                else:
                    parts.append(part)
        if is_last and self._has_called:  # such as the line break after the last call
            return [part for part in parts if not (isinstance(part, str) and part.isspace())]
        return parts

    def _read(self, event: Json) -> list[str | ToolCall]:
        if event["type"] == "region_chunk" and event["field"] == "content":
            self._held_text = self._held_text[len(event["text"]) :]
            return [event["text"]]
        if event["type"] != "region_close" or event["field"] != "tool_calls":
            return []
        values = event["value"] if isinstance(event["value"], list) else [event["value"]]
        calls: list[str | ToolCall] = [_to_call(value["function"]) for value in values]
        if not self._several:
            calls = [] if self._has_called else calls[:1]
        self._held_text, self._has_called = "", True
        return calls


def _to_call(function: Json) -> ToolCall:
    name, arguments = function["name"], function.get("arguments", {})
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("a call has a name and an object of arguments")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # raises on a lone surrogate, which no response could carry
    return call


class _ForcedCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw


class ForcedCallParser:
    """Implements `ToolParser` for the JSON array of calls that a grammar has made a model write."""

    def __init__(self) -> None:
        self._text = ""

    def feed(self, text: str, is_last: bool) -> list[str | ToolCall]:
        self._text += text
        if not is_last:
            return []
        try:
            calls = msgspec.json.decode(self._text, type=list[_ForcedCall])
        except (msgspec.DecodeError, RecursionError):
            return [self._text] if self._text else []
        return [ToolCall(call.name, bytes(call.arguments).decode()) for call in calls]
