"""Translates a request of Anthropic's Messages API into a chat request.

As in vLLM, unknown fields are ignored: Anthropic's clients send many that only its service reads.
"""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field

from serve.api.apis.anthropic import BILLING_HEADER
from serve.api.errors import ApiError
from serve.engines.native.request import (
    MAX_MESSAGES,
    MAX_STOP_STRINGS,
    ChatRequest,
    NamedSchema,
    StopString,
)
from serve.engines.native.validation import Json, RequestBody, needs_vllm

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING_BLOCKS = ("thinking", "redacted_thinking")


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


# A block stays a dict: a model for each of 100,000 would take long to build and to collect.
Blocks = Annotated[list[Json], FailFast(), BeforeValidator(_as_blocks)]


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class Tool(BaseModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: Json


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(BaseModel):
    format: NamedSchema | None = None


class TokenCountRequest(RequestBody):
    """The body of POST /v1/messages/count_tokens."""

    model_config = ConfigDict(extra="ignore")
    prompt_fields = ("messages", "system")

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = []
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Json = {}
    chat_template_kwargs: Json = {}

    def to_chat(self) -> ChatRequest:
        return ChatRequest.from_fields(self._chat_fields())

    def _chat_fields(self) -> Json:
        messages = _system_messages(self.system, "system")
        for index, message in enumerate(self.messages):
            messages += _chat_messages(message, f"messages[{index}].content")
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.input_schema | {"type": tool.input_schema.get("type", "object")},
            }
            for tool in self.tools
        ]
        named_tool = {"function": {"name": self.tool_choice.name}}
        no_thinking = {"enable_thinking": False} if self.thinking.get("type") == "disabled" else {}
        return {
            "model": self.model,
            "messages": messages,
            "tools": [{"function": function} for function in functions],
            "tool_choice": _TOOL_CHOICES.get(self.tool_choice.type, named_tool),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": no_thinking | self.chat_template_kwargs,
        }

    def check_combinations(self) -> None:
        if self.tool_choice.type == "tool" and not self.tool_choice.name:
            raise ApiError(400, "tool_choice.name is missing.", param="tool_choice.name")


class MessagesRequest(TokenCountRequest):
    """The body of POST /v1/messages."""

    max_tokens: int
    stream: bool = False
    stop_sequences: list[StopString] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    output_config: OutputConfig = OutputConfig()
    cache_salt: str = ""

    def _chat_fields(self) -> Json:
        same = {"max_tokens", "stream", "temperature", "top_p", "top_k", "cache_salt"}
        fields = super()._chat_fields() | self.model_dump(include=same)
        if schema := self.output_config.format:
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields | {"stop": self.stop_sequences}


def _system_messages(blocks: list[Json], path: str) -> list[Json]:
    text = "".join(t for t in _texts(blocks, path) if not t.startswith(BILLING_HEADER))
    return [{"role": "system", "content": text}] if text else []


def _chat_messages(message: Message, path: str) -> list[Json]:
    """Returns a message for each tool result, and then one with the text and the tool calls."""
    if message.role == "system":
        return _system_messages(message.content, path)
    messages: list[Json] = []
    texts, calls = [], []
    for index, block in enumerate(message.content):
        block_path, block_type = f"{path}[{index}]", block.get("type")
        if block_type == "tool_use":
            arguments = orjson.dumps(_field(block, "input", dict, block_path)).decode()
            function = {"name": _field(block, "name", str, block_path), "arguments": arguments}
            calls.append({"id": _field(block, "id", str, block_path), "function": function})
        elif block_type == "tool_result":
            call_id = _field(block, "tool_use_id", str, block_path)
            result = _texts(_as_blocks(block.get("content")), f"{block_path}.content")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": "\n".join(result)})
        elif block_type not in _THINKING_BLOCKS:
            texts.append(_text(block, block_path))
    if texts or calls:
        content = "\n".join(filter(None, texts))
        messages.append({"role": message.role, "content": content, "tool_calls": calls or None})
    return messages


def _texts(blocks: Any, path: str) -> list[str]:
    if not isinstance(blocks, list):
        raise ApiError(400, f"{path} must be a string or a list of blocks.", param=path)
    return [_text(block, f"{path}[{index}]") for index, block in enumerate(blocks)]


def _text(block: Any, path: str) -> str:
    """Returns the text of a block, and rejects one of another type, such as an image."""
    if (block_type := _field(block, "type", str, path)) != "text":
        raise needs_vllm(path, f"{path} has the type {block_type[:40]}, which")
    return str(_field(block, "text", str, path))


def _field(block: Any, name: str, expected: type, path: str) -> Any:
    value = block.get(name) if isinstance(block, dict) else None
    if not isinstance(value, expected):
        param, kind = f"{path}.{name}", "an object" if expected is dict else "a string"
        raise ApiError(400, f"{param} must be {kind}.", param=param)
    return value
