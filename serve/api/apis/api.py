"""Defines what the gateway and a replica need to know of an API. The defaults are OpenAI's."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from serve.api.errors import ApiError
from serve.api.sse import encode_event
from serve.protocol import MAX_REPORTED

MAX_BODY_BYTES = 16 << 20
Json = dict[str, Any]
_SERVER_ERROR_TYPES = ("server_error", "service_unavailable_error", "InternalServerError")
ABORT_REASONS = ("abort", "error")


class Tokens(NamedTuple):
    """The tokens of one request. The cached ones are a part of the prompt's."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


class Api:
    """One family of routes. Its methods get unchecked JSON, which may have any shape."""

    operations: Mapping[str, str] = {}  # its paths, each with its `gen_ai.operation.name`
    max_body_bytes = MAX_BODY_BYTES
    has_form = False  # the body is multipart/form-data, not JSON
    uses_tokens = True  # its requests count towards usage and limits with their tokens
    has_stream_options = False  # a stream has its usage only if `stream_options` asks
    max_tokens_fields: tuple[str, ...] = ()  # empty if it generates no text
    text_event = b'"choices":'  # each event with generated text has this once
    # An event that this does not match neither ends a stream nor has usage, and is not parsed.
    notable_event = re.compile(rb'\{"error"|"finish_reason": ?"|"usage": ?\{')

    def error_body(self, error: ApiError) -> bytes:
        return error.body()

    def error_event(self, error: ApiError) -> bytes:
        """Returns the last event of a stream that has failed, on which the API's clients raise."""
        return encode_event(self.error_body(error.with_code()))

    def prefix_hashes(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        """Returns the hashes by which a request is routed to the replica that has its prefix."""
        return ()

    def is_opening(self, event: Json) -> bool:
        """Returns whether an event comes before the model has run, and so can be held back."""
        return False

    def is_last(self, event: Json) -> bool:
        """Returns whether an answer is whole if its stream ends after this event."""
        return "error" in event or any(_finish_reasons(event))

    def server_error(self, event: Json) -> ApiError | None:
        """Returns the error in an event, if it is one that another replica might not have."""
        error = event.get("error")
        if isinstance(error, dict) and (
            error.get("type") in _SERVER_ERROR_TYPES or error.get("code") in range(500, 600)
        ):
            return ApiError.from_object(502, error)
        if any(reason in ABORT_REASONS for reason in _finish_reasons(event)):
            return aborted()
        return None

    def tokens(self, answer: Json, before: Tokens | None = None) -> Tokens | None:
        """Returns the tokens so far, if an answer or event says. An earlier one said `before`."""
        usage = answer.get("usage")
        if not isinstance(usage, dict):
            return None
        return Tokens(
            prompt=count(usage, "prompt_tokens") or count(usage, "total_tokens"),
            cached=count(usage.get("prompt_tokens_details"), "cached_tokens"),
            completion=count(usage, "completion_tokens"),
        )


def aborted() -> ApiError:
    return ApiError(502, "The engine gave the request up.")


def count(counts: Any, name: str) -> int:
    """Returns a count that a server gave, or 0 if it is none. The server may be a tenant's own."""
    value = counts.get(name) if isinstance(counts, dict) else None
    return value if type(value) is int and 0 <= value <= MAX_REPORTED else 0


def _finish_reasons(event: Json) -> list[Any]:
    choices = event.get("choices")
    if not isinstance(choices, list):
        return []
    return [choice.get("finish_reason") for choice in choices if isinstance(choice, dict)]
