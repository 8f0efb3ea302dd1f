"""Tests the scheduler of the native engines."""

from hypothesis import given
from hypothesis import strategies as st

from serve.engines.native.schedule import SamplingParams, SchedulerLimits, Sequence, schedule


def sequence(length, computed=0):
    return Sequence([0] * length, length, SamplingParams(1), num_computed_tokens=computed)


def limits(max_sequences=8, prefill_budget_tokens=128, kv_cache_tokens=10_000):
    return SchedulerLimits(max_sequences, prefill_budget_tokens, kv_cache_tokens)


def test_a_long_prefill_is_chunked_beside_decodes_and_short_prefills():
    decoding, long, short = sequence(50, computed=49), sequence(5000), sequence(20)
    batch = schedule([decoding, long, short], limits())
    assert dict(batch.scheduled) == {decoding: 1, long: 108, short: 20}


def test_the_newest_are_preempted_when_the_kv_cache_or_the_batch_is_full():
    first, second, third = (sequence(100, computed=99) for _ in range(3))
    assert schedule([first, second, third], limits(kv_cache_tokens=250)).waiting == [third]
    assert schedule([first, second, third], limits(max_sequences=1)).waiting == [second, third]


@given(st.lists(st.integers(1, 300), min_size=1), st.integers(1, 64), st.integers(1, 500))
def test_a_step_keeps_its_token_budget_and_the_oldest_always_runs(lengths, budget, kv_cache_tokens):
    sequences = [sequence(length) for length in lengths]
    batch = schedule(sequences, limits(8, budget, kv_cache_tokens))
    scheduled = dict(batch.scheduled)
    assert sequences[0] in scheduled
    assert all(1 <= count <= len(s.tokens) for s, count in scheduled.items())
    assert sum(count for s, count in scheduled.items() if len(s.tokens) > 1) <= budget
