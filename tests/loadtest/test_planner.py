import json

import pytest

from loadtest import planner
from loadtest.planner import make_plan
from loadtest.results import FleetSample, Objective, Outcome, Run
from loadtest.workload import ScheduledRequest, Workload
from tests.loadtest.test_simulator import setup
from tests.testbed.product import headrace, manifest, write

MEASURED = '--profile={"step_s": 0.02, "step_per_sequence_s": 0.0002, "prompt_token_s": 0.0001}'


@pytest.fixture
def plan_for(monkeypatch):
    """Plans with a table in place of the simulator: `misses(scaling, seed)` of 1,000 requests."""

    def plan_for(misses, seeds=range(20), margin=0.5):
        def simulate(setup, workload):
            scaling = setup.service.scaling
            missed = misses(scaling, workload.duration_s)
            outcomes = [Outcome(0, 1, 1, 9, 9)] * missed + [Outcome(0, 1, 1, 0, 0)] * (
                1000 - missed
            )
            cost = scaling.min_replicas + (scaling.max_replicas - scaling.min_replicas) / (
                1 + scaling.target
            )
            return Run(
                "", outcomes=outcomes, samples=[FleetSample(s, 0, cost, 0, 0, 0) for s in (0, 1)]
            )

        monkeypatch.setattr(planner, "simulate", simulate)
        return make_plan(setup(), lambda seed: Workload([], seed), Objective(), 8, seeds, margin)

    return plan_for


def rarely_too_high(scaling, seed):
    """Needs four replicas. Targets over 8 use the margin, and those over 4 miss on one seed."""
    if scaling.min_replicas >= 4:
        return 0
    if scaling.max_replicas < 4 or scaling.target > 16 or (scaling.target > 4 and seed == 11):
        return 30
    return 8 if scaling.target > 8 else 1


@pytest.mark.parametrize(
    ("seeds", "margin", "target"),
    [(range(1), 0, 16), (range(1), 0.5, 8), (range(20), 0.5, 4), (range(12, 32), 0.5, 8)],
)
def test_the_answer_holds_with_the_margin_on_every_seed(plan_for, seeds, margin, target):
    plan = plan_for(rarely_too_high, seeds, margin)
    assert (plan.best.scale_target, plan.best.seeds) == (target, len(seeds))
    assert plan.checks.search_seeds + plan.checks.confirm_seeds == list(seeds)
    assert plan.best in plan.curve


def test_the_fixed_fleet_holds_on_every_seed_too(plan_for):
    plan = plan_for(lambda scaling, seed: 0 if scaling.min_replicas >= 3 + 2 * (seed == 9) else 99)
    assert plan.best == plan.fixed and (plan.fixed.min_replicas, plan.fixed.seeds) == (5, 20)


def test_no_margin_is_asked_of_misses_that_no_fleet_avoids(plan_for):
    plan = plan_for(lambda scaling, seed: 8 if seed == 15 else 2)
    assert plan.fixed.max_replicas == 1
    assert plan.checks.required_attainment == pytest.approx(0.991)


def test_nothing_is_recommended_if_one_seed_defeats_the_largest_fleet(plan_for):
    plan = plan_for(lambda scaling, seed: 20 if seed == 15 else 0)
    assert (plan.best, plan.fixed.max_replicas, plan.fixed.slo_attainment) == (None, 8, 0.98)


def test_a_recorded_trace_is_shuffled_for_later_seeds():
    # As recorded, each long prompt has the replica to itself. Beside another it is too slow.
    times_s = [0, 10, 10.1, 20, 30, 30.1]
    lengths = [1200, 1, 1] * 2
    trace = Workload(list(map(ScheduledRequest, times_s, lengths, [1] * 6)), 31)

    def plan(seeds):
        return make_plan(setup(), lambda _: trace, Objective(first_token_s=1.5), 2, seeds, 0)

    recorded, varied = plan(range(1)), plan(range(40))
    assert (recorded.fixed.max_replicas, recorded.checks.shuffled) == (1, False)
    assert (varied.fixed.max_replicas, varied.checks.shuffled) == (2, True)


