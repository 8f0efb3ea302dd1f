import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscaler.policy.policy import Policy
from loadtest.baselines import POLICIES
from loadtest.results import Objective, load_run
from loadtest.simulator.simulation import Setup, simulate
from loadtest.summary import summarize
from loadtest.workload import Lengths, ScheduledRequest, Workload, from_steps, parse_steps
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile
from tests.testbed.product import headrace, manifest, write

pytestmark = pytest.mark.heavy
PACE = {"step_s": 0.02, "step_per_sequence_s": 0.001, "prompt_token_s": 0.001}


def setup(scaling=None, profile=None, **service):
    service = ServiceSpec("demo", "default", "demo", "", scaling or Scaling(), **service)
    return Setup(service, LatencyProfile(**PACE | (profile or {})), start_s=120)


def outcomes(setup, *requests):
    return simulate(setup, Workload(list(requests), 0), Policy()).outcomes


def test_one_request_takes_what_the_profile_says():
    (alone,) = outcomes(setup(), ScheduledRequest(0.5, 100, 11))
    assert (alone.first_token_s, alone.per_token_s) == pytest.approx((0.121, 0.021))


@pytest.mark.parametrize(("by_prefix", "hit_rate"), [(True, 0.5), (False, 0)])
def test_a_second_turn_finds_its_prefix_cached_where_routing_follows_it(by_prefix, hit_rate):
    turns = Workload([ScheduledRequest(at_s, 2048, 1, (1, 2, 3, 4)) for at_s in (0, 10)], 0)
    run = simulate(setup(Scaling(2, 2), by_prefix=by_prefix), turns, Policy())
    first, second = (outcome.first_token_s for outcome in run.outcomes)
    assert (run.prefix_hit_rate, second < first / 10) == (hit_rate, by_prefix)


def test_tokens_slow_as_the_batch_grows_and_prompts_cost_the_others_time():
    batch = outcomes(setup(), *[ScheduledRequest(0, 1, 1001)] * 30)
    assert batch[-1].per_token_s == pytest.approx(0.05, rel=0.01)
    _, disturbed = outcomes(setup(), ScheduledRequest(0, 1, 101), ScheduledRequest(1, 1000, 1))
    assert disturbed.total_s == pytest.approx(101 * 0.021 + 1, rel=0.01)


def test_memory_is_finite():
    small = setup(profile={"memory_tokens": 1000})
    too_long, first, second = outcomes(
        small, *[ScheduledRequest(0, 500, 100)] * 2, ScheduledRequest(0, 999, 9)
    )
    assert too_long.failure.startswith("HTTP 400")
    assert second.first_token_s > first.total_s


def test_a_start_takes_time_and_is_paid_for():
    run = simulate(setup(Scaling(0, 1)), Workload([ScheduledRequest(0, 1, 1)], 1000), Policy())
    assert run.outcomes[0].first_token_s == pytest.approx(121, abs=0.1)
    assert summarize(run, Objective())["replica_seconds"] == pytest.approx(120 + 240, abs=5)


@settings(max_examples=15)
@given(
    policy=st.sampled_from(list(POLICIES)),
    steps=st.lists(
        st.sampled_from(["40s@0", "40s@3", "10s@30", "burst@1200"]), min_size=1, max_size=4
    ),
    low=st.integers(0, 2),
    limit=st.sampled_from([None, 2]),
)
def test_every_request_has_one_outcome_and_the_bounds_hold(policy, steps, low, limit):
    workload = from_steps(parse_steps(",".join(steps)), Lengths(100, 50, 1), 0)
    fleet = setup(Scaling(low, 6, target=2), {"memory_tokens": 3000}, container_concurrency=limit)
    run = simulate(fleet, workload, POLICIES[policy]())
    assert sorted(o.at_s for o in run.outcomes) == [request.at_s for request in workload.requests]
    assert all(low <= sample.desired <= 6 for sample in run.samples)
    assert run.samples[-1].running == run.samples[-1].queued == 0


