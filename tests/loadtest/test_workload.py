import pytest

from headrace_core.errors import BadInput
from loadtest.generator.client import prompt_for
from loadtest.workload import (
    Lengths,
    ScheduledRequest,
    from_requests,
    from_steps,
    parse_steps,
    shuffled,
)


def test_steps_ramps_and_bursts_have_their_rates_and_a_seed_fixes_them():
    steps, lengths = parse_steps("100s@20, burst@50, 100s@0-40"), Lengths(100, 10, spread=0.5)
    workload = from_steps(steps, lengths, 1)
    counts = [sum(a <= r.at_s < a + 50 for r in workload.requests) for a in range(0, 200, 50)]
    assert counts == pytest.approx([1000, 1000, 550, 1500], rel=0.1)
    assert sum(request.at_s == 100 for request in workload.requests) == 50
    mean_prompt_tokens = sum(r.prompt_tokens for r in workload.requests) / sum(counts)
    assert mean_prompt_tokens == pytest.approx(100, rel=0.03)
    assert workload == from_steps(steps, lengths, 1)
    assert workload != from_steps(steps, lengths, 2)


@pytest.mark.parametrize(
    "text", ["", "60s", "60s@", "@2", "60x@2", "60s@-1", "60s@nan", "burst@1.5"]
)
def test_bad_steps_are_refused(text):
    with pytest.raises(BadInput, match="write it like"):
        parse_steps(text)


def test_scaling_a_trace_changes_rate_and_duration_independently():
    requests = [ScheduledRequest(second, 1, 1) for second in range(1001)]
    scaled = from_requests(requests, 0, rate_scale=5, time_scale=0.5)
    assert (len(scaled.requests), scaled.duration_s) == (pytest.approx(2500, rel=0.03), 500)


@pytest.mark.parametrize("size", [16, 512])
def test_prompts_share_the_prefixes_that_the_trace_says(size):
    requests = [ScheduledRequest(0, 1100, 1, (7, 3, last), size) for last in (8, 9)]
    first, second = (prompt_for(request, str(request)).split() for request in requests)
    assert len(first) == 1100
    assert first[: 2 * size] == second[: 2 * size]
    assert first[2 * size : 2 * size + 4] != second[2 * size : 2 * size + 4]


def test_shuffling_keeps_the_times_and_moves_requests_only_a_little():
    recorded = from_requests([ScheduledRequest(second, second, 1) for second in range(100)], 0)
    requests = shuffled(recorded, 1).requests
    assert [request.at_s for request in requests] == list(range(100))
    assert sorted(request.prompt_tokens for request in requests) == list(range(100))
    assert 0 < max(abs(request.prompt_tokens - request.at_s) for request in requests) < 16
    assert requests != shuffled(recorded, 2).requests
