"""Defines OpenAI's chat and completion requests, as far as these engines support them."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, FailFast, Field, StrictInt, field_validator

from serve.api.errors import ApiError
from serve.engines.native.validation import (
    MAX_PROMPT_VALUES,
    Json,
    RequestBody,
    StrictModel,
    as_prompt_list,
    needs_vllm,
    too_many_values,
)

MAX_CHOICES = 32
MAX_STOP_STRINGS = 16
MAX_MESSAGES = 10_000
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
Prompt = str | Annotated[list[StrictInt], Field(fail_fast=True)]


class StreamOptions(StrictModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = None


class NamedSchema(BaseModel):
    definition: Json = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class StructuredOutputs(StrictModel):
    """vLLM's own way to ask for JSON."""

    definition: Json | None = Field(None, alias="json")
    json_object: bool | None = None

    @field_validator("definition", mode="before")
    @classmethod
    def _decode_text(cls, value: Any) -> Any:
        return orjson.loads(value) if isinstance(value, str) else value


class GenerationRequest(RequestBody):
    """The fields that chat and completion requests share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: Annotated[frozenset[int], FailFast()] = frozenset()
    ignore_eos: bool = False
    cache_salt: str = ""
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs | None = None
    parallel_tool_calls: bool = True

    @property
    def output_schema(self) -> Json | None:
        """The JSON schema that the answer must match, if there is one."""
        structured, wanted = self.structured_outputs, self.response_format
        if wanted.type == "json_schema" and wanted.json_schema:
            return wanted.json_schema.definition
        if wanted.type == "json_object" or (structured and structured.json_object):
            return {"type": "object"}
        return structured.definition if structured else None

    @property
    def schema_param(self) -> str:
        """The parameter that `output_schema` comes from."""
        return "structured_outputs" if self.response_format.type == "text" else "response_format"

    @property
    def forced_functions(self) -> list["Function"]:
        """The functions of which the answer must call one. Empty if it is free not to."""
        return []

    @classmethod
    def normalize(cls, fields: Json) -> None:
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]] if fields["stop"] else []
        wanted = fields.get("response_format")
        if isinstance(wanted, dict) and wanted.get("type") == "structural_tag":
            raise needs_vllm("response_format", "response_format structural_tag")

    def check_combinations(self) -> None:
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true.", param="stream_options")
        if self.response_format.type == "json_schema" and not self.response_format.json_schema:
            param = "response_format.json_schema"
            raise ApiError(400, f"{param} is missing.", param=param)


class Function(BaseModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None


class Tool(BaseModel):
    """A tool that the model may call, or the one that `tool_choice` names."""

    type: Literal["function"] = "function"
    function: Function


class FunctionCall(BaseModel):
    name: str
    arguments: str  # a JSON object

    @field_validator("arguments")
    @classmethod
    def _default_to_no_arguments(cls, arguments: str) -> str:
        return arguments or "{}"


class PastToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    tool_calls: Annotated[list[PastToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @property
    def arguments(self) -> list[str]:
        return [call.function.arguments for call in self.tool_calls or ()]

    @property
    def texts(self) -> list[str]:
        """All that a chat template may take from it."""
        names = [call.id + call.function.name for call in self.tool_calls or ()]
        return [self.content, self.name or "", self.tool_call_id or "", *names, *self.arguments]


class ChatRequest(GenerationRequest):
    """The body of POST /v1/chat/completions."""

    prompt_fields = ("messages",)
    union_fields = ("tool_choice",)

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # a chat template writes those that it needs
    chat_template_kwargs: Json = {}

    @property
    def forced_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [f for f in functions if f.name == self.tool_choice.function.name]
        return functions if self.tool_choice == "required" else []

    @property
    def may_call_tools(self) -> bool:
        """Whether the answer can have tool calls. As in vLLM, a schema leaves no room for any."""
        if self.tool_choice == "auto":
            return bool(self.tools) and self.output_schema is None
        return self.tool_choice != "none"

    @classmethod
    def normalize(cls, fields: Json) -> None:
        super().normalize(fields)
        if isinstance(fields.get("messages"), list):
            fields["messages"] = [
                _join_text_parts(message, f"messages[{index}]")
                for index, message in enumerate(fields["messages"])
            ]
            calls = (m.get("tool_calls") for m in fields["messages"] if isinstance(m, dict))
            if sum(len(value) for value in calls if isinstance(value, list)) > MAX_MESSAGES:
                reason = f"messages has over {MAX_MESSAGES:,} tool calls."
                raise ApiError(400, reason, param="messages")

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise ApiError(400, message, param="continue_final_message")
        if self.tool_choice not in ("none", "auto") and not self.forced_functions:
            message = "tool_choice asks for a tool that is not in tools."
            raise ApiError(400, message, param="tool_choice")
        # Arguments are JSON inside a string, which is decoded for the chat template.
        arguments = (text for message in self.messages for text in message.arguments)
        if sum(text.count(mark) for text in arguments for mark in ",[{") > MAX_PROMPT_VALUES:
            raise too_many_values("messages")


class CompletionRequest(GenerationRequest):
    """The body of POST /v1/completions, with its prompts always in a list."""

    prompt_fields = union_fields = ("prompt",)

    prompt: list[Prompt] = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    @classmethod
    def normalize(cls, fields: Json) -> None:
        super().normalize(fields)
        if "prompt" in fields:
            fields["prompt"] = as_prompt_list(fields["prompt"])

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.echo and self.logprobs is not None:
            raise needs_vllm("echo", "echo together with logprobs")
        if self.n * len(self.prompt) > MAX_CHOICES:
            raise ApiError(400, f"n times the prompts is over {MAX_CHOICES}.", param="n")


def _join_text_parts(message: Any, path: str) -> Any:
    """Returns the message with its content as one string, and rejects media."""
    if not isinstance(message, dict):
        return message
    if message.get("role") == "function":
        raise needs_vllm(f"{path}.role", f"{path}.role function")
    for name in ("function_call", "audio"):
        if message.get(name):
            raise needs_vllm(f"{path}.{name}")
    parts = message.get("content")
    if parts is None and message.get("role") == "assistant":
        parts = []
    if not isinstance(parts, list):
        return message
    texts = []
    for index, part in enumerate(parts):
        param = f"{path}.content[{index}]"
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type not in ("text", None):
            raise needs_vllm(param, f"{param} has the type {str(part_type)[:40]}, which")
        if part_type is None or not isinstance(part.get("text"), str):
            raise ApiError(400, f'{param} must be {{"type": "text", "text": ...}}.', param=param)
        texts.append(part["text"])
    return message | {"content": "\n".join(texts)}
