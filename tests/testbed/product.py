"""Runs Headrace as a user does: by its command line, over real sockets."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.testbed.waiting import free_port, wait_until

HEADRACE = (sys.executable, "-m", "headrace")
_RUN_ID_VARIABLE = "HEADRACE_TEST_RUN"
_COMMAND_TIMEOUT_S = 600
QUICK = '--profile={"step_s": 0.005}'  # for the synthetic engine


def manifest(name="demo", uri="s3://models/demo", model=None, metadata=None, **predictor):
    model = {"modelFormat": {"name": "huggingface"}, "storageUri": str(uri), **(model or {})}
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {"predictor": {**predictor, "model": model}},
    }


def write(path, *manifests):
    path.write_text(yaml.safe_dump_all(manifests, sort_keys=False))
    return path


def headrace(*args, env=None, input=None):
    """Runs a command to its end. A traceback fails the test, whatever the exit code."""
    done = subprocess.run(
        [*HEADRACE, *map(str, args)],
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
        text=True,
        timeout=_COMMAND_TIMEOUT_S,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def events(response):
    """Yields the data of each server-sent event."""
    data = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
    return (item if item == "[DONE]" else json.loads(item) for item in data)


def metric(url, name, **labels):
    """Sums the samples of a Prometheus metric that have these labels."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60).text)
    samples = [s for family in families for s in family.samples if s.name == name]
    assert samples, f"{name} is missing"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Running:
    """A server process with clients for its port. `close` kills it and all that it started."""

    def __init__(self, command, port, env, cwd=None):
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=180, limits=httpx.Limits())
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._run_id = uuid.uuid4().hex
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | (env or {}) | {_RUN_ID_VARIABLE: self._run_id},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            cwd=cwd,
        )

    @property
    def output(self):
        with open(self._log.name) as log:  # noqa: PTH123
            return log.read()

    def forget_output(self):
        self._log.truncate(0)

    def wait_until(self, condition, what=""):
        """Waits for a condition, and fails at once if the process exits."""

        def while_alive():
            assert self.process.poll() is None, f"it exited:\n{self.output}"
            return condition()

        return wait_until(while_alive, what or condition)

    def processes(self, containing=""):
        """Lists the live processes that descend from this one, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_descendant = process.environ().get(_RUN_ID_VARIABLE) == self._run_id
                if is_descendant and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        # A process that sets its own title overwrites its environment, and so our id.
        family = self.processes()
        for process in list(family):
            with suppress(psutil.Error):
                family += process.children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait(timeout=60)
        print(self.output, end="", file=sys.stderr)  # pytest shows it when a test fails
        self.http.close()
        self.openai.close()
        self._log.close()


class Up(Running):
    """A running `headrace up`."""

    admin_url = ""

    def status(self, name=None):
        services = self.http.get(f"{self.admin_url}/status").raise_for_status().json()
        return next((s for s in services if name in (None, s["name"])), {})

    def wait_for(self, name=None, **expected):
        def matches():
            status = self.status(name)
            return status if expected.items() <= status.items() else None

        return self.wait_until(matches, f"the status {expected}")

    def replica_process(self, replica):
        (process,) = self.processes(f"{replica['id']}.cause")
        return process

    def spares(self):
        """Lists the replica processes that were started in advance and are not in use yet."""
        return [
            process
            for process in self.processes("--hold-file=")
            for arg in process.cmdline()
            if arg.startswith("--hold-file=") and Path(arg.partition("=")[2]).exists()
        ]


@contextmanager
def up(*args, env=None, command=HEADRACE, cwd=None):
    """Runs `headrace up` on free ports, and waits for its gateway."""
    port, admin_port = free_port(), free_port()
    ports = ["--port", port, "--admin-port", admin_port]
    with tempfile.TemporaryDirectory() as scratch:  # a killed `up` cannot remove its own folder
        running = Up([*command, "up", *args, *ports], port, {"TMPDIR": scratch, **(env or {})}, cwd)
        running.admin_url = f"http://127.0.0.1:{admin_port}"
        try:
            running.wait_until(lambda: running.http.get("/ready").is_success, "the gateway")
            yield running
        finally:
            running.close()


@contextmanager
def replica(uri, *args, env=None, wait=True):
    """Runs `headrace serve` on a free port, for a model called `demo`."""
    port = free_port()
    running = Running([*HEADRACE, "serve", uri, "--name=demo", "--port", port, *args], port, env)
    try:
        if wait:
            running.wait_until(lambda: running.http.get("/ready").is_success, "the replica")
        yield running
    finally:
        running.close()
