import json

import pytest

from tests.testbed.product import headrace, manifest, write


@pytest.mark.heavy
def test_a_plan_meets_the_objective_when_it_is_simulated_or_says_that_nothing_does(tmp_path):
    file = write(tmp_path / "m.yaml", manifest())
    load = ["--steps=10m@1,3m@1-8,3m@8,10m@1", "--cold-start=20s", "--slo-tpot=23ms", "--json"]
    plan = json.loads(headrace("plan", file, *load).stdout)
    best = plan["best"]
    assert best["replica_seconds"] < plan["fixed"]["replica_seconds"]
    attainments = [point["slo_attainment"] for point in plan["curve"]]
    assert best in plan["curve"] and attainments == sorted(attainments)
    bounds = {"minReplicas": best["min_replicas"], "maxReplicas": best["max_replicas"]}
    write(file, manifest(scaleTarget=best["scale_target"], **bounds))
    check = headrace("simulate", file, *load)
    assert check.returncode == 0
    assert json.loads(check.stdout)["replica_seconds"] == best["replica_seconds"]
    impossible = headrace("plan", file, "--steps=60s@1", "--slo-ttft=1ms")
    assert impossible.returncode == 1
    assert "Nothing meets the objective" in impossible.stdout
