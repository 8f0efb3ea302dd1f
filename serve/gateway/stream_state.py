"""Follows a replica's stream: whether it failed, and what another replica needs to resume it.

`PlainStream` and `ResumableStream` have the same interface. `feed` takes complete events and
returns what the client is to get for them. After each call:

- `server_error` is set if the replica reported an error that calls for failover. Neither that
  event nor anything after it was returned.
- `complete` is true if what was returned ends the answer.
- `may_end` is true if the answer is whole should the replica end the stream here.
"""

from array import array
from typing import Any

import orjson

from serve.api.apis.api import ABORT_REASONS, Api, Json, aborted
from serve.api.apis.completions import Completions
from serve.api.errors import ApiError
from serve.api.sse import DONE, MAX_EVENT_BYTES, encode_event, event_data, split_events
from serve.gateway.meter import Meter
from serve.protocol import DeliveredOutput

_ERROR_START = b'{"error"'
_TEXT_FIELDS = {"role", "content"}
_COMPLETIONS = Completions()


def _parse(data: bytes) -> Json:
    """Returns an event's object. Any other data is left to the client, and counts as empty."""
    try:
        event = orjson.loads(data)
    except ValueError:
        return {}
    return event if isinstance(event, dict) else {}


class PlainStream:
    """Passes on a stream that cannot be resumed, up to any server error."""

    complete = False  # it is relayed until the replica ends it

    def __init__(self, api: Api, meter: Meter) -> None:
        self.may_end = False
        self.server_error: ApiError | None = None
        self._api, self._meter = api, meter
        # The first events are held until the model has run, so a failure before that is retried.
        self._held_opening: bytes | None = b""

    def feed(self, events: bytes) -> bytes:
        if self._held_opening is None and not self._is_notable(events):
            return events
        output = b""
        for event in split_events(events):
            output += self._feed_event(event)
            if self.server_error:
                break
        return output

    def _is_notable(self, events: bytes) -> bool:
        return DONE in events or bool(self._api.notable_event.search(events))

    def _feed_event(self, event: bytes) -> bytes:
        data = next(event_data(event), b"")
        parsed = _parse(data)
        self.server_error = self._api.server_error(parsed)
        if self.server_error:
            return b""
        if data == DONE or self._api.is_last(parsed):
            self.may_end = True
            # One choice's finish reason does not end the others.
            self._meter.is_complete |= not parsed.get("choices") and not parsed.get("error")
        if data == DONE and (chunk := self._meter.missing_usage_chunk()):
            event = encode_event(orjson.dumps(chunk)) + event
        usage = parsed.get("usage", ...)
        if not self._meter.read_event(parsed):
            return b""
        if parsed.get("usage", ...) is not usage:
            event = encode_event(orjson.dumps(parsed))
        if self._held_opening is None:
            return event
        if self._api.is_opening(parsed) and len(self._held_opening) < MAX_EVENT_BYTES:
            self._held_opening += event
            return b""
        opening, self._held_opening = self._held_opening, None
        return opening + event


class ResumableStream:
    """Joins the streams of all the replicas that work on one answer into one for the client.

    Each chunk has one choice, with its token ids. The ids are recorded, and are taken out unless
    the client asked for them.
    """

    may_end = False  # only `[DONE]` finishes it; the end of the stream before that is a failure

    def __init__(self, meter: Meter, client_wants_ids: bool) -> None:
        self.complete = False
        self.can_resume = True
        self.server_error: ApiError | None = None
        self._meter, self._client_wants_ids = meter, client_wants_ids
        self._id_and_created: dict[str, Any] = {}  # the first replica's, which every chunk keeps
        self._text = bytearray()
        self._prompt_token_ids = array("I")
        self._token_ids = array("I")
        # Tokens after this many have shown no text yet, and may end in the middle of a character.
        self._delivered_tokens = 0
        # The first events are held until there is text, so a failure among them is a plain retry.
        self._held_opening = b""
        # The last events are held until `[DONE]`, so a failure among them leaves a token to resume.
        self._held_ending: list[Json] = []

    def feed(self, events: bytes) -> bytes:
        output = b""
        for data in event_data(events):
            if data.startswith(_ERROR_START):
                self.server_error = _COMPLETIONS.server_error(_parse(data))
                if self.server_error:
                    return output
                self.complete = True
                return output + encode_event(data)
            if data.startswith(b"{"):
                output += self._feed_chunk(orjson.loads(data))
                if self.server_error:
                    return output
            elif data == DONE and self._held_ending:
                self.complete = self._meter.is_complete = True
                ending = [*map(orjson.dumps, self._held_ending), DONE]
                return output + self._held_opening + b"".join(map(encode_event, ending))
        return output

    def rewind_to_delivered(self) -> DeliveredOutput:
        """Forgets what the client has not received, and returns what it has."""
        self.keep_tokens(self._delivered_tokens)
        self._held_ending = []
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
        is_wanted = self._meter.read_event(chunk)
        if not chunk["choices"]:  # the usage
            if is_wanted:
                self._held_ending.append(chunk)
            elif self._held_ending and (fingerprint := chunk.get("system_fingerprint")):
                self._held_ending[-1]["system_fingerprint"] = (
                    fingerprint  # vLLM's last chunk has it
                )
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
        if finish_reason := choice.get("finish_reason"):
            if finish_reason in ABORT_REASONS:
                self.server_error = aborted()
            self._held_ending.append(chunk)
            return b""
        event = encode_event(orjson.dumps(chunk))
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
