"""Formats generated tokens as Anthropic's message: one JSON object, or a stream of named events."""

import uuid
from itertools import groupby
from typing import Any

import orjson

from serve.api.sse import encode_event
from serve.engines.native.batcher import TokenOutput
from serve.engines.native.model import ToolCall
from serve.engines.native.schedule import Sequence
from serve.engines.native.validation import Json


class MessageBuilder:
    """Collects the outputs of one request, and renders them as its body or its events."""

    def __init__(self, sequence: Sequence, served_name: str) -> None:
        self._sequence = sequence
        self._served_name = served_name
        self._id = f"msg_{uuid.uuid4().hex}"
        self._parts: list[str | ToolCall] = []
        self._last: TokenOutput | None = None
        self._output_tokens = 0
        self._cached_tokens = 0
        self._ended_blocks = 0
        self._in_text_block = False

    @property
    def finished(self) -> bool:
        return bool(self._last and self._last.finish_reason)

    def add(self, output: TokenOutput) -> None:
        if not self._last:  # a later preemption would change it
            self._cached_tokens = self._sequence.num_cached_prompt_tokens
        self._last = output
        self._parts += output.parts
        self._output_tokens += 1

    def body(self) -> bytes:
        """Returns the finished response of a request that does not stream."""
        blocks: list[Json] = []
        for is_text, parts in groupby(self._parts, key=lambda part: isinstance(part, str)):
            if is_text:
                blocks.append({"type": "text", "text": "".join(map(str, parts))})
            else:
                calls = (part for part in parts if isinstance(part, ToolCall))
                blocks += [_tool_use(call.name, orjson.Fragment(call.arguments)) for call in calls]
        return orjson.dumps(self._message(blocks, self._output_tokens) | self._stop_fields())

    def events(self, output: TokenOutput) -> bytes:
        """Returns the events that a stream can send now that `output` has been added, if any."""
        events = b""
        if self._output_tokens == 1:
            events += _event("message_start", message=self._message([], output_tokens=0))
        for part in output.parts:
            events += self._text_events(part) if isinstance(part, str) else self._call_events(part)
        if self.finished:
            events += self._end_text_block()
            usage = self._usage(self._output_tokens)
            events += _event("message_delta", delta=self._stop_fields(), usage=usage)
            events += _event("message_stop")
        # A tool call is sent whole, so the stream would be silent while the model writes it.
        return events or (_event("ping") if output.text else b"")

    def _text_events(self, text: str) -> bytes:
        start = b"" if self._in_text_block else self._start_block({"type": "text", "text": ""})
        self._in_text_block = True
        return start + self._delta({"type": "text_delta", "text": text})

    def _call_events(self, call: ToolCall) -> bytes:
        return (
            self._end_text_block()
            + self._start_block(_tool_use(call.name, {}))
            + self._delta({"type": "input_json_delta", "partial_json": call.arguments})
            + self._end_block()
        )

    def _start_block(self, block: Json) -> bytes:
        return _event("content_block_start", index=self._ended_blocks, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._ended_blocks, delta=delta)

    def _end_text_block(self) -> bytes:
        return self._end_block() if self._in_text_block else b""

    def _end_block(self) -> bytes:
        event = _event("content_block_stop", index=self._ended_blocks)
        self._ended_blocks += 1
        self._in_text_block = False
        return event

    def _message(self, blocks: list[Json], output_tokens: int) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._served_name,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output_tokens),
        }

    def _usage(self, output_tokens: int) -> Json:
        return {
            "input_tokens": self._sequence.num_prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "output_tokens": output_tokens,
        }

    def _stop_fields(self) -> Json:
        assert self._last
        if self._last.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(isinstance(part, ToolCall) for part in self._parts):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop = self._last.stop_string
        return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}


def _tool_use(name: str, arguments: Any) -> Json:
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": name, "input": arguments}


def _event(name: str, **fields: Any) -> bytes:
    return encode_event(orjson.dumps({"type": name, **fields}), name=name.encode())
