"""Tests the remote shell of MPIJob v1."""

import os
import subprocess
import sys

import pytest

from tests.testbed import PROJECT
from tests.testbed.jobs import loopback_only

pytestmark = pytest.mark.heavy
RSH = [sys.executable, PROJECT / "headrace/training/scripts/rsh.py"]


def test_it_runs_a_command_for_the_job_s_key_alone(tmp_path):
    def keyed(key):
        (tmp_path / key).write_text(key)
        return os.environ | {"HEADRACE_RSH_KEY_FILE": str(tmp_path / key)}

    def call(key, *words):
        command = [*RSH, "-x", "127.0.0.1", *words]
        return subprocess.run(command, env=keyed(key), input=b"in", capture_output=True)

    with loopback_only(), subprocess.Popen([*RSH, "--serve"], env=keyed("right")) as worker:
        try:
            done = call("right", "cat;", "echo put >&2;", "exit 5")
            assert (done.returncode, done.stdout) == (5, b"input\n")
            assert call("wrong", "touch", tmp_path / "ran").returncode == 255
            assert not (tmp_path / "ran").exists()
        finally:
            worker.terminate()
    assert worker.returncode == 0
