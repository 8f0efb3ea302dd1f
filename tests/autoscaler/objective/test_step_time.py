"""Tests the fit of the step time."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
        fit.add(timings, context, capacity=None, elapsed_s=5)
    fitted = fit.solve()
    assert min(fitted) >= 0
    for point in ((20, 40, 300), (30, 20, 3000), (50, 150, 1000)):
        assert step_s(fitted, *point) == pytest.approx(step_s(engine, *point), rel=0.05)


def test_a_batch_that_never_varied_is_taken_to_be_costly():
    fit = StepTimeFit()
    fit.add([timing(batch=4)] * 500, 600, capacity=None, elapsed_s=5)
    fitted = fit.solve()
    assert step_s(fitted, 4, context=600) == pytest.approx(step_s(ENGINE, 4), rel=0.01)
    assert step_s(fitted, 16, context=600) > 1.5 * step_s(ENGINE, 16)


def test_a_quiet_night_does_not_erase_what_was_seen_near_the_capacity():
    steep, fit = ENGINE._replace(sequence_s=0.002), StepTimeFit()
    for _ in range(120):
        fit.add([timing(batch, engine=steep) for batch in range(40, 60)], 0, 50, elapsed_s=5)
    for _ in range(8 * 720):
        fit.add([timing(1), timing(2)], 0, 50, elapsed_s=5)
    assert step_s(fit.solve(), 50) == pytest.approx(step_s(steep, 50), rel=0.02)


def test_an_engine_that_has_slowed_is_followed():
    slow, fit = ENGINE._replace(fixed_s=0.04), StepTimeFit()
    for engine in (ENGINE, slow):
        for _ in range(480):
            fit.add([timing(batch, engine=engine) for batch in (45, 55)], 0, 50, elapsed_s=5)
    assert step_s(fit.solve(), 50) == pytest.approx(step_s(slow, 50), rel=0.03)
