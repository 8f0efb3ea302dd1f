"""Keeps a process for each service that asks for a prefetch, which pulls and pins its weights."""

import signal
import time
from collections.abc import Iterable, Mapping

from autoscaler.fleets.interface import Prefetched
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import Launcher, send_signal
from autoscaler.fleets.local.run_dir import ReplicaProcess, RunDir
from autoscaler.probe import Probe
from manifests.spec import ServiceSpec

_RETRY_AFTER_S = 60
_NODE = "this machine"


class Prefetches:
    """Starts and kills the prefetch processes. It adopts those of an autoscaler that died."""

    def __init__(self, run_dir: RunDir, machine: Machine, launcher: Launcher) -> None:
        self._run_dir, self._machine, self._launcher = run_dir, machine, launcher
        self._running = {(p.service_key, p.revision): p for p in run_dir.prefetch_processes()}
        self._killed: list[ReplicaProcess] = []  # until they have been reaped
        self._failures: dict[tuple[str, str], tuple[str, float]] = {}  # the cause, when to retry

    @property
    def urls(self) -> dict[str, str]:
        return {process.id: process.url for process in self._running.values()}

    def status(self, service: ServiceSpec, probes: Mapping[str, Probe]) -> Prefetched | None:
        if not service.prefetch_nodes:
            return None
        key = service.key, service.revision
        probe = probes.get(self._running[key].id) if key in self._running else None
        if probe and probe.ready:
            return Prefetched(1, (_NODE,))
        return Prefetched(1, (), self._failures.get(key, ("", 0))[0])

    def reconcile(self, services: Iterable[ServiceSpec]) -> None:
        wanted = {
            (service.key, service.revision): service
            for service in services
            if service.prefetch_nodes
            and not service.stopped
            and self._machine.fit(service).engine != "synthetic"
        }
        before, now_s = dict(self._running), time.monotonic()
        self._failures = {key: failure for key, failure in self._failures.items() if key in wanted}
        for key, process in before.items():
            if key not in wanted:
                send_signal(process, signal.SIGKILL)  # its finished ranges are kept
                process.kill_at_s = now_s
                self._killed.append(self._running.pop(key))
            elif cause := self._launcher.reap(process):
                del self._running[key]
                self._failures[key] = cause, now_s + _RETRY_AFTER_S
        self._killed = [process for process in self._killed if not self._launcher.reap(process)]
        for key in wanted.keys() - self._running.keys():
            if now_s >= self._failures.get(key, ("", 0))[1]:
                try:
                    self._running[key] = self._launcher.start(wanted[key], [], prefetch=True)
                except Exception as error:  # whatever the cause, the next attempt must wait
                    self._failures[key] = str(error), now_s + _RETRY_AFTER_S
        if self._running != before:
            self._run_dir.save_prefetch_processes(list(self._running.values()))
