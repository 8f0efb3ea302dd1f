"""`up --gpus`: several services on pretend GPUs."""

import pytest

from tests.system.synthetic import complete, kill_autoscaler, synthetic_service
from tests.testbed import PROJECT
from tests.testbed.jobs import gpus
from tests.testbed.product import headrace, manifest, metric, up, write
from tests.testbed.streams import assert_finished, open_stream, steady_streams

pytestmark = pytest.mark.heavy
EXAMPLE = PROJECT / "manifests/examples/pool.yaml"


def test_six_models_all_answer_on_two_gpus():
    with up(EXAMPLE, "--gpus=2") as system:

        def gpus_held():
            return metric(system.admin_url, "headrace_autoscaler_gpus")

        system.wait_for("classify", desired=0)
        with steady_streams(system.openai, 1, "chat", max_tokens=10) as chat:
            (replica,) = system.wait_for("chat", ready=1)["replicas"]
            for name in ("code", "search"):
                assert complete(system, model=name).status_code == 200
                assert gpus_held() == 2
            kill_autoscaler(system)
            assert complete(system, model="translate").status_code == 200
            assert [r["id"] for r in system.status("chat")["replicas"]] == [replica["id"]]
        assert chat.failures == []
        assert system.status("search")["gave_way"]["to"] == "default/translate"
        shown = headrace("status", "--url", system.admin_url).stdout
        assert "GPUS" in shown
        assert "gave way to default/translate" in " ".join(shown.split())


def test_a_busy_victim_drains_and_a_caller_without_gpus_is_told_so(tmp_path):
    high = {"kind": "PriorityClass", "metadata": {"name": "high"}, "value": 1}
    one = {"model": {"resources": gpus(1)}, "minReplicas": 0}
    file = write(
        tmp_path / "pool.yaml",
        high,
        synthetic_service("low", **one),
        synthetic_service("hasty", **one, timeout=2, priorityClassName="misspelt"),
        synthetic_service("urgent", **one, priorityClassName="high"),
        synthetic_service("huge", model={"resources": gpus(2)}, minReplicas=0),
    )
    with up(file, "--gpus=1") as system:
        assert "can never start" in system.wait_for("huge", desired=0)["problem"]
        assert "the pool has 1" in complete(system, model="huge").json()["error"]["message"]
        assert "misspelt is not among the manifests" in system.status("hasty")["notes"][0]
        with (
            open_stream(system.http, "low", max_tokens=1500) as rest,
            steady_streams(system.openai, 1, "urgent") as urgent,
        ):
            assert system.wait_for("urgent", waiting_for_gpus=1)["gpu_wait"]["for"] == [
                "default/low"
            ]
            assert_finished(rest)
            system.wait_for("urgent", ready=1, gpus=1)
            # Its first request may time out before the gateway has heard what it waits for.
            system.wait_until(
                lambda: complete(system, model="hasty").json()["error"]["code"] == "no_free_gpus"
            )
        assert urgent.failures == []


def test_pretend_gpus_are_refused_for_a_real_engine(tmp_path):
    file = write(tmp_path / "real.yaml", manifest(model={"resources": gpus(1)}))
    done = headrace("up", file, "--gpus=2", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "--engine synthetic" in " ".join(done.stderr.split())) == (2, True)
