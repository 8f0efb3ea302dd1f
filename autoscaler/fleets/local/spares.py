"""Spares: replicas that are started ahead of need, do their imports, and wait before the pull.

A spare is the very process that would be started later, with its service's environment and GPUs,
so nothing is forked. It waits for as long as its hold file exists. That file has its record, by
which a restarted autoscaler takes it over.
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
class _Kind:
    """All that a process is given at its start and cannot change."""

    service_key: str
    revision: str
    gpus: tuple[str, ...]
    threads: int
    variables_digest: str  # a Secret may change without a new revision


_SAVED = TypeAdapter(tuple[_Kind, ReplicaProcess])


class Spares:
    def __init__(self, run_dir: RunDir, machine: Machine, launcher: Launcher) -> None:
        self._run_dir, self._machine, self._launcher = run_dir, machine, launcher
        self._held: dict[_Kind, ReplicaProcess] = {}
        self._dying: list[ReplicaProcess] = []
        self._retry_at_s = 0.0
        for file in run_dir.hold_files():
            with suppress(ValidationError):  # its autoscaler died while writing it
                kind, record = _SAVED.validate_json(file.read_bytes())
                self._held[kind] = record

    def take(self, service: ServiceSpec, gpus: Sequence[str]) -> ReplicaProcess | None:
        """Lets a spare go on as a replica, if there is one of this kind."""
        kind = self._kind(service, gpus)
        if kind not in self._held or not is_alive(self._held[kind]):
            return None
        record = self._held.pop(kind)
        self._run_dir.hold_file(record.id).unlink()
        return replace(record, spawned_s=time.monotonic())

    def keep_for(self, states: Sequence[ServiceState], free_gpus: Sequence[str]) -> None:
        """One for each service that may grow; first for those with the fewest replicas."""
        wanted: dict[_Kind, ServiceSpec] = {}
        for state in sorted(states, key=lambda state: state.size):
            service, fit = state.service, self._machine.fit(state.service)
            may_grow = service.scaling.min_replicas <= state.size < service.scaling.max_replicas
            may_run = not (service.stopped or state.problem) and fit.gpus <= len(free_gpus)
            room = len(wanted) < self._machine.spares
            if may_grow and may_run and room and fit.engine != "synthetic":
                wanted[self._kind(service, free_gpus[: fit.gpus])] = service
        for kind, record in list(self._held.items()):
            if kind not in wanted:
                send_signal(record, signal.SIGKILL)
                self._dying.append(self._held.pop(kind))
            elif ending := self._ending(record):
                del self._held[kind]
                self._give_up(kind, ending)
        self._dying = [record for record in self._dying if not self._ending(record)]
        # A spare's imports would take the cores from a replica that somebody is waiting for.
        if not any(replica.starting for state in states for replica in state.replicas):
            for kind, service in wanted.items():
                if kind not in self._held and time.monotonic() >= self._retry_at_s:
                    self._start(kind, service)

    def _start(self, kind: _Kind, service: ServiceSpec) -> None:
        try:
            record = self._held[kind] = self._launcher.start(service, list(kind.gpus), held=True)
            self._run_dir.hold_file(record.id).write_bytes(_SAVED.dump_json((kind, record)))
        except OSError as error:
            self._give_up(kind, str(error))

    def _ending(self, record: ReplicaProcess) -> str | None:
        if ending := self._launcher.ending(record):
            self._run_dir.hold_file(record.id).unlink(missing_ok=True)
        return ending

    def _give_up(self, kind: _Kind, cause: str) -> None:
        log.warning("%s: its spare failed, so the next start is cold: %s", kind.service_key, cause)
        self._retry_at_s = time.monotonic() + _RETRY_AFTER_S

    def _kind(self, service: ServiceSpec, gpus: Sequence[str]) -> _Kind:
        threads, variables = (
            self._machine.threads(service),
            token_digest(repr(service.resolved_env)),
        )
        return _Kind(service.key, service.revision, tuple(gpus), threads, variables)
