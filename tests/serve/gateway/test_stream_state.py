import orjson
from hypothesis import given
from hypothesis import strategies as st

from serve.gateway.stream_state import ResumableStream

TRAPS = ["", "a", "\n\n", "é]", ',"token_ids":[7]', '"finish_reason":null', 'data: {"error"']


def event(text, ids=None):
    choice = {"delta": {"content": text}, "finish_reason": None}
    choice |= {"token_ids": ids} if ids else {}
    return b"data: %b\n\n" % orjson.dumps({"id": "a", "created": 1, "choices": [choice]})


@given(st.lists(st.lists(st.sampled_from(TRAPS), min_size=1, max_size=2), max_size=50))
def test_however_events_arrive_the_client_gets_them_without_ids_and_the_cut_knows_them(reads):
    transcript, texts, sent = ResumableStream(client_wants_ids=False), [], b""
    for read in [["first"], *reads, ["last"]]:
        sent += transcript.edit(b"".join(event(t, [len(texts) + i]) for i, t in enumerate(read)))
        texts += read
    assert sent == b"".join(map(event, texts))
    delivered = transcript.cut()
    assert (delivered.text, delivered.token_ids) == ("".join(texts), list(range(len(texts))))
