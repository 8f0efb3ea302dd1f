"""Tests `headrace job run --local`."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.testbed import PROJECT, jobs
from tests.testbed.jobs import mpi_job, python, pytorch_job, role, train_job
from tests.testbed.product import HEADRACE, headrace, write
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture
def run(tmp_path):
    def run(*manifests, env=None):
        return headrace("job", "run", "--local", write(tmp_path / "job.yaml", *manifests), env=env)

    return run


@pytest.fixture
def loopback_only_network():
    with jobs.loopback_only():
        yield


@pytest.fixture
def tools(loopback_only_network):
    jobs.require_tools()
    path = f"{jobs.TOOLS}/bin:{os.environ['PATH']}"
    return {"PATH": path, "CONDA_PREFIX": str(jobs.TOOLS), "JAX_PLATFORMS": "cpu"}


def sh(script):
    return ["sh", "-c", script]


def test_three_torch_ranks_sum(run, loopback_only_network):
    done = run(pytorch_job(role(python(jobs.TORCH_SUM)), role(python(jobs.TORCH_SUM), 2)))
    assert done.returncode == 0, done.stdout + done.stderr
    expected = {f"[{rank}] sum 6" for rank in ("master-0", "worker-0", "worker-1")}
    assert expected <= set(done.stdout.splitlines())


def test_the_example_of_a_team_s_runtime_runs_under_a_generated_name(loopback_only_network):
    done = headrace(
        "job", "run", "--local", PROJECT / "manifests/examples/training/own-runtime.yaml"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    expected = {f"[node-{n}] search: rank {n} of 2, seed 7" for n in range(2)}
    assert expected <= set(done.stdout.splitlines())


@pytest.mark.slow
def test_jax_processes_sum(run, tools):
    done = run(train_job("jax-distributed", python(jobs.JAX_SUM), numNodes=3), env=tools)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {f"[node-{n}] sum 6" for n in range(3)} <= set(done.stdout.splitlines())


@pytest.mark.slow
def test_mpi_ranks_sum_in_the_slots_of_all_workers(run, tools):
    launcher = role(["mpirun", "--allow-run-as-root", *python(jobs.MPI_SUM)])
    worker = role(replicas=2, env=[{"name": "FROM_WORKER", "value": "yes"}])
    done = run(mpi_job(launcher, worker, slotsPerWorker=2), env=tools)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^\[launcher\] sum 10 on .* yes$", done.stdout, re.M)


@pytest.mark.slow
def test_ray_nodes_sum_and_none_is_left(run, tools):
    before = set(psutil.pids())
    done = run(train_job("ray", python(jobs.RAY_SUM), numNodes=3), env=tools)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[head] sum 6 on 3 nodes" in done.stdout

    def left():
        new = (p.info for p in psutil.process_iter(["pid", "exe"]) if p.pid not in before)
        return [info for info in new if str(jobs.TOOLS) in (info["exe"] or "")]

    wait_until(lambda: not left(), "Ray's processes to end")


@pytest.mark.slow
def test_the_all_reduce_example_reports_bus_bandwidth_by_size(loopback_only_network, tmp_path):
    text = (PROJECT / "manifests/examples/training/all-reduce.yaml").read_text()
    (tmp_path / "job.yaml").write_text(
        text.replace("numNodes: 2", "numNodes: 2\n    numProcPerNode: 2")
    )
    done = headrace("job", "run", "--local", tmp_path / "job.yaml")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^\[node-0\] +(\d+) +([\d.]+) +([\d.]+) +([\d.]+)$", done.stdout, re.M)
    assert [int(row[0]) for row in rows] == [1024 * 4**n for n in range(8)]
    size, time_us, algorithm, bus = map(float, rows[-1])
    assert algorithm == pytest.approx(size / time_us / 1000, abs=1e-4)
    assert bus == pytest.approx(algorithm * 1.5, abs=2e-4)


def test_a_failed_rank_fails_the_job_with_its_code_and_last_lines(run):
    failing = role(sh("seq 30; printf 'no newline \\033[2J'; exit 7"), restart="Never")
    done = run(pytorch_job(role(["sleep", "1000"]), failing))
    assert done.returncode == 7
    assert "worker-0 exited with 7. Its last lines:\n  12\n" in done.stderr
    assert done.stderr.endswith("  30\n  no newline [2J\n")


def test_the_whole_gang_starts_again_until_its_retries_are_spent(run, tmp_path):
    counted = f"echo >> {tmp_path}/$RANK; "
    master = role(sh(counted + "sleep 1000"))
    worker = role(sh(counted + f"until cmp -s {tmp_path}/0 {tmp_path}/1; do :; done; exit 3"))
    done = run(pytorch_job(master, worker, runPolicy={"backoffLimit": 1}))
    assert (done.returncode, (tmp_path / "0").read_text()) == (3, "\n\n")
    assert "retry 1 of 1" in done.stderr
    assert "its 1 retries are spent" in done.stderr


def test_config_maps_and_secrets_among_the_files_are_mounted_and_read(run):
    def source(kind, **data):
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "c"}, **data}

    secret = {"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "c", "key": "word"}}}
    master = role(
        ["sh", "/code/run.sh", "$(RANK)", "$$(RANK) `id` *"],
        env=[secret],
        volumeMounts=[{"name": "code", "mountPath": "/code"}],
        pod={"volumes": [{"name": "code", "configMap": {"name": "c"}}]},
    )
    done = run(
        pytorch_job(master),
        source("ConfigMap", data={"run.sh": 'echo "$WORD $1 $2"'}),
        source("Secret", stringData={"word": "hello"}),
    )
    assert (done.returncode, done.stdout) == (0, "[master-0] hello 0 $(RANK) `id` *\n")


def test_a_rank_without_a_command_is_refused_and_a_missing_program_is_named(run):
    done = run(pytorch_job(role(["true"]), role()))
    assert (done.returncode, "worker-0 has no command" in done.stderr) == (2, True)
    done = run(pytorch_job(role(["no-such-program"], restart="Never")))
    assert (done.returncode, "no-such-program: not found" in done.stderr) == (127, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_command(tmp_path, number):
    job = pytorch_job(*[role(sh("sleep 1000 & echo $!; wait"))] * 2)
    command = [*HEADRACE, "job", "run", "--local", write(tmp_path / "job.yaml", job)]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal) as running:
        ranks = [psutil.Process(int(running.stdout.readline().split()[1])) for _ in range(2)]
        running.send_signal(number)
    assert running.returncode != 0

    def ended(rank):
        try:
            return rank.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, ranks)), "the ranks to end")


def test_a_rank_runs_in_its_working_dir_and_its_script_needs_no_interpreter_line(run, tmp_path):
    (script := tmp_path / "train.sh").write_text("echo trained")
    script.chmod(0o700)
    master = role(["printenv", "PWD"], workingDir=str(tmp_path))
    done = run(pytorch_job(master, role(["./train.sh"], workingDir=str(tmp_path))))
    assert sorted(done.stdout.splitlines()) == [f"[master-0] {tmp_path}", "[worker-0] trained"]
