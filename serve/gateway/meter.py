"""Counts one request's tokens from the `usage` in its answer.

Every stream of completions is made to carry its usage in each chunk, so that one which the caller
leaves is counted too. What the caller did not ask for is taken out again. Where an answer ends
before it has said its usage, that is estimated.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec

from serve.api.apis.api import Api, Json, Tokens
from serve.api.json_body import JsonBody

ALL_USAGE = {"include_usage": True, "continuous_usage_stats": True}
_BYTES_PER_TOKEN = 4
# An image or a sound has far fewer tokens than its base64 suggests.
_BASE64_START = re.compile(rb';base64,|"data": ?"')
_MAX_MEDIA = 100
_MIN_MEDIA_BYTES = 4 << 10


class _Counts(msgspec.Struct):
    """The fields of a whole answer that may have its usage. The others are skipped, not built."""

    usage: Any = None
    meta: Any = None


_decode_counts = msgspec.json.Decoder(_Counts).decode


class Meter:
    """Follows one request's answer, over all its attempts. `body` is None for one without JSON."""

    def __init__(self, api: Api, data: bytes = b"", body: JsonBody | None = None) -> None:
        self.has_answer = False  # the caller has had some or all of a good one
        self.is_complete = False
        self.estimated_prompt_tokens = _estimate_tokens(data) if api.uses_tokens else 0
        self.max_output_tokens: int | None = 0  # None if the request does not say
        self.wants_usage = self.wants_continuous_usage = True  # as the caller asked
        self._api, self._choices = api, 1
        self._reported: Tokens | None = None
        self._text_events = 0
        if body is not None and api.max_tokens_fields:
            choices = body.get("n")
            self._choices = choices if type(choices) is int else 1
            stated = next(filter(None, map(body.get, api.max_tokens_fields)), None)
            is_count = type(stated) is int and stated > 0
            self.max_output_tokens = stated * self._choices if is_count and stated else None

    @property
    def tokens(self) -> Tokens:
        if not self.has_answer or not self._api.uses_tokens:
            return Tokens()
        tokens = self._reported or Tokens(prompt=self.estimated_prompt_tokens)
        if self._reported and self.is_complete:
            return tokens
        # A chunk's usage is of its own choice alone, and other APIs say theirs only at the end.
        if self._reported and self._api.has_stream_options and self._choices == 1:
            return tokens
        return tokens._replace(completion=max(tokens.completion, self._text_events))

    def stream_options(self, asked: Any) -> Any:
        """Notes the `stream_options` that the caller sent, and returns those for the replica."""
        if asked is not None and not isinstance(asked, dict):
            return asked  # the engine says what is wrong with them
        options = asked or {}
        self.wants_usage = bool(options.get("include_usage"))
        self.wants_continuous_usage = self.wants_usage and bool(
            options.get("continuous_usage_stats")
        )
        return options | ALL_USAGE

    def read_body(self, body: bytes) -> None:
        """Takes the usage of an answer that is not streamed."""
        self.is_complete = True
        if self._api.uses_tokens:
            with suppress(msgspec.DecodeError, RecursionError):
                self._reported = self._api.tokens(msgspec.structs.asdict(_decode_counts(body)))

    def read_event(self, event: Json) -> bool:
        """Takes an event's usage, removes what was not asked for, and says whether to send it."""
        self._reported = self._api.tokens(event, self._reported) or self._reported
        if self.wants_continuous_usage or "usage" not in event:
            return True
        if not event.get("choices"):  # the last chunk, which has only the usage
            return self.wants_usage
        if self.wants_usage:
            event["usage"] = None
        else:
            del event["usage"]
        return True

    def count_sent(self, events: bytes) -> None:
        self._text_events += events.count(self._api.text_event)


def _estimate_tokens(body: bytes) -> int:
    """Returns about how many tokens a request's prompt has."""
    text_bytes, position = len(body), 0
    if text_bytes > _MIN_MEDIA_BYTES and b"base64" in body:
        for _ in range(_MAX_MEDIA):
            if not (start := _BASE64_START.search(body, position, position + (1 << 20))):
                break
            position = max(start.end(), body.find(b'"', start.end()))
            text_bytes -= position - start.end()
    return text_bytes // _BYTES_PER_TOKEN
