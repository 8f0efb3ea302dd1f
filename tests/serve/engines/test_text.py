from hypothesis import given
from hypothesis import strategies as st

from serve.engines.native.schedule import Limits, plan_step
from serve.engines.native.sequence import Sampling, Sequence
from serve.engines.native.text import Detokenizer, StopStringFilter

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=20)


@given(TEXT, TEXT, st.lists(st.integers(1, 5), min_size=1))
def test_streams_carry_whole_characters_however_tokens_split_them(prompt, answer, sizes):
    vocabulary = [bytes([byte]) for byte in prompt.encode()]
    start, rest = len(vocabulary), answer.encode()
    while rest:
        size = sizes[len(vocabulary) % len(sizes)]
        vocabulary.append(rest[:size])
        rest = rest[size:]

    def decode(tokens):
        return b"".join(vocabulary[token] for token in tokens).decode(errors="replace")

    detokenizer = Detokenizer(decode, range(start))
    assert "".join(detokenizer.add(token) for token in range(start, len(vocabulary))) == answer


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_a_stop_string_is_found_across_any_borders(pieces, stops):
    stop_filter, sent = StopStringFilter(stops), ""
    for piece in pieces:
        sent += stop_filter.add(piece)
        if stop_filter.stopped:
            break
    sent += stop_filter.flush()
    text = "".join(pieces)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    end = next(ends, None)
    longest = max((len(stop) for stop in stops if text[:end].endswith(stop)), default=0)
    assert sent == (text if end is None else text[: end - longest])


def sequence(length, computed=0):
    return Sequence([0] * length, length, Sampling(1), computed=computed)


def test_a_long_prompt_is_read_in_pieces_beside_the_others():
    generating, long, short = sequence(50, computed=49), sequence(5000), sequence(20)
    step = plan_step([generating, long, short], Limits(8, 128, 10_000))
    assert dict(step.work) == {generating: 1, long: 108, short: 20}


def test_the_newest_wait_when_memory_or_the_batch_is_full():
    first, second, third = (sequence(100, computed=99) for _ in range(3))
    assert plan_step([first, second, third], Limits(8, 128, 250)).waiting == [third]
    assert plan_step([first, second, third], Limits(1, 128, 999)).waiting == [second, third]


@given(st.lists(st.integers(1, 300), min_size=1), st.integers(1, 64), st.integers(1, 500))
def test_a_step_keeps_its_budget_and_the_oldest_always_moves(lengths, prompt_tokens, memory):
    sequences = [sequence(length) for length in lengths]
    work = dict(plan_step(sequences, Limits(8, prompt_tokens, memory)).work)
    assert sequences[0] in work
    assert all(1 <= length <= len(s.tokens) for s, length in work.items())
    assert sum(length for s, length in work.items() if len(s.tokens) > 1) <= prompt_tokens