@pytest.mark.parametrize("rate", [2, 10, 25])
def test_from_zero_ours_peaks_within_twice_the_need_and_knative_floods(rate):
    fleet, lengths = (
        setup(Scaling(0, 200, target=5), {"step_per_sequence_s": 0.0002}),
        Lengths(50, 200),
    )
    workload = from_steps(parse_steps(f"20m@{rate}"), lengths, 0)
    ours, knative = (simulate(fleet, workload, POLICIES[name]()) for name in ("headrace", "kpa"))
    need = math.ceil(sum(sample.running for sample in ours.samples[-310:-10]) / 300 / 5)
    assert max(sample.replicas for sample in ours.samples) <= 2 * need
    assert max(sample.replicas for sample in knative.samples) > 4 * need


def test_the_command_its_records_and_its_report(tmp_path):
    file = write(tmp_path / "m.yaml", manifest(maxReplicas=8, scaleTarget=5))
    command = ["simulate", file, "--steps=60s@2,300s@10", "--cold-start=30s", "--json"]
    done = headrace(*command, "--records", tmp_path / "r.jsonl")
    one = json.loads(done.stdout)
    assert (done.returncode, one["failed"], one["peak_replicas"] > 4) == (0, 0, True)
    assert 0 < one["time_to_react_s"] < 30 and 0.8 <= one["overshoot"] < 2
    assert json.loads(headrace("report", tmp_path / "r.jsonl", "--json").stdout) == one
    all_four = json.loads(
        headrace(*command, "--policy=all", "--report", tmp_path / "r.html").stdout
    )
    assert [run["label"] for run in all_four] == list(POLICIES) and all_four[0] == one
    assert "Objective met most cheaply by" in (tmp_path / "r.html").read_text()
    assert headrace(*command, "--slo-ttft=1ms").returncode == 1
    assert headrace(*command, "--policy=magic").returncode == 2


def test_a_version_1_record_file_is_read(tmp_path):
    (tmp_path / "r").write_text(
        '{"type": "run", "version": 1, "label": "a", "duration_s": 2, "target": 5, '
        '"interrupted": false}\n'
        '{"type": "request", "at_s": 0, "prompt_tokens": 3, "output_tokens": 2, '
        '"first_token_s": 0.5, "total_s": 1, "failure": "", "lag_s": 0}\n'
        '{"type": "sample", "at_s": 0, "ready": 1, "replicas": 1, "desired": 1, "running": 0, '
        '"queued": 0, "reason": ""}\n'
    )
    run = load_run(tmp_path / "r")
    assert (run.outcomes[0].per_token_s, run.samples[0].ready) == (0.5, 1)


def test_a_plan_meets_the_objective_when_it_is_simulated_or_says_that_nothing_does(tmp_path):
    file = write(tmp_path / "m.yaml", manifest())
    load = ["--steps=10m@1,3m@1-8,3m@8,10m@1", "--cold-start=20s", "--slo-tpot=23ms", "--json"]
    plan = json.loads(headrace("plan", file, *load).stdout)
    best = plan["best"]
    assert best["replica_seconds"] < plan["fixed"]["replica_seconds"]
    attainments = [point["slo_attainment"] for point in plan["curve"]]
    assert best in plan["curve"] and attainments == sorted(attainments)
    bounds = {"minReplicas": best["min_replicas"], "maxReplicas": best["max_replicas"]}
    check = headrace(
        "simulate", write(file, manifest(scaleTarget=best["scale_target"], **bounds)), *load
    )
    assert (check.returncode, json.loads(check.stdout)["replica_seconds"]) == (
        0,
        best["replica_seconds"],
    )
    unavailable = headrace("plan", file, "--steps=60s@1", "--slo-ttft=1ms")
    assert (unavailable.returncode, "Nothing meets the objective" in unavailable.stdout) == (
        1,
        True,
    )
