"""Reads a replica's stream: whether it failed, and what another would need to send the rest."""

import re
from array import array
from typing import Any

import orjson

from serve.api.errors import ApiError
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.request_context import DONE
from serve.protocol import DeliveredOutput

_DATA = b"data: "
_SERVER_FAULTS = ("server_error", "service_unavailable_error", "InternalServerError")
_FAULT = re.compile(rb'^data: ?\{"error"|"finish_reason": ?"(?:abort|error)"', re.M)
_ENDING = re.compile(rb'^data: ?\[DONE]|"finish_reason": ?"', re.M)
_BATCH = 32
_GAVE_UP = "The engine gave the request up."
_TEXT_ONLY = {"role", "content"}


def _server_fault(event: bytes) -> ApiError | None:
    """The error in this event, if it is one that another replica might not have."""
    data = event.removeprefix(b"data:").partition(b"\n")[0]
    try:
        error = orjson.loads(data)["error"]
        faulty = error.get("type") in _SERVER_FAULTS or error.get("code") in range(500, 600)
    except (ValueError, AttributeError):
        return None
    return ApiError.from_body(502, data) if faulty else None


class PlainStream:
    """A stream that cannot be resumed, and so is passed on as it is, up to any fault."""

    complete = False

    def __init__(self, path: str) -> None:
        self.may_end = path not in (CHAT, COMPLETIONS)
        self.fault: ApiError | None = None

    def edit(self, events: bytes) -> bytes:
        if found := _FAULT.search(events):
            start = events.rfind(b"\n", 0, found.start()) + 1
            is_error = start == found.start()
            self.fault = _server_fault(events[start:]) if is_error else ApiError(502, _GAVE_UP)
            if self.fault:
                return events[:start]
        self.may_end = self.may_end or bool(found or _ENDING.search(events))
        return events


class ResumableStream:
    """Reads the streams of one answer, which have one choice and its token ids."""

    may_end = False  # but by being complete

    def __init__(self, client_wants_ids: bool) -> None:
        self.complete = False
        self._resumable = True
        self.fault: ApiError | None = None
        self._client_wants_ids = client_wants_ids
        self._identity: dict[str, Any] = {}
        self._text = bytearray()
        self._prompt_ids, self._ids = array("I"), array("I")
        # Tokens past this have shown no text yet, and may end in the middle of a character.
        self._settled = 0
        # The last events go out together, so a cut among them is one before the last token.
        self._ending = b""
        # And the first wait for some text, so a cut among them is one before the answer.
        self._opening = b""
        self._unread: list[bytes] = []  # sent, and yet to be recorded
        self._as_they_come = not client_wants_ids  # whether events need no change but their ids

    @property
    def resumable(self) -> bool:
        self._catch_up()
        return self._resumable

    def edit(self, events: bytes) -> bytes:
        """What the client gets for these events. Nothing after a fault is passed on."""
        if edited := self.edit_ordinary(events):
            return edited
        self._catch_up()
        sent = b""
        for event in events.split(b"\n\n"):
            if event.startswith(b'data: {"error"'):
                self.fault = _server_fault(event)
                self.complete = not self.fault
                return sent if self.fault else sent + event + b"\n\n"
            if event.startswith(b"data: {"):
                sent += self._edit_chunk(orjson.loads(event[len(_DATA) :]))
                if self.fault:
                    break
            elif event == DONE[:-2] and self._ending:
                self.complete = True
                return sent + self._opening + self._ending + DONE
        return sent

    def edit_ordinary(self, events: bytes) -> bytes | None:
        """Nearly every read is one token in mid-answer. Parsing those in batches costs far less."""
        if self._as_they_come and self._text and events.find(b"\n") == len(events) - 2:
            head, _, tail = events.rpartition(b',"token_ids":[')
            if b'"finish_reason":null' in head:
                self._unread.append(events)
                if len(self._unread) >= _BATCH:
                    self._catch_up()
                return head + tail.partition(b"]")[2]
        return None

    def cut(self) -> DeliveredOutput:
        """Forgets what the client did not get, and returns what it did."""
        self._catch_up()
        self.rewind(self._settled)
        self._ending, self.fault, self._as_they_come = b"", None, False
        return DeliveredOutput(
            text=self._text.decode(),
            token_ids=self._ids.tolist(),
            prompt_token_ids=self._prompt_ids.tolist(),
        )

    def rewind(self, tokens: int) -> None:
        del self._ids[tokens:]
        self._settled = len(self._ids)

    def _catch_up(self) -> None:
        for event in self._unread:
            (choice,) = orjson.loads(event[len(_DATA) :])["choices"]
            self._record(choice, choice["token_ids"])
        self._unread.clear()

    def _edit_chunk(self, chunk: dict[str, Any]) -> bytes:
        if self._identity:
            chunk |= self._identity
        else:
            self._identity = {name: chunk[name] for name in ("id", "created")}
        choice = chunk["choices"][0] if chunk["choices"] else None
        if choice:
            take = dict.get if self._client_wants_ids else dict.pop
            ids = take(choice, "token_ids", None)
            if prompt_ids := take(choice, "prompt_token_ids", None) or take(
                chunk, "prompt_token_ids", None
            ):
                self._prompt_ids = array("I", prompt_ids)
            if not (finish_reason := choice.get("finish_reason")):
                self._record(choice, ids)
                self._opening += b"data: %b\n\n" % orjson.dumps(chunk)
                if self._resumable and not self._text:
                    return b""
                events, self._opening = self._opening, b""
                return events
            if finish_reason in ("abort", "error"):
                self.fault = ApiError(502, _GAVE_UP)
        self._ending += b"data: %b\n\n" % orjson.dumps(chunk)
        return b""

    def _record(self, choice: dict[str, Any], ids: list[int] | None) -> None:
        if (delta := choice.get("delta")) is None:
            text = choice["text"]
        else:
            text = delta.get("content")
            # Reasoning and tool calls come from a parser, whose state dies with its replica.
            if not delta.keys() <= _TEXT_ONLY and any(delta[k] for k in delta.keys() - _TEXT_ONLY):
                self._resumable = False
        if ids:
            self._ids.extend(ids)
        if text:
            self._text += text.encode()
            self._settled = len(self._ids)
