"""Decodes a request's fields within limits, and rejects by name each one that is not supported."""

import asyncio
from typing import Any, ClassVar, Self

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from headrace_core.errors import dotted
from serve.api.errors import ApiError
from serve.api.json_body import MAX_DECODED_BYTES, JsonBody, measure

Json = dict[str, Any]
MAX_PROMPT_VALUES = 300_000  # token ids, or the fields of all messages
_MAX_OTHER_BYTES = 2 * MAX_DECODED_BYTES  # of all other fields together

# These fields do not affect the answer, so they are dropped.
_IGNORED_FIELDS = {
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
}
# Clients send these by default, even where they are not supported. These values ask for nothing.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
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


def too_many_values(param: str) -> ApiError:
    message = f"{param} has over {MAX_PROMPT_VALUES:,} values, which is this engine's limit."
    return ApiError(400, message, param=param)


class StrictModel(BaseModel):
    """An object in a request, in which an unknown field is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class RequestBody(StrictModel):
    """The body of a request. Its methods raise an `ApiError` that names the parameter at fault."""

    prompt_fields: ClassVar[tuple[str, ...]]  # those that may be large
    # The errors of these are reported without their inner path, which would name our types.
    union_fields: ClassVar[tuple[str, ...]] = ()

    model: str | None = None

    @classmethod
    async def parse(cls, body: JsonBody) -> Self:
        """Validates a request's JSON, on a thread if it is large."""
        sizes = {name: len(raw) for name, raw in body.raw.items() if name not in _IGNORED_FIELDS}
        others = {name: size for name, size in sizes.items() if name not in cls.prompt_fields}
        if sum(others.values()) > _MAX_OTHER_BYTES:
            largest = max(others, key=others.__getitem__)
            if largest not in cls.model_fields:
                raise needs_vllm(largest[:100])
            prompt = " and ".join(cls.prompt_fields)
            message = f"The fields other than {prompt} are over {_MAX_OTHER_BYTES >> 10} KiB"
            raise ApiError(400, f"{message}; the largest is {largest}.", param=largest)
        if sum(sizes.values()) <= MAX_DECODED_BYTES // 4:
            return cls._decode(body)
        for name in cls.prompt_fields:
            if name in body and (await measure(body.raw[name])).values > MAX_PROMPT_VALUES:
                raise too_many_values(name)
        return await asyncio.to_thread(cls._decode, body)

    @classmethod
    def _decode(cls, body: JsonBody) -> Self:
        try:
            fields = {
                name: orjson.loads(memoryview(raw))
                for name, raw in body.raw.items()
                if name not in _IGNORED_FIELDS
            }
        except orjson.JSONDecodeError as error:
            raise ApiError(400, f"The request body is not valid JSON: {error}") from None
        return cls.from_fields(fields)

    @classmethod
    def from_fields(cls, fields: Json) -> Self:
        """Validates decoded fields, without those that ask for nothing."""
        fields = {
            name: value
            for name, value in fields.items()
            if value is not None
            and (name in cls.model_fields or value not in _NO_OP_VALUES.get(name, ()))
        }
        cls.normalize(fields)
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            raise cls._to_api_error(error) from None
        request.check_combinations()
        return request

    @classmethod
    def normalize(cls, fields: Json) -> None:
        """Gives one shape to the fields that may have several."""

    def check_combinations(self) -> None:
        """Rejects fields that are each valid, but conflict with one another."""

    @classmethod
    def _to_api_error(cls, error: ValidationError) -> ApiError:
        """Reports the first invalid value or, if there is none, the first unknown field."""
        details = error.errors(include_url=False, include_context=False, include_input=False)
        invalid_values = [detail for detail in details if detail["type"] != "extra_forbidden"]
        detail = invalid_values[0] if invalid_values else details[0]
        location = detail["loc"]
        param = dotted(location[:1] if location[0] in cls.union_fields else location)[:100]
        if not invalid_values:
            return needs_vllm(param)
        return ApiError(400, f"{param}: {detail['msg']}.", param=param)


def as_prompt_list(prompt: Any) -> Any:
    """Puts a single prompt, which is a text or a list of token ids, in a list."""
    is_token_ids = isinstance(prompt, list) and len(prompt) > 0 and type(prompt[0]) is int
    return [prompt] if isinstance(prompt, str) or is_token_ids else prompt
