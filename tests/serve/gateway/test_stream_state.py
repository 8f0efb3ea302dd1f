import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve.api.apis.completions import Completions
from serve.api.sse import EventReader
from serve.gateway.meter import Meter
from serve.gateway.stream_state import PlainStream, ResumableStream

# Texts that look like parts of the stream around them.
TEXTS = ["", "a", "\n\n", "é]", ',"token_ids":[7]', '"finish_reason":"abort"', 'data: {"error"']
API = Completions()
DONE_EVENT = b"data: [DONE]\n\n"


def event(text, token_ids=None, finish_reason=None):
    choice = {"delta": {"content": text}, "finish_reason": finish_reason}
    if token_ids:
        choice["token_ids"] = token_ids
    return b"data: %b\n\n" % orjson.dumps({"id": "a", "created": 1, "choices": [choice]})


def events_with_ids(texts, first_id=0):
    return b"".join(event(text, [token_id]) for token_id, text in enumerate(texts, first_id))


@given(st.lists(st.lists(st.sampled_from(TEXTS), min_size=1, max_size=2), max_size=50))
def test_however_events_arrive_the_client_gets_them_without_ids_and_they_are_recorded(reads):
    stream, texts, output = ResumableStream(Meter(API), client_wants_ids=False), [], b""
    for read in [["first"], *reads, ["last"]]:
        output += stream.feed(events_with_ids(read, first_id=len(texts)))
        texts += read
    assert output == b"".join(map(event, texts))
    delivered = stream.rewind_to_delivered()
    assert (delivered.text, delivered.token_ids) == ("".join(texts), list(range(len(texts))))


def test_a_stream_that_is_cut_at_any_byte_resumes_to_the_same_answer():
    texts = ["first", "é]", "\n\n", "last"]
    ending = event("", finish_reason="length") + DONE_EVENT
    sent = events_with_ids(texts) + ending
    for cut in range(len(sent)):
        stream, reader = ResumableStream(Meter(API), client_wants_ids=False), EventReader()
        output = stream.feed(reader.feed(sent[: cut // 2]))
        output += stream.feed(reader.feed(sent[cut // 2 : cut]))
        delivered_count = len(stream.rewind_to_delivered().token_ids)
        output += stream.feed(events_with_ids(texts[delivered_count:], delivered_count) + ending)
        assert output == b"".join(map(event, texts)) + ending, cut
        assert stream.complete


def test_a_client_that_asked_for_token_ids_gets_them():
    sent = events_with_ids(["a", "b"])
    assert ResumableStream(Meter(API), client_wants_ids=True).feed(sent) == sent


@given(st.lists(st.sampled_from([*TEXTS, "[DONE]"])))
def test_no_text_ends_a_plain_stream_or_is_changed_in_it(texts):
    stream, sent = PlainStream(API, Meter(API)), b": comment\n\n" + b"".join(map(event, texts))
    assert stream.feed(sent) == sent
    assert not stream.server_error
    assert not stream.may_end


@pytest.mark.parametrize(
    "ending",
    [
        DONE_EVENT,
        b"data:[DONE]\r\n\r\n",
        event("", finish_reason="stop"),
        b'data: {"error": {"message": "too long", "code": 400}}\n\n',
    ],
    ids=["done", "done with CRLF", "finish reason", "the request's own error"],
)
def test_a_plain_stream_may_end_after_a_last_event(ending):
    stream = PlainStream(API, Meter(API))
    assert stream.feed(event("a") + ending) == event("a") + ending
    assert stream.may_end
    assert not stream.server_error


def test_a_plain_stream_stops_before_the_whole_event_of_a_server_error():
    stream = PlainStream(API, Meter(API))
    error = b'event: error\ndata: {"error": {"message": "dead", "code": 500}}\n\n'
    assert stream.feed(event("a") + error + DONE_EVENT) == event("a")
    assert str(stream.server_error) == "dead"
