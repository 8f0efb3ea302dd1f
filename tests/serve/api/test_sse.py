from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve.api.sse import (
    DONE,
    MAX_EVENT_BYTES,
    BrokenStream,
    EventReader,
    encode_comment,
    encode_event,
    event_data,
    split_events,
)

# Each is one line, made of what could be mistaken for framing.
DATA = st.lists(
    st.sampled_from([b"{}", b"data: x", b":", b"\\n\\n", DONE, "é".encode()]),
    min_size=1,
    max_size=3,
).map(b"".join)


@st.composite
def streams(draw):
    """Draws the data of some events, and those events in any of the spellings that servers use."""
    data = draw(st.lists(DATA, max_size=6))
    newline = draw(st.sampled_from([b"\n", b"\r\n"]))
    events = []
    for item in data:
        other_lines = draw(st.sampled_from([[], [b"event: delta"], [b": data: no", b"id: 1"]]))
        field = draw(st.sampled_from([b"data: ", b"data:"]))
        events.append(newline.join([*other_lines, field + item, b"", b""]))
    return data, events


@given(streams(), st.lists(st.integers(0, 300)))
def test_each_event_comes_whole_with_its_last_byte_however_the_stream_is_split(stream, offsets):
    _, events = stream
    sent = b"".join(events)
    reader, received = EventReader(), []
    for start, end in pairwise(sorted([0, *offsets, len(sent)])):
        complete = reader.feed(sent[start:end])
        assert b"".join(split_events(complete)) == complete
        received += split_events(complete)
        count = sum(len(b"".join(events[: index + 1])) <= end for index in range(len(events)))
        assert received == events[:count]
    assert reader.finish() == b""


@given(streams())
def test_only_data_lines_are_data(stream):
    data, events = stream
    assert list(event_data(b"".join(events))) == data


@given(st.lists(DATA))
def test_what_is_written_is_read_back_without_its_comments(data):
    sent = b"".join(encode_comment(item) + encode_event(item) for item in data)
    assert list(event_data(EventReader().feed(sent))) == data


@pytest.mark.parametrize("ending", [b"data: [DONE]", b"data: [DONE]\n", b"data: [DONE]\r\n"])
def test_the_last_event_may_lack_its_blank_line(ending):
    reader = EventReader()
    assert reader.feed(b"data: 1\n\n" + ending) == b"data: 1\n\n"
    (last,) = split_events(reader.finish())
    assert list(event_data(last)) == [DONE]


def test_a_stream_that_ends_inside_a_line_is_broken():
    reader = EventReader()
    assert reader.feed(b'data: {"te') == b""
    with pytest.raises(BrokenStream, match="inside an event"):
        reader.finish()


def test_an_event_without_an_end_is_not_buffered_for_ever():
    reader = EventReader()
    assert reader.feed(b"x" * MAX_EVENT_BYTES) == b""
    with pytest.raises(BrokenStream, match="no end"):
        reader.feed(b"x")
