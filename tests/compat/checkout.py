"""One version of Headrace, the release or today's, used only from outside."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.testbed import PROJECT
from tests.testbed.product import Running
from tests.testbed.waiting import free_port

MANIFESTS = Path(__file__).parent / "manifests"


@dataclass(frozen=True)
class Checkout:
    root: Path
    python: str  # an interpreter in which this checkout is installed

    @property
    def command(self):
        # -P keeps the working directory, which may be the other checkout, off the import path.
        return [self.python, "-P", "-m", "headrace"]

    def run(self, *args, env=None):
        """Runs a command that must succeed, and returns its standard output."""
        return _output([*self.command, *args], env)

    def json(self, *args, env=None):
        return json.loads(self.run(*args, "--json", env=env))

    def objects(self, *args, env=None):
        return list(yaml.load_all(self.run(*args, env=env), yaml.CSafeLoader))

    def introspect(self, *args):
        script = Path(__file__).with_name("introspect.py")
        return json.loads(_output([self.python, "-P", script, *args]))

    @contextmanager
    def server(self, name, *args, env=None):
        """Starts a server on a free port, with JSON logs. It may not be listening yet."""
        port, env = free_port(), {"HEADRACE_LOG_FORMAT": "json", **(env or {})}
        running = Running([*self.command, name, f"--port={port}", *args], port, env)
        try:
            yield running
        finally:
            running.close()


TODAY = Checkout(PROJECT, sys.executable)


def wait_ready(server, path="/ready"):
    server.wait_until(lambda: server.http.get(path).is_success, f"{path} of {server.url}")


def _output(command, env=None):
    command = list(map(str, command))
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stderr}"
    return done.stdout
