"""Reads an OpenAI request. Whatever this engine cannot honour is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from headrace_core.errors import dotted
from serve.api.errors import ApiError

MAX_CHOICES = 32
MAX_STOPS = 16
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]

# These say nothing about the answer.
_BOOKKEEPING = {
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "parallel_tool_calls",
}
# Clients send these unasked, and at these values they ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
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


def needs_vllm(param: str, what: str = "") -> ApiError:
    return ApiError(
        400,
        f"{what or param} is not supported by this engine; "
        "leave it out, or serve the model with the vllm engine.",
        param=param,
        code="unsupported_parameter",
    )


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(Part):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = None


class GenerationRequest(Part):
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
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    cache_salt: str = ""


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class CompletionRequest(GenerationRequest):
    prompt: list[str | list[StrictInt]] = Field(min_length=1, max_length=MAX_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False


def read_request(fields: dict[str, Any], *, chat: bool) -> ChatRequest | CompletionRequest:
    fields = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _BOOKKEEPING and value not in _NEUTRAL.get(name, ())
    }
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]] if fields["stop"] else []
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = [_flatten(m, f"messages[{i}]") for i, m in enumerate(messages)]
    prompt = fields.get("prompt")
    if isinstance(prompt, str) or (isinstance(prompt, list) and prompt and type(prompt[0]) is int):
        fields["prompt"] = [prompt]
    try:
        request = (ChatRequest if chat else CompletionRequest).model_validate(fields)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] == "extra_forbidden")
        param = dotted(fault["loc"][:1] if fault["loc"][0] == "prompt" else fault["loc"])[:100]
        if fault["type"] == "extra_forbidden":
            raise needs_vllm(param) from None
        raise ApiError(400, f"{param}: {fault['msg']}.", param=param) from None
    _check_combinations(request)
    return request


def _flatten(message: Any, at: str) -> Any:
    """The message with its text parts joined."""
    if not isinstance(message, dict):
        return message
    if message.get("role") in ("tool", "function"):
        raise needs_vllm(f"{at}.role", f"{at}.role {message['role']}")
    for name in ("tool_calls", "function_call", "audio"):
        if message.get(name):
            raise needs_vllm(f"{at}.{name}")
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = []
    for index, part in enumerate(parts):
        param = f"{at}.content[{index}]"
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", None):
            raise needs_vllm(param, f"{param} has the type {str(kind)[:40]}, which")
        if not kind or not isinstance(part.get("text"), str):
            raise ApiError(400, f'{param} must be {{"type": "text", "text": ...}}.', param=param)
        texts.append(part["text"])
    return message | {"content": "\n".join(texts)}


def _check_combinations(request: ChatRequest | CompletionRequest) -> None:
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
