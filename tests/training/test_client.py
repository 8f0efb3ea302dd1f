"""Tests `JobClient` on this machine."""

import os
import subprocess
import sys

import pytest

from headrace import BadInput, JobClient
from tests.testbed.jobs import loopback_only

JAX = "jax-distributed"  # which starts the function directly, and so is quick


def total(scale: "float", label="none"):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    value = torch.tensor((dist.get_rank() + 1) * scale)
    dist.all_reduce(value)
    print(label, value.item())
    dist.destroy_process_group()


@pytest.mark.heavy
def test_a_function_runs_on_every_node_with_its_arguments():
    client = JobClient(local=True)
    with loopback_only():
        name = client.submit(total, args=[10], kwargs={"label": "$(HOME) $$ 'é'"}, nodes=2)
        status = client.wait(name)
    assert (status.phase, status.exit_code, status.ranks) == ("Succeeded", 0, 2), client.logs(name)
    assert {f"[node-{n}] $(HOME) $$ 'é' 30" for n in range(2)} <= set(client.logs(name))


def test_a_failure_shows_the_function_s_own_line():
    def divide(by):
        text = """a
  b"""
        print(repr(text), 1 / by)

    client = JobClient(local=True)
    status = client.wait(client.submit(divide, args=[0], runtime=JAX))
    assert (status.phase, status.exit_code) == ("Failed", 1)
    assert "1 / by" in "".join(status.last_lines)
    name = client.wait(client.submit(divide, args=[2], runtime=JAX)).name
    assert client.logs(name) == ["[node-0] 'a\\n  b' 0.5"]


def test_a_wait_can_time_out_and_a_job_can_be_deleted():
    def idle():
        import signal

        signal.pause()

    client = JobClient(local=True)
    with pytest.warns(UserWarning, match="asks for 2 GPU"):
        name = client.submit(idle, runtime=JAX, resources={"nvidia.com/gpu": 2})
    with pytest.raises(TimeoutError):
        client.wait(name, timeout_s=0)
    client.delete(name)
    with pytest.raises(BadInput, match="no job"):
        client.status(name)


def uses_an_import():
    return [os.getpid() for _ in range(2)]


def has_a_default(path=os.devnull):
    return path


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (uses_an_import, {}, "uses os from outside"),
        (has_a_default, {}, "uses os from outside"),
        (lambda: 1, {}, "plain `def`"),
        (print, {}, "plain `def`"),
        (total, {}, "missing a required argument"),
        (total, {"args": [object()]}, "JSON"),
        (total, {"args": ["x" * 100_000]}, "limit of 100,000 bytes"),
        (total, {"args": [1], "nodes": 0}, "numNodes: must be at least 1"),
        (total, {"args": [1], "resources": {"gpu": 1}}, "unknown resource"),
    ],
)
def test_a_function_that_cannot_be_sent_is_refused_at_once(function, options, words):
    with pytest.raises(BadInput, match=words):
        JobClient(local=True).submit(function, **options)


USERS_PROGRAM = """
import sys

from headrace import BadInput, HeadraceError, JobClient, JobStatus


def greet():
    print("hello")


client = JobClient(local=True)
print(client.logs(client.wait(client.submit(greet, runtime="jax-distributed")).name))
print(sorted({"serve", "autoscaler", "loadtest"} & set(sys.modules)))
"""
USERS_FILES = ["serve.py", "training.py", "autoscaler.py", "loadtest.py"]


def run_python(file):
    done = subprocess.run([sys.executable, file], capture_output=True, text=True, cwd=file.parent)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*USERS_FILES, "main.py"])
def test_the_client_works_in_and_beside_files_named_like_our_packages(tmp_path, name):
    for other in USERS_FILES:
        (tmp_path / other).write_text("raise SystemExit('a file of the user was imported')")
    (tmp_path / name).write_text(USERS_PROGRAM)
    assert run_python(tmp_path / name) == ["['[node-0] hello']", "[]"]


def test_a_user_s_training_folder_is_not_hidden(tmp_path):
    (tmp_path / "training").mkdir()  # with no __init__.py, so any package of ours would win
    (tmp_path / "training" / "data.py").write_text("ROWS = 7")
    (tmp_path / "main.py").write_text(
        "from headrace import JobClient\nfrom training.data import ROWS\nprint(ROWS)"
    )
    assert run_python(tmp_path / "main.py") == ["7"]
