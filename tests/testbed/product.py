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
_MARK = "HEADRACE_TEST_RUN"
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
    done = subprocess.run(
        [*HEADRACE, *map(str, args)],
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def events(response):
    """The data of each server-sent event."""
    data = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
    return (item if item == "[DONE]" else json.loads(item) for item in data)


def metric(url, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == name]
    assert samples, f"{name} is missing"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Running:
    def __init__(self, command, port, env, cwd=None):
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=180, limits=httpx.Limits())
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._mark = uuid.uuid4().hex
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | (env or {}) | {_MARK: self._mark},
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
        def while_alive():
            assert self.process.poll() is None, f"it exited:\n{self.output}"
            return condition()

        return wait_until(while_alive, what)

    def processes(self, containing=""):
        """The live processes that descend from this one, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get(_MARK) == self._mark
                if ours and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        # A process that sets its own title overwrites its environment, and so our mark.
        family = self.processes()
        for process in list(family):
            with suppress(psutil.Error):
                family += process.children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        print(self.output, end="", file=sys.stderr)  # pytest shows it when a test fails
        self.http.close()
        self.openai.close()
        self._log.close()


class Up(Running):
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
        """The replica processes that are still held."""
        return [
            process
            for process in self.processes("--hold-file=")
            for arg in process.cmdline()
            if arg.startswith("--hold-file=") and Path(arg.partition("=")[2]).exists()
        ]


@contextmanager
def up(*args, env=None, command=HEADRACE, cwd=None):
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
    port = free_port()
    running = Running([*HEADRACE, "serve", uri, "--name=demo", "--port", port, *args], port, env)
    try:
        if wait:
            running.wait_until(lambda: running.http.get("/ready").is_success, "the replica")
        yield running
    finally:
        running.close()
