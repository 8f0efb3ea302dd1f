"""Follows a replica's stream: whether it failed, and what another replica needs to resume it.

`PlainStream` and `ResumableStream` have the same interface. `feed` takes complete events and
returns what the client is to get for them. After each call:

- `server_error` is set if the replica reported an error that calls for failover. Neither that
  event nor anything after it was returned.
- `complete` is true if what was returned ends the answer.
- `may_end` is true if the answer is whole should the replica end the stream here.
"""

import re
from array import array
from typing import Any

import orjson

from serve.api.errors import ApiError
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.sse import DONE, encode_event, event_data, split_events
from serve.protocol import DeliveredOutput

_ERROR_START = b'{"error"'
_SERVER_ERROR_TYPES = ("server_error", "service_unavailable_error", "InternalServerError")
_ABORT_REASONS = ("abort", "error")
_ABORTED_MESSAGE = "The engine gave the request up."
_FINISH_REASON = re.compile(rb'"finish_reason": ?"([^"]*)')
_POSSIBLE_ENDING = re.compile(rb'\{"error"|\[DONE]|"finish_reason": ?"')
_TEXT_FIELDS = {"role", "content"}


def _parse_server_error(data: bytes) -> ApiError | None:
    """Returns the error in an event's data, if it is one that another replica might not have."""
    try:
        error = orjson.loads(data)["error"]
        if error.get("type") in _SERVER_ERROR_TYPES or error.get("code") in range(500, 600):
            return ApiError.from_body(502, data)
    except (ValueError, AttributeError):
        pass  # not in OpenAI's shape, so it is left to the client
    return None


class PlainStream:
    """Passes on a stream that cannot be resumed, unchanged, up to any server error."""

    complete = False  # it is relayed until the replica ends it

    def __init__(self, path: str) -> None:
        self.may_end = path not in (CHAT, COMPLETIONS)  # we know only how these two end
        self.server_error: ApiError | None = None

    def feed(self, events: bytes) -> bytes:
        if not _POSSIBLE_ENDING.search(events):
            return events
        output = b""
        for event in split_events(events):
            for data in event_data(event):
                self._note_ending(data)
                if self.server_error:
                    return output
            output += event
        return output

    def _note_ending(self, data: bytes) -> None:
        finish_reasons = [reason.decode("latin-1") for reason in _FINISH_REASON.findall(data)]
        if data.startswith(_ERROR_START):
            self.server_error = _parse_server_error(data)
            self.may_end = True
        elif any(reason in _ABORT_REASONS for reason in finish_reasons):
            self.server_error = ApiError(502, _ABORTED_MESSAGE)
        elif finish_reasons or data.startswith(DONE):
            self.may_end = True


class ResumableStream:
    """Joins the streams of all the replicas that work on one answer into one for the client.

    Each chunk has one choice, with its token ids. The ids are recorded, and are taken out unless
    the client asked for them.
    """

    may_end = False  # only `[DONE]` finishes it; the end of the stream before that is a failure

    def __init__(self, client_wants_ids: bool) -> None:
        self.complete = False
        self.can_resume = True
        self.server_error: ApiError | None = None
        self._client_wants_ids = client_wants_ids
        self._id_and_created: dict[str, Any] = {}  # the first replica's, which every chunk keeps
        self._text = bytearray()
        self._prompt_token_ids = array("I")
        self._token_ids = array("I")
        # Tokens after this many have shown no text yet, and may end in the middle of a character.
        self._delivered_tokens = 0
        # The first events are held until there is text, so a failure among them is a plain retry.
        self._held_opening = b""
        # The last events are held until `[DONE]`, so a failure among them leaves a token to resume.
        self._held_ending = b""

    def feed(self, events: bytes) -> bytes:
        output = b""
        for data in event_data(events):
            if data.startswith(_ERROR_START):
                self.server_error = _parse_server_error(data)
                if self.server_error:
                    return output
                self.complete = True
                return output + encode_event(data)
            if data.startswith(b"{"):
                output += self._feed_chunk(orjson.loads(data))
                if self.server_error:
                    return output
            elif data == DONE and self._held_ending:
                self.complete = True
                return output + self._held_opening + self._held_ending + encode_event(DONE)
        return output

    def rewind_to_delivered(self) -> DeliveredOutput:
        """Forgets what the client has not received, and returns what it has."""
        self.keep_tokens(self._delivered_tokens)
        self._held_ending = b""
        self.server_error = None
        return DeliveredOutput(
            text=self._text.decode(),
            token_ids=self._token_ids.tolist(),
            prompt_token_ids=self._prompt_token_ids.tolist(),
        )

    def keep_tokens(self, count: int) -> None:
        """Forgets the token ids after the first `count`, since the next replica sends them anew."""
        del self._token_ids[count:]
        self._delivered_tokens = len(self._token_ids)

    def _feed_chunk(self, chunk: dict[str, Any]) -> bytes:
        if not self._id_and_created:
            self._id_and_created = {"id": chunk["id"], "created": chunk["created"]}
        chunk |= self._id_and_created
        if not chunk["choices"]:  # the usage
            self._held_ending += encode_event(orjson.dumps(chunk))
            return b""
        choice = chunk["choices"][0]
        token_ids = choice.get("token_ids")
        # Completions have the prompt's ids in the choice, and chat completions beside it.
        if prompt_token_ids := choice.get("prompt_token_ids") or chunk.get("prompt_token_ids"):
            self._prompt_token_ids = array("I", prompt_token_ids)
        if not self._client_wants_ids:
            choice.pop("token_ids", None)
            choice.pop("prompt_token_ids", None)
            chunk.pop("prompt_token_ids", None)
        event = encode_event(orjson.dumps(chunk))
        if finish_reason := choice.get("finish_reason"):
            if finish_reason in _ABORT_REASONS:
                self.server_error = ApiError(502, _ABORTED_MESSAGE)
            self._held_ending += event
            return b""
        self._record(choice, token_ids)
        if self.can_resume and not self._text:
            self._held_opening += event
            return b""
        opening, self._held_opening = self._held_opening, b""
        return opening + event

    def _record(self, choice: dict[str, Any], token_ids: list[int] | None) -> None:
        delta = choice.get("delta")
        if delta is None:
            text = choice["text"]
        else:
            text = delta.get("content")
            # Reasoning and tool calls come from a parser, whose state is lost with its replica.
            for name, value in delta.items():
                if value and name not in _TEXT_FIELDS:
                    self.can_resume = False
        if token_ids:
            self._token_ids.extend(token_ids)
        if text:
            self._text += text.encode()
            self._delivered_tokens = len(self._token_ids)
