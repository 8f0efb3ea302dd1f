"""Validates an OpenAI request, and rejects by name each parameter that is not supported."""

import asyncio
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, FailFast, Field, StrictInt, ValidationError

from headrace_core.errors import dotted
from serve.api.errors import ApiError
from serve.api.json_body import MAX_DECODED_BYTES, JsonBody, measure

MAX_CHOICES = 32
MAX_STOP_STRINGS = 16
MAX_MESSAGES = 10_000
MAX_PROMPT_VALUES = 300_000  # token ids, or the fields of all messages
_MAX_OTHER_BYTES = 2 * MAX_DECODED_BYTES  # of all other fields together
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]

# These fields do not affect the answer, so they are dropped.
_IGNORED_FIELDS = {
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "parallel_tool_calls",
}
# Clients send these unsupported fields by default. At these values they ask for nothing.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "best_of": (1,),
    "suffix": ("",),
}


def needs_vllm(param: str, subject: str = "") -> ApiError:
    """Returns the error for a parameter that only the vllm engine supports."""
    return ApiError(
        400,
        f"{subject or param} is not supported by this engine; "
        "leave it out, or serve the model with the vllm engine.",
        param=param,
        code="unsupported_parameter",
    )


class _RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(_RequestModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = None


class GenerationRequest(_RequestModel):
    """The fields that chat and completion requests share."""

    model: str | None = None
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


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None


class ChatRequest(GenerationRequest):
    """The body of POST /v1/chat/completions."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class CompletionRequest(GenerationRequest):
    """The body of POST /v1/completions, with its prompts always in a list."""

    prompt: list[str | Annotated[list[StrictInt], Field(fail_fast=True)]] = Field(
        min_length=1, max_length=MAX_CHOICES, fail_fast=True
    )
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False


async def parse_request(body: JsonBody, *, chat: bool) -> ChatRequest | CompletionRequest:
    """Validates a request's JSON. Raises an `ApiError` that names the parameter at fault."""
    schema, param = (ChatRequest, "messages") if chat else (CompletionRequest, "prompt")
    others = {
        name: raw for name, raw in body.raw.items() if name != param and name not in _IGNORED_FIELDS
    }
    if sum(map(len, others.values())) > _MAX_OTHER_BYTES:
        largest = max(others, key=lambda name: len(others[name]))
        if largest not in schema.model_fields:
            raise needs_vllm(largest[:100])
        message = f"The fields other than {param} are over {_MAX_OTHER_BYTES >> 10} KiB."
        raise ApiError(400, message, param=largest)
    prompt = body.raw.get(param)
    if prompt is None or len(prompt) <= MAX_DECODED_BYTES:
        return _validate(body, schema)
    if (await measure(prompt)).values > MAX_PROMPT_VALUES:
        message = f"{param} has over {MAX_PROMPT_VALUES:,} values, which is this engine's limit."
        raise ApiError(400, message, param=param)
    return await asyncio.to_thread(_validate, body, schema)


def _validate(
    body: JsonBody, schema: type[ChatRequest | CompletionRequest]
) -> ChatRequest | CompletionRequest:
    try:
        fields = {
            name: orjson.loads(memoryview(raw))
            for name, raw in body.raw.items()
            if name not in _IGNORED_FIELDS
        }
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}") from None
    try:
        request = schema.model_validate(_normalize(fields))
    except ValidationError as error:
        raise _to_api_error(error) from None
    _check_combinations(request)
    return request


def _normalize(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the fields that ask for nothing, and gives one shape to those that have several."""
    fields = {
        name: value
        for name, value in fields.items()
        if value is not None and value not in _NO_OP_VALUES.get(name, ())
    }
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]] if fields["stop"] else []
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [
            _join_text_parts(message, f"messages[{index}]")
            for index, message in enumerate(fields["messages"])
        ]
    prompt = fields.get("prompt")
    is_token_ids = isinstance(prompt, list) and len(prompt) > 0 and type(prompt[0]) is int
    if isinstance(prompt, str) or is_token_ids:
        fields["prompt"] = [prompt]
    return fields


def _to_api_error(error: ValidationError) -> ApiError:
    """Reports the first invalid value or, if there is none, the first unknown field."""
    details = error.errors(include_url=False, include_context=False, include_input=False)
    invalid_values = [detail for detail in details if detail["type"] != "extra_forbidden"]
    detail = invalid_values[0] if invalid_values else details[0]
    location = detail["loc"]
    if location[0] == "prompt":  # the deeper parts name our list and union, not the caller's JSON
        location = location[:1]
    param = dotted(location)[:100]
    if not invalid_values:
        return needs_vllm(param)
    return ApiError(400, f"{param}: {detail['msg']}.", param=param)


def _join_text_parts(message: Any, path: str) -> Any:
    """Returns the message with its content as one string, and rejects tool calls and media."""
    if not isinstance(message, dict):
        return message
    if message.get("role") in ("tool", "function"):
        raise needs_vllm(f"{path}.role", f"{path}.role {message['role']}")
    for name in ("tool_calls", "function_call", "audio"):
        if message.get(name):
            raise needs_vllm(f"{path}.{name}")
    parts = message.get("content")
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


def _check_combinations(request: ChatRequest | CompletionRequest) -> None:
    """Rejects fields that are each valid, but conflict with one another."""
    if "stream_options" in request.model_fields_set and not request.stream:
        raise ApiError(400, "stream_options needs stream to be true.", param="stream_options")
    if isinstance(request, CompletionRequest):
        if request.echo and request.logprobs is not None:
            raise needs_vllm("echo", "echo together with logprobs")
        if request.n * len(request.prompt) > MAX_CHOICES:
            raise ApiError(400, f"n times the prompts is over {MAX_CHOICES}.", param="n")
    elif request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    elif request.continue_final_message and request.add_generation_prompt:
        message = "continue_final_message needs add_generation_prompt to be false."
        raise ApiError(400, message, param="continue_final_message")
