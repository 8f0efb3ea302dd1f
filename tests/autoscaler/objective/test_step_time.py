"""Tests the fit of the step time."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoscaler.policy.objective.batch_curve import BatchBins, BatchCurve
from autoscaler.policy.objective.step_time import StepTime, StepTimeFit
from tests.autoscaler.objective.timings import ENGINE, timing

ENGINES = st.builds(
    StepTime,
    fixed_s=st.floats(0.002, 0.5),
    sequence_s=st.floats(0, 0.02),
    prefill_token_s=st.floats(0, 0.002),
    context_token_s=st.floats(0, 1e-6),
)


def step_s(engine, batch, prefill=0, context=0):
    sequence_s = engine.sequence_s + context * engine.context_token_s
    return engine.fixed_s + batch * sequence_s + prefill * engine.prefill_token_s


@given(ENGINES, st.integers(0, 1000), st.booleans())
def test_any_linear_engine_is_recovered_through_noise(engine, seed, sees_first_tokens):
    rng, fit = random.Random(seed), StepTimeFit()
    for context in (300, 3000):
        timings = []
        for _ in range(200):
            batch, output = rng.uniform(1, 40), rng.randint(20, 400)
            others = rng.uniform(0, 4) * batch * output
            item = timing(batch, rng.randint(50, 4000), output, others, engine, context)
            item.total_s += (item.total_s - item.first_token_s) * rng.gauss(0, 0.03)
            item.first_token_s = item.first_token_s if sees_first_tokens else None
            timings.append(item)
        fit.add(timings, context)
    fitted = fit.solve()
    assert min(fitted) >= 0
    for point in ((20, 40, 300), (30, 20, 3000), (50, 150, 1000)):
        assert step_s(fitted, *point) == pytest.approx(step_s(engine, *point), rel=0.05)


def test_a_batch_that_never_varied_is_taken_to_be_costly():
    fit = StepTimeFit()
    fit.add([timing(batch=4)] * 500, 600)
    fitted = fit.solve()
    assert step_s(fitted, 4, context=600) == pytest.approx(step_s(ENGINE, 4), rel=0.01)
    assert step_s(fitted, 16, context=600) > 1.5 * step_s(ENGINE, 16)


def curve_of(bins):
    return BatchCurve(bins.known, ENGINE, context_tokens=0).step_s


def add_requests(bins, batches, fixed_s):
    for batch in batches:
        bins.add(timing(batch, engine=ENGINE._replace(fixed_s=fixed_s(batch), sequence_s=0)), 0)


def with_knee_s(batch):
    return 0.02 + 0.002 * max(0, batch - 24)


def test_the_curve_has_a_knee_and_keeps_it_through_a_quiet_night():
    bins = BatchBins()
    add_requests(bins, [*range(4, 41)] * 5, with_knee_s)
    add_requests(bins, [1, 2] * 5000, with_knee_s)
    for batch in (1, 12, 20, 30, 40, 50):
        assert curve_of(bins)(batch) == pytest.approx(with_knee_s(batch), rel=0.02)


def test_an_engine_that_has_slowed_is_followed():
    bins = BatchBins()
    add_requests(bins, [45, 55] * 500, lambda batch: 0.02)
    add_requests(bins, [45, 55] * 500, lambda batch: 0.04)
    assert curve_of(bins)(50) == pytest.approx(0.04, rel=0.02)


@given(st.lists(st.tuples(st.floats(1, 256), st.floats(0.001, 1)), min_size=1, max_size=30))
def test_a_larger_batch_is_never_faster_whatever_was_measured(measured):
    bins = BatchBins()
    for batch, fixed_s in measured:
        add_requests(bins, [batch] * 3, lambda _, fixed_s=fixed_s: fixed_s)
    steps_s = [round(curve_of(bins)(batch), 9) for batch in range(1, 300)]
    assert steps_s[0] > 0 and steps_s == sorted(steps_s)
