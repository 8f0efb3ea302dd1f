import sys
from contextlib import suppress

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
def pool(tmp_path):
    run_dir, machine = RunDir(tmp_path), Machine("vllm", ("0", "1"), spares=2)
    before = set(psutil.Process().children())
    yield Spares(run_dir, machine, Launcher(SLEEP, run_dir, machine, "token"))
    for child in set(psutil.Process().children()) - before:
        with suppress(psutil.Error):
            child.kill()


def state(name, size=0):
    service = ServiceSpec(name, "default", name, "/m", Scaling(min_replicas=0, max_replicas=3))
    return ServiceState(service=service, replicas=(), size=size)


def test_the_services_with_the_fewest_replicas_get_the_spares(pool):
    states = [state("full", 3), state("busy", 2), state("idle", 0), state("quiet", 1)]
    pool.keep_for(states, ["0"])
    assert [s.service.name for s in states if pool.take(s.service, ["0"])] == ["idle", "quiet"]


def test_a_spare_serves_only_on_the_gpus_that_it_was_started_with(pool):
    demo = state("demo")
    pool.keep_for([demo], ["0", "1"])
    assert pool.take(demo.service, ["1"]) is None
    pool.keep_for([demo], ["1"])
    process = psutil.Process(pool.take(demo.service, ["1"]).pid)
    assert wait_until(process.environ)["CUDA_VISIBLE_DEVICES"] == "1"
    pool.keep_for([demo], [])
    assert pool.take(demo.service, []) is None


def test_a_spare_that_dies_is_reported_and_not_replaced_at_once(pool, tmp_path, caplog):
    demo, before = state("demo"), set(psutil.Process().children())
    pool.keep_for([demo], ["0"])
    (spare,) = set(psutil.Process().children()) - before
    spare.kill()
    wait_until(lambda: spare.status() == psutil.STATUS_ZOMBIE)
    assert pool.take(demo.service, ["0"]) is None
    pool.keep_for([demo], ["0"])
    assert "its spare failed, so the next start is cold: it was killed" in caplog.text
    assert list(tmp_path.iterdir()) == []
