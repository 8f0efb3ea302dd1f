"""Starts, signals and reaps the processes of local replicas."""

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
from autoscaler.fleets.local.log_files import read_tail, remove_log, rotate_if_full
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.run_dir import ReplicaProcess, RunDir
from autoscaler.routes import replica_token
from headrace_core.parent_death import tie_to_parent
from manifests.parse.command_line import expand_variables, paths_pattern
from manifests.spec import ServiceSpec
from serve.protocol import DIGEST_VARIABLE, SOCKETS_VARIABLE, token_digest

# -P keeps a `serve.py` or `manifests/` in the working directory from shadowing ours.
HEADRACE_COMMAND = (sys.executable, "-P", "-m", "headrace")
_LOG_TAIL_LINES = 5
_MAX_CAUSE_BYTES = 4096  # as in a pod's termination message
_CREATE_TIME_SLACK_S = 2  # setting the clock shifts a process's creation time a little


class Launcher:
    """Starts `headrace serve` processes, and says why one has exited.

    `command` runs `headrace`. `parent_pipe` is the reading end of the pipe that `headrace up`
    holds open. Replicas are tied to that and not to the autoscaler, so they die with `up`, but
    outlive an autoscaler that crashes and are adopted by the next.
    """

    def __init__(
        self,
        command: Sequence[str],
        run_dir: RunDir,
        machine: Machine,
        token: str,
        parent_pipe: int,
    ) -> None:
        self._command, self._run_dir, self._machine = command, run_dir, machine
        self._token, self._parent_pipe = token, parent_pipe
        self._children: dict[str, subprocess.Popen[bytes]] = {}  # adopted replicas are not here

    def start(
        self, service: ServiceSpec, gpus: list[str], spare: bool = False, prefetch: bool = False
    ) -> ReplicaProcess:
        """Starts a replica. A spare waits before its pull until its hold file is removed.

        With `prefetch` it only pulls, and `gpus` is empty.
        """
        replica_id = f"{service.name[:50]}-{secrets.token_hex(3)}"
        env = self._environment(service, gpus)
        # The socket is opened here and handed over, so nothing can take the port in between.
        with (
            socket.create_server(("127.0.0.1", 0), backlog=4096) as listener,
            self._run_dir.log_file(replica_id).open("ab") as log,
        ):
            port = listener.getsockname()[1]
            env[SOCKETS_VARIABLE] = str(listener.fileno())
            options = [f"--port={port}", f"--cause-file={self._run_dir.cause_file(replica_id)}"]
            if spare:
                self._run_dir.hold_file(replica_id).touch()
                options.append(f"--hold-file={self._run_dir.hold_file(replica_id)}")
            if service.memory_limit_bytes and not service.gpus:
                options.append(f"--memory-limit={service.memory_limit_bytes}")
            flags = [expand_variables(flag, env) for flag in service.engine_args]
            mounts_folder = self._run_dir.mounts_folder(replica_id)
            mount_options, flags = _relocate_mounts(mounts_folder, service, flags)
            options += mount_options
            engine = self._machine.fit(service).engine
            uri = service.storage_uri or ""
            real_gpus = 0 if engine == "synthetic" else len(gpus)
            if prefetch:
                options.append("--prefetch")
                real_gpus = self._machine.fit(service).gpus  # they decide which engine `auto` is
            args = service.serve_args(*options, engine=engine, gpus=real_gpus, uri=uri)
            child = self._children[replica_id] = subprocess.Popen(
                tie_to_parent([*self._command, *args, *flags]),
                env=env,
                stdin=self._parent_pipe,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        return ReplicaProcess(
            id=replica_id,
            service_key=service.key,
            revision=service.revision,
            url=f"http://127.0.0.1:{port}",
            gpus=gpus,
            pid=child.pid,
            born_s=psutil.Process(child.pid).create_time(),
            spawned_s=time.monotonic(),
            drain_s=service.timeout_s,
        )

    def reap(self, process: ReplicaProcess) -> str | None:
        """Returns why a replica has exited, and removes its files.

        While it runs, this keeps its log within the limit, and returns None.
        """
        log_file = self._run_dir.log_file(process.id)
        child = self._children.get(process.id)
        running = child.poll() is None if child else is_alive(process)
        if running:
            rotate_if_full(log_file)
            return None
        self._children.pop(process.id, None)
        code = child.returncode if child else 0  # that of an adopted replica cannot be had
        cause_file = self._run_dir.cause_file(process.id)
        cause, log = _read_if_present(cause_file), read_tail(log_file)
        cause_file.unlink(missing_ok=True)
        remove_log(log_file)
        if log and not process.draining:
            with suppress(OSError):  # a full disk must not keep the replica from being replaced
                self._run_dir.failed_log_file(process.service_key).write_bytes(log)
        shutil.rmtree(self._run_dir.mounts_folder(process.id), ignore_errors=True)
        if cause:
            return cause
        if code == -signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        lines = log[-_MAX_CAUSE_BYTES:].decode(errors="replace").splitlines()
        return "\n".join([f"it exited with {code}:", *lines[-_LOG_TAIL_LINES:]])

    def _environment(self, service: ServiceSpec, gpus: list[str]) -> dict[str, str]:
        env = {
            "OMP_NUM_THREADS": str(self._machine.threads(service)),
            **replica_environment(service, os.environ),
            DIGEST_VARIABLE: token_digest(replica_token(self._token, service.key)),
        }
        if self._machine.gpu_ids:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # nvidia-smi's order, which the ids are in
        return env


def is_alive(record: ReplicaProcess) -> bool:
    """Returns whether the replica still runs, and not some later process with the same pid."""
    try:
        process = psutil.Process(record.pid)
        same_process = abs(process.create_time() - record.born_s) < _CREATE_TIME_SLACK_S
        return same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send_signal(process: ReplicaProcess, number: signal.Signals) -> None:
    if is_alive(process):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


def _relocate_mounts(
    root: Path, service: ServiceSpec, flags: list[str]
) -> tuple[list[str], list[str]]:
    """Moves the models that a pod has at fixed paths to the same paths under `root`.

    Returns the options of `serve` that link them there, and the engine's flags with the new paths.
    """
    if not service.sources:
        return [], flags
    pod_paths = paths_pattern(*(source.path for source in service.sources))
    options = [f"--mount={root}{mount.path}={mount.uri}" for mount in service.mounts]
    if any(map(pod_paths.search, flags)):
        options.append(f"--link-dir={root}{service.weights_path}")
    return options, [pod_paths.sub(lambda match: f"{root}{match[0]}", flag) for flag in flags]


def _read_if_present(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""
