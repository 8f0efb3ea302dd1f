import os
import sys

import psutil
import pytest

from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import Launcher
from autoscaler.fleets.local.run_dir import RunDir
from autoscaler.fleets.local.spares import Spares
from manifests.spec import Scaling, ServiceSpec
from tests.testbed.waiting import wait_until

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


@pytest.fixture
def spares(tmp_path):
    run_dir, machine = RunDir(tmp_path), Machine("vllm", ("0", "1"), max_spares=2)
    reading_end, writing_end = os.pipe()
    yield Spares(run_dir, machine, Launcher(SLEEP, run_dir, machine, "token", reading_end))
    os.close(writing_end)  # which kills the spares
    os.close(reading_end)


def state(name, size=0):
    service = ServiceSpec(name, "default", name, "/m", Scaling(min_replicas=0, max_replicas=3))
    return ServiceState(service=service, replicas=(), size=size)


def test_the_services_with_the_fewest_replicas_get_the_spares(spares):
    states = [state("full", 3), state("busy", 2), state("idle", 0), state("quiet", 1)]
    spares.reconcile(states, ["0"])
    assert [s.service.name for s in states if spares.take(s.service, ["0"])] == ["idle", "quiet"]


def test_a_spare_serves_only_on_the_gpus_that_it_was_started_with(spares):
    demo = state("demo")
    spares.reconcile([demo], ["0", "1"])
    assert spares.take(demo.service, ["1"]) is None
    spares.reconcile([demo], ["1"])
    process = psutil.Process(spares.take(demo.service, ["1"]).pid)
    assert wait_until(process.environ, "its environment")["CUDA_VISIBLE_DEVICES"] == "1"
    spares.reconcile([demo], [])
    assert spares.take(demo.service, []) is None


def test_a_spare_that_dies_is_reported_and_not_replaced_at_once(spares, tmp_path, caplog):
    demo, before = state("demo"), set(psutil.Process().children())
    spares.reconcile([demo], ["0"])
    (spare,) = set(psutil.Process().children()) - before
    spare.kill()
    wait_until(lambda: spare.status() == psutil.STATUS_ZOMBIE, "the spare to die")
    assert spares.take(demo.service, ["0"]) is None
    spares.reconcile([demo], ["0"])
    assert "its spare failed, so the next start is cold: it was killed" in caplog.text
    assert list(tmp_path.iterdir()) == []
