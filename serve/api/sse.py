"""Reads and writes server-sent events, the format of every streamed answer."""

import re
from collections.abc import Iterator

DONE = b"[DONE]"  # the data of the last event of an OpenAI stream
MAX_EVENT_BYTES = 16 << 20
_EVENT_END = re.compile(rb"\n\r?\n")  # a blank line


class BrokenStream(Exception):
    """The stream ended inside an event, or an event is over the size limit."""


class EventReader:
    """Cuts the bytes of a stream at the ends of its events, however the network has split them."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that this chunk completes, unchanged; empty if it completes none."""
        data = self._partial + chunk
        if data.endswith(b"\n\n"):  # as nearly every read does
            self._partial = b""
            return data
        end = max((match.end() for match in _EVENT_END.finditer(data)), default=0)
        self._partial = data[end:]
        if len(self._partial) > MAX_EVENT_BYTES:
            raise BrokenStream("an event has no end")
        return data[:end]

    def finish(self) -> bytes:
        """Returns a last event that lacks only its blank line, which some servers leave out."""
        data, self._partial = self._partial, b""
        if data.endswith((b"\n", DONE)):
            return data + b"\n\n"
        if data:
            raise BrokenStream("the stream ended inside an event")
        return b""


def split_events(events: bytes) -> Iterator[bytes]:
    """Yields complete events one by one, unchanged, each with the blank line that ends it."""
    start = 0
    for match in _EVENT_END.finditer(events):
        yield events[start : match.end()]
        start = match.end()


def event_data(events: bytes) -> Iterator[bytes]:
    """Yields the value of each `data` line of complete events, and skips comments and other fields.

    Model servers write each JSON object on one line, so lines are not joined.
    """
    for line in events.split(b"\n"):
        if line.startswith(b"data:"):
            yield line.removeprefix(b"data:").strip()


def encode_event(data: bytes, name: bytes = b"") -> bytes:
    """Returns the event that carries one line of data."""
    return b"event: %b\ndata: %b\n\n" % (name, data) if name else b"data: %b\n\n" % data


def encode_comment(text: bytes) -> bytes:
    """Returns a one-line comment, which clients ignore."""
    return b": %b\n\n" % text
