"""Keeps spares: replicas that are started ahead of need, do their imports, and wait.

A spare is the very process that would be started later, with its service's environment and GPUs,
so nothing is forked. It waits before pulling the weights for as long as its hold file exists. That
file holds its record, by which a restarted autoscaler adopts it.
"""

import logging
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter, ValidationError

from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import Launcher, is_alive, send_signal
from autoscaler.fleets.local.run_dir import ReplicaProcess, RunDir
from manifests.spec import ServiceSpec
from serve.protocol import token_digest

log = logging.getLogger(__name__)
_RETRY_AFTER_S = 60


@dataclass(frozen=True)
class _SpareKey:
    """Identifies a spare by all that its process was given at its start, and cannot change."""

    service_key: str
    revision: str
    gpus: tuple[str, ...]
    threads: int
    variables_digest: str  # a Secret may change without a new revision


_HOLD_FILE = TypeAdapter(tuple[_SpareKey, ReplicaProcess])


class Spares:
    """Starts and kills spares, and hands one over when its service scales up."""

    def __init__(self, run_dir: RunDir, machine: Machine, launcher: Launcher) -> None:
        self._run_dir, self._machine, self._launcher = run_dir, machine, launcher
        self._waiting: dict[_SpareKey, ReplicaProcess] = {}
        self._killed: list[ReplicaProcess] = []  # until they have been reaped
        self._retry_at_s: dict[str, float] = {}  # by service key
        for file in run_dir.hold_files():
            with suppress(ValidationError):  # its autoscaler died while writing it
                key, process = _HOLD_FILE.validate_json(file.read_bytes())
                self._waiting[key] = process

    def take(self, service: ServiceSpec, gpus: Sequence[str]) -> ReplicaProcess | None:
        """Lets a matching spare go on to become a replica, if there is one."""
        key = self._key(service, gpus)
        if key not in self._waiting or not is_alive(self._waiting[key]):
            return None
        process = self._waiting.pop(key)
        self._run_dir.hold_file(process.id).unlink()
        return replace(process, spawned_s=time.monotonic())

    def reconcile(self, states: Sequence[ServiceState], free_gpus: Sequence[str]) -> None:
        """Starts the spares that these services should have, and kills all others."""
        wanted = self._wanted(states, free_gpus)
        for key, process in list(self._waiting.items()):
            if key not in wanted:
                send_signal(process, signal.SIGKILL)
                self._killed.append(self._waiting.pop(key))
            elif exit_cause := self._reap(process):
                del self._waiting[key]
                self._record_failure(key, exit_cause)
        self._killed = [process for process in self._killed if not self._reap(process)]
        # A spare's imports would take the cores from a replica that somebody is waiting for.
        if any(state.starting for state in states):
            return
        self._retry_at_s = {k: s for k, s in self._retry_at_s.items() if s > time.monotonic()}
        for key, service in wanted.items():
            if key not in self._waiting and key.service_key not in self._retry_at_s:
                self._start(key, service)

    def _wanted(
        self, states: Sequence[ServiceState], free_gpus: Sequence[str]
    ) -> dict[_SpareKey, ServiceSpec]:
        """Picks a spare for each service that can grow, first for those with fewest replicas."""
        wanted: dict[_SpareKey, ServiceSpec] = {}
        for state in sorted(states, key=lambda state: state.size):
            if len(wanted) >= self._machine.max_spares:
                break
            service, fit = state.service, self._machine.fit(state.service)
            can_grow = state.size in range(
                service.scaling.min_replicas, service.scaling.max_replicas
            )
            can_run = not service.stopped and not state.problem and fit.gpus <= len(free_gpus)
            if can_grow and can_run and fit.engine != "synthetic":
                wanted[self._key(service, free_gpus[: fit.gpus])] = service
        return wanted

    def _start(self, key: _SpareKey, service: ServiceSpec) -> None:
        try:
            process = self._waiting[key] = self._launcher.start(service, list(key.gpus), spare=True)
            self._run_dir.hold_file(process.id).write_bytes(_HOLD_FILE.dump_json((key, process)))
        except Exception as error:  # whatever the cause, the next attempt must wait
            self._record_failure(key, str(error))

    def _reap(self, process: ReplicaProcess) -> str | None:
        if exit_cause := self._launcher.reap(process):
            self._run_dir.hold_file(process.id).unlink(missing_ok=True)
        return exit_cause

    def _record_failure(self, key: _SpareKey, cause: str) -> None:
        log.warning("%s: its spare failed, so the next start is cold: %s", key.service_key, cause)
        self._retry_at_s[key.service_key] = time.monotonic() + _RETRY_AFTER_S

    def _key(self, service: ServiceSpec, gpus: Sequence[str]) -> _SpareKey:
        return _SpareKey(
            service_key=service.key,
            revision=service.revision,
            gpus=tuple(gpus),
            threads=self._machine.threads(service),
            variables_digest=token_digest(repr(service.resolved_env)),
        )
