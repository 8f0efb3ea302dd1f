import json

import pytest

from loadtest.generator.sweep import SweepLevel, fit_error, fit_profile, recommend_target
from loadtest.results import Objective
from serve.engines.profile import read_profile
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
        )

    levels = [level(users) for users in (1, 2, 4, 8, 16, 32, 64)]
    profile = fit_profile(levels)
    fitted = profile.step_s, profile.step_per_sequence_s, profile.prompt_token_s
    assert fitted == pytest.approx((0.02, 0.001, 0.0002))
    assert fit_error(profile, levels) < 1e-9
    assert recommend_target(levels, Objective()) == 22


@pytest.mark.heavy
def test_a_sweep_stops_at_the_first_miss_and_saves_a_profile(tmp_path):
    with replica("none", "--engine=synthetic", "--max-concurrency=5", "--", QUICK) as server:
        options = ["--sweep", "--duration=1s", "--output-tokens=8", "--slo-e2e=5m", "--json"]
        done = headrace("load", server.url, "--model=demo", *options, "--profile", tmp_path / "p")
    result = json.loads(done.stdout)
    assert [level["concurrency"] for level in result["levels"]] == [1, 2, 4, 8]
    assert result["scale_target"] == 1
    assert read_profile(str(tmp_path / "p")).model_dump() == result["profile"]