@pytest.mark.heavy
def test_a_plan_meets_the_objective_when_it_is_simulated_or_says_that_nothing_does(tmp_path):
    file = write(tmp_path / "m.yaml", manifest())
    load = ["--steps=4m@1,2m@1-8,1m@8,6m@1", "--cold-start=20s", "--slo-tpot=23ms", "--json"]
    plan = json.loads(headrace("plan", file, *load, "--seeds=4", "--most-replicas=16").stdout)
    best = plan["best"]
    assert best["replica_seconds"] < plan["fixed"]["replica_seconds"]
    attainments = [point["slo_attainment"] for point in plan["curve"]]
    assert best in plan["curve"] and attainments == sorted(attainments)
    bounds = {"minReplicas": best["min_replicas"], "maxReplicas": best["max_replicas"]}
    write(file, manifest(scaleTarget=best["scale_target"], **bounds))
    checks = [json.loads(headrace("simulate", file, *load, "--seed", n).stdout) for n in range(4)]
    assert checks[0]["replica_seconds"] == best["replica_seconds"]
    assert min(check["slo_attainment"] for check in checks) == best["slo_attainment"] >= 0.99
    impossible = headrace("plan", file, "--steps=60s@1", "--slo-ttft=1ms")
    assert impossible.returncode == 1
    assert "Nothing meets the objective" in impossible.stdout


@pytest.mark.heavy
def test_a_plan_simulates_the_manifest_that_it_recommends(tmp_path):
    annotations = {
        "headrace.dev/slo-tpot": "28ms",
        "headrace.dev/slo-percent": "80",
        "autoscaling.knative.dev/scale-down-delay": "2m",
    }
    metadata, load = {"annotations": annotations}, ["--steps=90s@1-8,4m@0.5", "--cold-start=5s"]
    file = write(tmp_path / "m.yaml", manifest(metadata=metadata))
    search = ["plan", file, *load, "--seeds=1", "--most-replicas=4"]
    assert "only a ceiling" in headrace(*search).stdout
    plan = json.loads(headrace(*search, "--json").stdout)
    best = plan["best"]
    assert plan["target_is_ceiling"] and best["min_replicas"] < best["max_replicas"]
    bounds = {"minReplicas": best["min_replicas"], "maxReplicas": best["max_replicas"]}
    write(file, manifest(metadata=metadata, scaleTarget=best["scale_target"], **bounds))
    run = json.loads(headrace("simulate", file, *load, "--json").stdout)
    for key in ("replica_seconds", "slo_attainment"):
        assert run[key] == best[key]


@pytest.mark.heavy
@pytest.mark.parametrize("command", ["plan", "simulate"])
def test_latencies_that_were_not_given_are_said_to_be_made_up(tmp_path, command):
    def made_up(*options, args=()):
        file = write(tmp_path / "m.yaml", manifest(model={"args": list(args)}))
        done = headrace(command, file, "--steps=5s@1", "--json", *options)
        assert json.loads(done.stdout)["latencies_made_up"] == ("made up" in done.stderr)
        return "made up" in done.stderr

    assert made_up() and made_up('--profile={"step_s": 0.03, "max_sequences": 8}')
    assert not made_up(MEASURED) and not made_up(args=[MEASURED])


@pytest.mark.heavy
def test_a_plans_text_says_what_was_checked_and_what_was_assumed(tmp_path):
    done = headrace("plan", write(tmp_path / "m.yaml", manifest()), "--steps=burst@3", "--seed=5")
    assert "found on seeds 5 to 7 and confirmed on seeds 8 to 24" in done.stdout
    assert "only shuffled" in done.stdout and "made-up latencies" in done.stdout
    assert "assumed to start in 120 s" in done.stderr
