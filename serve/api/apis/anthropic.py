"""Describes Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from serve.api.apis.api import Api, Json, Tokens, count
from serve.api.errors import ApiError
from serve.api.paths import COUNT_TOKENS, MESSAGES
from serve.api.prefixes import prefix_hashes
from serve.api.sse import encode_event

# Claude Code begins `system` with a block that differs in each request, and vLLM drops it.
BILLING_HEADER = "x-anthropic-billing-header"
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Messages(Api):
    operations = {MESSAGES: "chat"}
    max_tokens_fields: tuple[str, ...] = ("max_tokens",)
    text_event = b'"delta":'
    notable_event = re.compile(rb'"error"|"message_(start|delta|stop)"')

    def error_body(self, error: ApiError) -> bytes:
        default_type = "api_error" if error.status >= 500 else "invalid_request_error"
        error_type = _ERROR_TYPES.get(error.status, default_type)
        details = {"type": error_type, "message": error.message, "code": error.code}
        return orjson.dumps({"type": "error", "error": details})

    def error_event(self, error: ApiError) -> bytes:
        return encode_event(self.error_body(error.with_code()), name=b"error")

    def prefix_hashes(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        messages = fields.get("messages")
        first = messages[0] if messages and isinstance(messages, list) else None
        same_in_each_turn = {name: fields.get(name) for name in ("model", "cache_salt", "tools")}
        same_in_each_turn["instructions"] = text_of(fields.get("system"))
        if isinstance(first, dict):
            same_in_each_turn["messages"] = [{"content": text_of(first.get("content"))}]
        return prefix_hashes(same_in_each_turn)

    def is_opening(self, event: Json) -> bool:
        return event.get("type") == "message_start"

    def is_last(self, event: Json) -> bool:
        return event.get("type") == "message_stop" or "error" in event

    def server_error(self, event: Json) -> ApiError | None:
        error = event.get("error")
        if isinstance(error, dict) and error.get("type") in ("api_error", "overloaded_error"):
            return ApiError.from_object(502, error)
        return super().server_error(event)

    def tokens(self, answer: Json, before: Tokens | None = None) -> Tokens | None:
        message = answer.get("message", answer)
        usage = message.get("usage") if isinstance(message, dict) else None
        if not isinstance(usage, dict):
            return None
        completion = count(usage, "output_tokens")
        if before and "input_tokens" not in usage:  # a stream's last event need not repeat them
            return before._replace(completion=completion)
        # Here `input_tokens` are only those that were neither read from the cache nor put in it.
        cached = count(usage, "cache_read_input_tokens")
        uncached = count(usage, "input_tokens") + count(usage, "cache_creation_input_tokens")
        return Tokens(cached + uncached, cached, completion)


class TokenCount(Messages):
    operations = {COUNT_TOKENS: "count_tokens"}
    uses_tokens = False
    max_tokens_fields = ()

    def prefix_hashes(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        return ()


def text_of(content: Any) -> str:
    """Returns the text of a string or of a list of blocks, without Claude Code's billing header."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (block.get("text") for block in content if isinstance(block, dict))
    return "".join(t for t in texts if isinstance(t, str) and not t.startswith(BILLING_HEADER))
