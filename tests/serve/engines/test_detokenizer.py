"""Tests incremental detokenization and stop strings."""

from hypothesis import given
from hypothesis import strategies as st

from serve.engines.native.detokenizer import Detokenizer, StopStringFilter

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=20)


@given(TEXT, TEXT, st.lists(st.integers(1, 5), min_size=1))
def test_streams_carry_whole_characters_however_tokens_split_them(prompt, answer, sizes):
    vocabulary = [bytes([byte]) for byte in prompt.encode()]
    start, remaining = len(vocabulary), answer.encode()
    while remaining:
        size = sizes[len(vocabulary) % len(sizes)]
        vocabulary.append(remaining[:size])
        remaining = remaining[size:]

    def decode(tokens):
        return b"".join(vocabulary[token] for token in tokens).decode(errors="replace")

    detokenizer = Detokenizer(decode, range(start))
    assert "".join(detokenizer.add(token) for token in range(start, len(vocabulary))) == answer


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_a_stop_string_is_found_however_chunks_split_it(chunks, stops):
    stop_filter, sent = StopStringFilter(stops), ""
    for chunk in chunks:
        sent += stop_filter.add(chunk)
        if stop_filter.stopped:
            break
    sent += stop_filter.flush()
    text = "".join(chunks)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    end = next(ends, None)
    longest = max((len(stop) for stop in stops if text[:end].endswith(stop)), default=0)
    assert sent == (text if end is None else text[: end - longest])
