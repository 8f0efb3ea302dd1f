import os
import subprocess
import sys

import pytest

from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import Launcher, is_alive
from autoscaler.fleets.local.run_dir import RunDir
from headrace_core.parent_death import tie_to_parent
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy

# Starts one replica and exits, as an autoscaler does that crashes.
AUTOSCALER = """
import pathlib, sys
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import Launcher
from autoscaler.fleets.local.run_dir import RunDir
from manifests.spec import ServiceSpec

run_dir, command = RunDir(pathlib.Path(sys.argv[1])), [sys.executable, "-c", sys.argv[2]]
launcher = Launcher(command, run_dir, Machine(), "token", parent_pipe=0)
run_dir.save_replica_processes([launcher.start(ServiceSpec("demo", "default", "demo", "/m"), [])])
"""
# A second is several times what its watcher would need to kill it.
REPLICA = "import time; time.sleep(1); print('serving', flush=True); time.sleep(600)"


def test_a_replica_outlives_its_autoscaler_and_dies_with_up(tmp_path):
    run_dir = RunDir(tmp_path)
    reading_end, writing_end = os.pipe()
    with os.fdopen(reading_end) as children_end, os.fdopen(writing_end, "w") as ups_end:
        command = [sys.executable, "-c", AUTOSCALER, str(tmp_path), REPLICA]
        command = tie_to_parent(command, keep_stdin=True)
        subprocess.run(command, stdin=children_end, start_new_session=True, check=True)
        (replica,) = run_dir.replica_processes()
        wait_until(run_dir.log_file(replica.id).read_text, "the replica to serve")
        next_launcher = Launcher([], run_dir, Machine(), "token", children_end.fileno())
        assert next_launcher.reap(replica) is None
        ups_end.close()
        wait_until(lambda: not is_alive(replica), "the replica to die")
        assert "serving" in next_launcher.reap(replica)
