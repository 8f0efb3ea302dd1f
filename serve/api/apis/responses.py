"""Describes OpenAI's Responses API."""

import re
from collections.abc import Mapping
from typing import Any

from serve.api.apis.api import Api, Json, Tokens, count
from serve.api.errors import ApiError
from serve.api.paths import RESPONSES
from serve.api.prefixes import prefix_hashes

# The id has a `_`, so that it cannot be the name of one of vLLM's own routes, such as `render`.
STORED_RESPONSE_PATH = re.compile(rf"{RESPONSES}/(?P<id>resp_[0-9a-f]{{1,99}})(?P<cancel>/cancel)?")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")


class Responses(Api):
    operations = {RESPONSES: "chat"}
    max_tokens_fields: tuple[str, ...] = ("max_output_tokens",)
    text_event = b'"delta":'
    notable_event = re.compile(rb'"error"|"response\.(completed|incomplete|failed)"')

    def prefix_hashes(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        return prefix_hashes(fields)

    def is_opening(self, event: Json) -> bool:
        return event.get("type") in ("response.created", "response.in_progress")

    def is_last(self, event: Json) -> bool:
        return event.get("type") in _LAST_EVENTS or bool(event.get("error"))

    def server_error(self, event: Json) -> ApiError | None:
        response = event.get("response")
        error = response.get("error") if isinstance(response, dict) else None
        if isinstance(error, dict) and error.get("code") == "server_error":
            return ApiError.from_object(502, error)
        return super().server_error(event)

    def tokens(self, answer: Json, before: Tokens | None = None) -> Tokens | None:
        response = answer.get("response", answer)
        usage = response.get("usage") if isinstance(response, dict) else None
        if not isinstance(usage, dict):
            return None
        return Tokens(
            prompt=count(usage, "input_tokens"),
            cached=count(usage.get("input_tokens_details"), "cached_tokens"),
            completion=count(usage, "output_tokens"),
        )


class StoredResponse(Responses):
    """Fetches or cancels a response, whose tokens were counted when it was made."""

    operations = {}  # its paths are `STORED_RESPONSE_PATH`
    uses_tokens = False
    max_tokens_fields = ()
