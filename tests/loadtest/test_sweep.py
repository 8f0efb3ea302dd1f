import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.generator.sweep import (
    SweepLevel,
    engine_limit,
    fit_error,
    fit_profile,
    next_concurrency,
    recommend_target,
)
from loadtest.results import Objective
from loadtest.simulator.simulation import Simulation
from loadtest.workload import ScheduledRequest
from serve.engines.profile import read_profile
from tests.loadtest.test_simulator import setup
from tests.testbed.product import QUICK, headrace, replica


def test_a_profile_is_recovered_from_its_own_levels():
    def level(users):
        per_token_s = 0.02 + 0.001 * users + 0.0002 * 500 * (users - 1) / 100
        return SweepLevel(
            concurrency=users,
            attainment=1 if users < 64 else 0.5,
            first_token_s=0.021 + 0.0002 * 500,
            per_token_s=per_token_s,
            prompt_tokens=500,
            output_tokens=100,
            peak_decoding=users,
        )

    levels = [level(users) for users in (1, 2, 4, 8, 16, 32, 64)]
    profile = fit_profile(levels)
    fitted = profile.step_s, profile.step_per_sequence_s, profile.prompt_token_s
    assert fitted == pytest.approx((0.02, 0.001, 0.0002))
    assert fit_error(profile, levels) < 1e-9
    assert recommend_target(levels, Objective()) == 22


@given(st.integers(0, 300), st.integers(1, 300))
def test_the_levels_close_in_on_the_edge(edge, limit):
    passed, missed, tried = 0, None, []
    while users := next_concurrency(passed, missed, limit):
        tried.append(users)
        passed, missed = (users, missed) if users <= edge else (passed, users)
    assert min(edge, limit) * 15 / 16 <= passed <= min(edge, limit)
    assert len(set(tried)) == len(tried) <= 14 and max(tried) <= limit


def simulated_levels(concurrencies, prompt_tokens=20, output_tokens=50, **profile):
    levels = []
    for users in concurrencies:
        simulation = Simulation(setup(profile=profile))
        simulation.set_clients(
            users, lambda at_s: ScheduledRequest(at_s, prompt_tokens, output_tokens)
        )
        for _ in range(30):
            simulation.step()
        levels.append(SweepLevel.from_run(simulation.run, users, Objective()))
    return levels


def test_a_limit_is_saved_only_if_the_engine_showed_it():
    unlimited = simulated_levels([1, 2, 4, 8, 16])
    assert (engine_limit(unlimited), fit_profile(unlimited).max_sequences) == (None, 256)
    limited = simulated_levels([1, 2, 4, 8, 16, 32], max_sequences=6)
    profile = fit_profile(limited)
    assert (engine_limit(limited), profile.max_sequences) == (6, 6)
    # The requests that waited must not flatten the line of step times.
    assert profile.step_per_sequence_s == pytest.approx(0.001, rel=0.2)
    assert fit_error(profile, limited) < 0.05


def test_a_queue_for_prefill_is_not_taken_for_a_limit():
    levels = simulated_levels([1, 16, 32], 2000, 10, prompt_token_s=1e-5)
    assert levels[-1].peak_decoding < 16 and engine_limit(levels) is None


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("option", "levels", "missed"),
    [("--bisect", [1, 2, 4, 5, 6, 8], 6), ("--no-bisect", [1, 2, 4, 8], 8)],
)
def test_a_sweep_finds_the_edge_and_saves_a_profile(tmp_path, option, levels, missed):
    with replica("none", "--engine=synthetic", "--max-concurrency=5", "--", QUICK) as server:
        options = [
            "--sweep",
            option,
            "--duration=1s",
            "--output-tokens=8",
            "--slo-e2e=5m",
            "--json",
        ]
        done = headrace("load", server.url, "--model=demo", *options, "--profile", tmp_path / "p")
    result = json.loads(done.stdout)
    assert [level["concurrency"] for level in result["levels"]] == levels
    assert result["missed_concurrency"] == missed
    assert result["scale_target"] == (2 if 5 in levels else 1)
    assert result["profile"]["max_sequences"] == (result["engine_limit"] or 256) != 8
    assert read_profile(str(tmp_path / "p")).model_dump() == result["profile"]
