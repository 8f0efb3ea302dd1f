"""The launcher with a package that spawns its engine core as vLLM does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from serve.engines.vllm import launcher

CLI = """
import multiprocessing, os, resource, sys

def main():
    if "--version" in sys.argv:
        sys.exit()
    from vllm.v1.engine.core import run
    os.environ["SPAWNING"] = "yes"
    os.environ.update(setting.split("=") for setting in sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_NOFILE, (250, 250))
    context = multiprocessing.get_context("spawn")
    for _ in range(2):
        ours, theirs = context.Pipe()
        core = context.Process(target=run, args=[theirs])
        core.start()
        print(*ours.recv(), end=" ")
        core.join()
        print(core.exitcode)
"""
CORE = """
import os, resource, sys

early = "SPAWNING" not in dict(os.environ.items())
at_import = os.getenv("READ_EARLY")
held = open(__file__)
if "spare" in sys.argv[0] and os.getenv("CRASH"):
    os.kill(os.getpid(), 9)

def run(pipe):
    pipe.send([early, at_import, os.getenv("READ_LATE"), held.read(7).strip()])
    sys.exit(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


@pytest.fixture
def cores(tmp_path):
    """What each of two spawned processes says, given the variables that vLLM sets first."""
    for path, text in {
        "vllm-1.dist-info/METADATA": "Name: vllm",
        "vllm-1.dist-info/entry_points.txt": "[console_scripts]\nvllm = vllm.cli:main",
        "vllm/__init__.py": "",
        "vllm/cli.py": CLI,
        "vllm/v1/engine/core.py": CORE,
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    def cores(*settings, **env):
        (order := tmp_path / "order").write_text(json.dumps(["vllm", *settings]))
        command = [sys.executable, "-P", launcher.__file__, order]
        env["PYTHONPATH"] = str(tmp_path)
        return subprocess.check_output(command, env=env, text=True, timeout=60).splitlines()

    return cores


def test_the_first_spawned_process_has_its_imports_done_and_lacks_nothing(cores):
    assert cores("READ_LATE=a", "OMP_NUM_THREADS=2") == [
        "True None a import 250",
        "False None a import 250",
    ]


@pytest.mark.parametrize(
    "setting",
    ["READ_EARLY=a", "CUDA_VISIBLE_DEVICES=1", f"LD_LIBRARY_PATH={Path(__file__).parent}"],
    ids=lambda setting: setting.partition("=")[0],
)
def test_a_variable_that_comes_too_late_for_the_imports_means_a_fresh_process(cores, setting):
    first, second = cores(setting)
    assert first == second
    assert first.startswith("False")


def test_a_spare_that_has_died_is_not_missed(cores):
    assert cores(CRASH="1") == ["False None None import 250"] * 2
