"""`simulate`, `plan` and `report` with several services, as processes."""

import json

import pytest

from tests.testbed.product import headrace, manifest, write

pytestmark = pytest.mark.heavy
PROFILE = '--profile={"start_s": 5}'
SLO = {"headrace.dev/slo-ttft": "15s"}
RETENTION = {"autoscaling.knative.dev/scale-to-zero-pod-retention-period": "10m"}


def service(name, gpus=1, annotations=SLO, **predictor):
    model = {"args": [PROFILE], "resources": {"limits": {"nvidia.com/gpu": gpus}}}
    metadata = {"annotations": annotations | RETENTION}
    return manifest(name, model=model, metadata=metadata, minReplicas=0, maxReplicas=2, **predictor)


def output(*args, code=0):
    done = headrace(*args, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def models(tmp_path):
    (folder := tmp_path / "models").mkdir()
    write(folder / "a.yaml", service("a", gpus=2))
    write(folder / "b.yaml", service("b"), service("idle"))
    return folder


@pytest.fixture
def trace(tmp_path):
    """Returns the option for a trace in which `a` is busy first, and `b` later."""
    rows = [
        f"{start_s + s},{m},20,20\n" for m, start_s in (("a", 0), ("b", 100)) for s in range(20)
    ]
    (tmp_path / "t.csv").write_text("time_s,model,prompt_tokens,output_tokens\n" + "".join(rows))
    return f"--trace={tmp_path / 't.csv'}"


def test_a_pool_its_records_and_its_report(models, trace, tmp_path):
    records, page = tmp_path / "r.jsonl", tmp_path / "r.html"
    total = output("simulate", models, trace, "--gpus=2", "--records", records, "--report", page)
    assert [(s["name"], s["requests"], s["preempted_replicas"]) for s in total["services"]] == [
        ("a", 20, 1),
        ("b", 20, 0),
        ("idle", 0, 0),
    ]
    assert total["slo_met"] and "GPUs held by each service" in page.read_text()
    assert output("report", records) == total
    strict = headrace("report", records, "--slo-ttft=1s").stdout
    assert "by 2 of 3 services on 2 GPUs (a, b)" in strict and "Gave way" in strict

    alone = output("simulate", models / "a.yaml", trace, "--records", tmp_path / "one.jsonl")
    assert alone["requests"] == 40 and alone["gpu_seconds"] == 2 * alone["replica_seconds"]
    assert alone.keys() < total.keys() and alone.keys() < total["services"][0].keys()
    assert "gpu" not in (tmp_path / "one.jsonl").read_text()
    assert "report them apart" in headrace("report", records, tmp_path / "one.jsonl").stderr


def test_other_policies_scale_each_service_alone(models, trace):
    command = ["simulate", models, trace, "--gpus=2"]
    ours, ray = output(*command, "--policy=headrace,ray", "--slo-ttft=15s")
    assert ours["slo_met"] and not ray["slo_met"]
    assert ray["services"][1]["gpu_wait_s"] > 100 and not ray["services"][0]["preempted_replicas"]
    output(*command, "--slo-ttft=1s", code=1)


def test_without_a_pool_and_with_one_service(models, trace):
    spare = output("simulate", *models.iterdir(), trace)
    assert (spare["gpus"], spare["peak_gpus"]) == (None, 3)
    chosen = output("simulate", models, trace, "--service=b", "--gpus=1")
    assert [(s["name"], s["requests"]) for s in chosen["services"]] == [("b", 20)]
    command = ["simulate", models / "a.yaml", "--steps=30s@2"]
    alone, pooled = output(*command), output(*command, "--gpus=4")
    assert (alone["ttft_s"], alone["gpu_seconds"]) == (pooled["ttft_s"], pooled["gpu_seconds"])


def test_steps_go_to_each_service_and_a_warning_comes_once(tmp_path):
    services = [service("a"), service("b", priorityClassName="gold"), service("cpu", gpus=0)]
    file = write(tmp_path / "m.yaml", *services)
    done = headrace("simulate", file, "--steps=30s@3", "--gpus=2", "--json")
    counts = [s["requests"] for s in json.loads(done.stdout)["services"]]
    assert len(set(counts)) > 1 and counts == pytest.approx([90] * 3, rel=0.35)
    assert done.stderr.count("made up") == 1
    assert "default/b: the PriorityClass gold is not among" in done.stderr
    assert "default/cpu: it asks for no GPU" in done.stderr


def test_bad_input_is_refused_with_its_cause(models, trace, tmp_path):
    (tmp_path / "plain.csv").write_text("t_s,rate_rps\n0,1\n10,1\n")
    cases = {
        "no manifest has the model 'b'": [models / "a.yaml", trace, "--gpus=2"],
        "no `model` column": [models, "--trace", tmp_path / "plain.csv"],
        "default/a: it can never start": [models, trace, "--gpus=1"],
        "12,000,000 requests, over the limit": [models, "--steps=1000s@4000"],
    }
    for message, args in cases.items():
        done = headrace("simulate", *args)
        assert done.returncode == 2 and message in done.stderr, done.stderr


def test_a_plan_for_several_services(models, trace):
    plan = output("plan", models, trace)
    assert [plan[key]["gpus"] for key in ("best", "alone", "fixed")] == [2, 3, 4]
    assert (plan["gpus"], plan["checks"]["confirm_seeds"]) == (2, [1, 2])
    simulated = output("simulate", models, trace, "--gpus=2")
    assert plan["gpu_seconds"] == simulated["gpu_seconds"]
    assert "has 2 GPUs" in headrace("plan", models, trace, "--seeds=1").stdout
    missed = headrace("plan", models, trace, "--slo-ttft=2s")
    assert missed.returncode == 1 and missed.stdout.count("set minReplicas: 1") == 2
