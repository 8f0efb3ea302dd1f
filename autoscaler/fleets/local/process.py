"""Starts, finds and ends replica processes."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from autoscaler.fleets.local.environment import replica_environment
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.run_dir import ReplicaProcess, RunDir
from autoscaler.routes import replica_token
from manifests.parse.flags import expand, paths_pattern
from manifests.spec import ServiceSpec
from serve.protocol import DIGEST_VARIABLE, SOCKETS_VARIABLE, token_digest

# -P keeps a `serve.py` or `manifests/` in the working directory from shadowing ours.
HEADRACE_COMMAND = (sys.executable, "-P", "-m", "headrace")
_LAST_LINES = 5


class Launcher:
    def __init__(
        self, command: Sequence[str], run_dir: RunDir, machine: Machine, token: str
    ) -> None:
        """`command` runs `headrace`."""
        self._command, self._run_dir, self._machine, self._token = command, run_dir, machine, token
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, service: ServiceSpec, gpus: list[str], held: bool = False) -> ReplicaProcess:
        id = f"{service.name[:50]}-{secrets.token_hex(3)}"
        env = {
            "OMP_NUM_THREADS": str(self._machine.threads(service)),
            **replica_environment(service, os.environ),
        }
        env[DIGEST_VARIABLE] = token_digest(replica_token(self._token, service.key))
        if self._machine.gpu_ids:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        # The socket is opened here and handed over, so nothing can take the port in between.
        with (
            socket.create_server(("127.0.0.1", 0), backlog=4096) as listener,
            self._run_dir.log_file(id).open("ab") as log,
        ):
            port = listener.getsockname()[1]
            env[SOCKETS_VARIABLE] = str(listener.fileno())
            options = [f"--port={port}", f"--cause-file={self._run_dir.cause_file(id)}"]
            if held:
                self._run_dir.hold_file(id).touch()
                options.append(f"--hold-file={self._run_dir.hold_file(id)}")
            if service.memory_limit_bytes and not service.gpus:
                options.append(f"--memory-limit={service.memory_limit_bytes}")
            flags = [expand(flag, env) for flag in service.engine_args]
            mounting, flags = _mounted_under(self._run_dir.mounts_folder(id), service, flags)
            options += mounting
            engine = self._machine.fit(service).engine
            uri = service.storage_uri or ""
            args = service.serve_args(*options, engine=engine, gpus=len(gpus), uri=uri)
            child = self._children[id] = subprocess.Popen(
                [*self._command, *args, *flags],
                env=env,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        return ReplicaProcess(
            id=id,
            service_key=service.key,
            revision=service.revision,
            url=f"http://127.0.0.1:{port}",
            gpus=gpus,
            pid=child.pid,
            born_s=psutil.Process(child.pid).create_time(),
            spawned_s=time.monotonic(),
            drain_s=service.timeout_s,
        )

    def ending(self, record: ReplicaProcess) -> str | None:
        """Why a replica is gone, after which it is forgotten; None while it runs."""
        child = self._children.get(record.id)
        if child.poll() is None if child else is_alive(record):
            return None
        code = self._children.pop(record.id).returncode if child else 0
        files = self._run_dir.cause_file(record.id), self._run_dir.log_file(record.id)
        cause, log = (file.read_text(errors="replace") if file.exists() else "" for file in files)
        if log and record.kill_at_s is None:
            files[1].replace(self._run_dir.failed_log_file(record.service_key))
        for file in files:
            file.unlink(missing_ok=True)
        shutil.rmtree(self._run_dir.mounts_folder(record.id), ignore_errors=True)
        if code == -signal.SIGKILL:
            return cause or "it was killed, perhaps for lack of memory"
        return cause or "\n".join([f"it exited with {code}:", *log.splitlines()[-_LAST_LINES:]])


def _mounted_under(
    root: Path, service: ServiceSpec, flags: list[str]
) -> tuple[list[str], list[str]]:
    """Options that link under `root` what a pod has at fixed paths, and flags that look there."""
    if not service.sources:
        return [], flags
    places = paths_pattern(*(source.path for source in service.sources))
    options = [f"--mount={root}{mount.path}={mount.uri}" for mount in service.mounts]
    if any(map(places.search, flags)):
        options.append(f"--link-dir={root}{service.weights_path}")
    return options, [places.sub(lambda place: f"{root}{place[0]}", flag) for flag in flags]


def is_alive(record: ReplicaProcess) -> bool:
    try:
        process = psutil.Process(record.pid)
        same = abs(process.create_time() - record.born_s) < 2  # clock changes shift it a little
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send_signal(record: ReplicaProcess, number: signal.Signals) -> None:
    if is_alive(record):
        with suppress(ProcessLookupError):
            os.kill(record.pid, number)
