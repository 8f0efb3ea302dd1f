"""A latency objective under `headrace up`, on the synthetic engine."""

import json

import pytest

from tests.system.synthetic import kill_autoscaler, replica_ids
from tests.testbed.product import headrace, manifest, metric, up, write
from tests.testbed.streams import steady_streams

pytestmark = pytest.mark.heavy
# A token takes 10 ms, and 20 ms more for each request in the batch.
PROFILE = '--profile={"step_s": 0.01, "step_per_sequence_s": 0.02}'


def service(tpot, **predictor):
    annotations = {"headrace.dev/engine": "synthetic", "headrace.dev/slo-tpot": tpot}
    metadata = {"annotations": annotations | {"headrace.dev/slo-percent": "90"}}
    return manifest(model={"args": [PROFILE]}, metadata=metadata, **predictor)


def wait_for_objective(system, key):
    return system.wait_until(lambda: system.status()["objective"][key], f"the objective's {key}")


def test_it_scales_where_the_default_target_would_not_and_remembers(tmp_path, cache_home):
    file = write(tmp_path / "demo.yaml", service("120ms", maxReplicas=3))
    with up(file) as system:
        assert system.wait_for(ready=1)["objective"]["capacity"] is None
        assert "not learnt yet" in headrace("status", "--url", system.admin_url).stdout
        with steady_streams(system.openai, 8, "demo", max_tokens=10) as streams:
            system.wait_until(lambda: system.status()["ready"] > 1, "a second replica")
            wait_for_objective(system, "attainment")
        assert streams.failures == []

        (status,) = json.loads(headrace("status", "--url", system.admin_url, "--json").stdout)
        assert 1 < status["objective"]["capacity"] == status["scale_target"] < 6
        assert status["objective"]["attainment"] < 1  # eight on one replica took 170 ms a token
        text = " ".join(headrace("status", "--url", system.admin_url).stdout.split())
        assert "the capacity learnt is" in text and "recent attainment is" in text
        assert 1 < metric(system.admin_url, "headrace_autoscaler_objective_capacity") < 6
        assert 0 < metric(system.admin_url, "headrace_autoscaler_objective_attainment_ratio") < 1

        kill_autoscaler(system)
        assert 1 < wait_for_objective(system, "capacity") < 6
    (stored,) = cache_home.glob("headrace/objectives/*")
    with up(file) as system:
        capacity = wait_for_objective(system, "capacity")
        assert capacity == pytest.approx(json.loads(stored.read_text())["capacity"], abs=0.01)


def test_an_objective_out_of_reach_is_reported_and_an_edit_restarts_nothing(tmp_path):
    file = write(tmp_path / "demo.yaml", service("5ms", maxReplicas=4))
    with up(file) as system, steady_streams(system.openai, 1, "demo", max_tokens=10):
        replicas = replica_ids(system.wait_for(ready=1))
        assert "no number of replicas" in wait_for_objective(system, "unreachable")
        assert "no number of replicas" in headrace("status", "--url", system.admin_url).stdout
        assert metric(system.admin_url, "headrace_autoscaler_objective_unreachable") == 1
        system.wait_until(lambda: "no number of replicas" in system.output, "a warning from up")

        write(file, service("5s", maxReplicas=4))
        system.wait_until(lambda: system.status()["objective"]["attainment"] == 1, "the edit")
        status = system.status()
        assert (status["objective"]["unreachable"], replica_ids(status)) == ("", replicas)
        assert "-> 4 replicas" not in system.output
