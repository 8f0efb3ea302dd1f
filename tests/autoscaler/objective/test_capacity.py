"""Tests the capacity that a step time and a mix of requests give."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoscaler.policy.objective.attainment import Limits
from autoscaler.policy.objective.batch_curve import BatchBin
from autoscaler.policy.objective.capacity import ReplicaModel, find_capacity
from autoscaler.policy.objective.latency import LatencyModel
from autoscaler.policy.objective.requests import RecentRequests
from autoscaler.policy.objective.residuals import Residuals, Tail
from tests.autoscaler.objective.timings import ENGINE, timing

LIMITS = Limits(ttft_s=2, tpot_s=0.05)


def capacity(limits=LIMITS, budget=0.01, replicas=4, slots=256, engine=ENGINE, **request):
    requests = RecentRequests()
    requests.add([timing(**request)], now_s=0)
    alone = BatchBin(1, engine.fixed_s + engine.sequence_s, 0, 0, steps=1, requests=1)
    model = ReplicaModel(LatencyModel(engine, [alone], requests.mix()), Tail(), Tail(), slots)
    return find_capacity(model, limits, budget, replicas, correction=1)


def test_it_lies_somewhat_under_the_batch_at_which_the_mean_reaches_the_limit():
    batch_at_limit = (0.05 - 0.02) / (0.0002 + 0.0001 * 500 / 200)
    assert 0.5 * batch_at_limit < capacity() < 0.8 * batch_at_limit


def test_it_follows_prompts_answers_and_cache_hits():
    assert capacity(prompt=4000) < capacity() / 3
    assert capacity(output=50) < capacity() / 2
    assert capacity(prompt=4000, cached_tokens=3500) == pytest.approx(capacity())


def test_a_small_fleet_and_a_high_percentage_need_more_headroom():
    assert capacity(replicas=1) < capacity(replicas=8)
    assert capacity(budget=0.001) < capacity(budget=0.1)


@pytest.mark.parametrize("limits", [Limits(ttft_s=2), Limits(tpot_s=1)])
def test_it_leaves_room_under_the_most_that_a_replica_admits(limits):
    assert 4 < capacity(limits, slots=8) < 7.7


@given(st.floats(0.001, 10), st.floats(0.001, 1), st.integers(1, 30_000), st.integers(1, 4000))
def test_a_looser_objective_never_gives_less(ttft_s, tpot_s, prompt, output):
    request = {"prompt": prompt, "output": output}
    idle = timing(**request)
    tight = Limits(1.3 * idle.first_token_s + ttft_s, 0.027 + tpot_s)
    loose = Limits(2 * tight.ttft_s, 2 * tight.tpot_s)
    assert 0 < capacity(tight, **request) <= 1.01 * capacity(loose, **request) <= 1.01 * 256


def test_steady_lengths_are_averaged_and_a_shift_is_followed_at_once():
    rng, requests = random.Random(0), RecentRequests()

    def add(count, prompt):
        requests.add([timing(prompt=prompt * rng.lognormvariate(0, 0.5)) for _ in range(count)], 0)

    for _ in range(50):
        add(20, 500)
    assert len(requests.timings) == 1000
    add(40, 2000)
    assert requests.mix().prefill_tokens > 1800


@pytest.mark.parametrize(("tokens_per_s", "growth"), [(0, 1), (-1, 1), (1, 1200 / 1050)])
def test_only_prompts_that_surely_grow_are_projected(tokens_per_s, growth):
    rng, requests = random.Random(0), RecentRequests()
    for now_s in range(100):
        prompts = [1000 + tokens_per_s * now_s + rng.gauss(0, 100) for _ in range(10)]
        requests.add([timing(prompt=prompt, output=1) for prompt in prompts], now_s)
    assert requests.prefill_growth(at_s=200) == pytest.approx(growth, rel=0.03)


@pytest.mark.parametrize(("bursts", "widened"), [(1, False), (10, True)])
def test_one_burst_is_left_out_of_the_tail_and_frequent_ones_are_not(bursts, widened):
    residuals = Residuals()
    for second in range(600):
        residuals.add(0, second)
    for burst in range(bursts):
        for _ in range(100):
            residuals.add(50, 60 * burst)
    assert (residuals.tail().share_over(10) > 0.01) == widened
