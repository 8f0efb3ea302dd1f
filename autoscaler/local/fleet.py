"""The local fleet."""

import asyncio
import logging
import signal
import time
from dataclasses import dataclass

from autoscaler.fleet import ServiceState
from autoscaler.local.machine import Machine
from autoscaler.local.process import Launcher, send_signal
from autoscaler.local.rundir import Record, RunDir
from autoscaler.policy.observation import Decision
from autoscaler.probe import Probe, Prober
from autoscaler.rollout import Replica, plan_revisions, revision_sizes
from manifests.service import Service
from serve.wire import ReplicaStatus

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF_S = 60
_STABLE_AFTER_S = 60  # a replica that served this long wipes out the failures before it
_FATAL_SILENCE_S = 60
_EXIT_GRACE_S = 20


@dataclass
class _Trouble:
    """The failures of one revision."""

    count: int = 0
    cause: str = ""
    retry_at_s: float = 0.0
    at_start: bool = False

    def add(self, cause: str, at_start: bool, now_s: float) -> None:
        if now_s >= self.retry_at_s:  # siblings that fail together count once
            self.retry_at_s = now_s + min(2.0 ** min(self.count, 10), _LONGEST_BACK_OFF_S)
            self.count += 1
        self.cause, self.at_start = cause, at_start


class LocalFleet:
    first_start_s = 5.0

    def __init__(
        self,
        run_dir: RunDir,
        machine: Machine,
        launcher: Launcher,
        prober: Prober,
        gateway: str,
        token: str,
    ) -> None:
        self.token = token
        self._run_dir, self._machine, self._launcher = run_dir, machine, launcher
        self._prober, self._gateway = prober, gateway
        self._records = {record.id: record for record in run_dir.records()}
        self._sizes: dict[str, int] = {}
        self._troubles: dict[tuple[str, str], _Trouble] = {}
        self._proven: dict[str, Service] = {}
        self._blocked: set[str] = set()

    def gateways(self) -> list[str]:
        return [self._gateway]

    async def survey(self) -> list[ServiceState]:
        services = self._run_dir.services()
        keys = {service.key for service in services}
        for record in self._records.values():
            if record.service_key not in keys:
                self._drain(record)
        self._reap()
        probes = await self._prober.follow({r.id: r.url for r in self._records.values()})
        replicas: dict[str, list[Replica]] = {}
        for record in self._records.values():
            replica = self._observe(record, probes[record.id])
            replicas.setdefault(record.service_key, []).append(replica)
        self._sizes = {key: size for key, size in self._sizes.items() if key in keys}
        self._proven = {key: service for key, service in self._proven.items() if key in keys}
        for service in services:
            if any(
                r.ready and r.revision == service.revision for r in replicas.get(service.key, [])
            ):
                self._proven[service.key] = service
        current = {(s.key, s.revision) for s in (*services, *self._proven.values())}
        self._troubles = {key: t for key, t in self._troubles.items() if key in current}
        return [self._state(service, replicas.get(service.key, [])) for service in services]

    async def apply(self, state: ServiceState, decision: Decision) -> None:
        service, wanted = state.service, decision.replicas
        self._sizes[service.key] = wanted
        fallback = self._fallback(service)
        versions = {version.revision: version for version in (fallback or service, service)}
        sizes = revision_sizes(
            state.replicas, service.revision, (fallback or service).revision, wanted
        )
        each = max(self._machine.fit(version).gpus for version in versions.values())
        room = len(self._free_gpus()) // each if each else 2 * wanted
        plans = plan_revisions(state.replicas, sizes, room)
        blocked = not fallback and plans[service.revision].blocked
        (self._blocked.add if blocked else self._blocked.discard)(service.key)
        for revision, plan in plans.items():
            for replica in plan.drain:
                self._drain(self._records[replica.id])
            self._start(versions[revision], plan.start)

    async def drain_all(self) -> None:
        for record in self._records.values():
            self._drain(record)
        while self._records:
            await asyncio.sleep(0.05)
            self._reap()

    def _start(self, service: Service, count: int) -> None:
        trouble, each = (
            self._trouble(service.key, service.revision),
            self._machine.fit(service).gpus,
        )
        for _ in range(count if time.monotonic() >= trouble.retry_at_s else 0):
            try:
                record = self._launcher.start(service, self._free_gpus()[:each])
            except OSError as error:
                trouble.add(f"no process could be started: {error}", True, time.monotonic())
                return
            self._records[record.id] = record
            self._save()

    def _free_gpus(self) -> list[str]:
        taken = {gpu for record in self._records.values() for gpu in record.gpus}
        return [gpu for gpu in self._machine.gpu_ids if gpu not in taken]

    def _fallback(self, service: Service) -> Service | None:
        """The service as it last served, while an edit to it fails to start."""
        proven = self._proven.get(service.key, service)
        failing = self._trouble(service.key, service.revision).cause
        return proven if failing and proven.revision != service.revision else None

    def _state(self, service: Service, replicas: list[Replica]) -> ServiceState:
        fit, trouble = self._machine.fit(service), self._trouble(service.key, service.revision)
        live = [r for r in replicas if not r.draining]
        current = [r for r in live if r.revision == service.revision]
        # After a restart the size is whatever the autoscaler before left running.
        size = self._sizes.setdefault(service.key, max(len(current), len(live) - len(current)))
        problem = trouble.cause
        if service.key in self._blocked:
            problem = "waiting for a free GPU; a service's last replica does not give up its own"
        trouble = self._trouble(service.key, (self._fallback(service) or service).revision)
        resting = time.monotonic() < trouble.retry_at_s and not any(r.starting for r in live)
        return ServiceState(
            service=service,
            replicas=tuple(replicas),
            size=size,
            ceiling=fit.ceiling,
            problem=problem,
            hopeless=trouble.at_start and resting,
            notes=(*service.warnings, *fit.notes),
        )

    def _observe(self, record: Record, probe: Probe) -> Replica:
        now_s = time.monotonic()
        status = probe.latest() or ReplicaStatus()
        if status.phase == "ready" and record.start_s is None:
            record.start_s = now_s - record.spawned_s
            self._trouble(record.service_key, record.revision).cause = ""
            log.info("%s: %s is ready after %.1f s", record.service_key, record.id, record.start_s)
            self._save()
        if record.kill_at_s is not None:
            status = status.model_copy(update={"phase": "draining"})
        elif status.phase == "ready" and probe.silent_s > _FATAL_SILENCE_S:
            self._run_dir.cause_file(record.id).write_text("it stopped answering")
            send_signal(record, signal.SIGKILL)
        start_s = now_s - record.spawned_s if record.start_s is None else record.start_s
        return Replica(record.id, record.revision, record.url, status, start_s)

    def _drain(self, record: Record) -> None:
        if record.kill_at_s is None:
            record.kill_at_s = time.monotonic() + record.drain_s + _EXIT_GRACE_S
            send_signal(record, signal.SIGTERM)
            self._save()

    def _reap(self) -> None:
        now_s = time.monotonic()
        for record in list(self._records.values()):
            if record.kill_at_s is not None and now_s > record.kill_at_s:
                send_signal(record, signal.SIGKILL)
            if (ending := self._launcher.ending(record)) is None:
                continue
            del self._records[record.id]
            self._save()
            if record.kill_at_s is None:
                self._count_failure(record, ending, now_s)

    def _count_failure(self, record: Record, ending: str, now_s: float) -> None:
        trouble = self._trouble(record.service_key, record.revision)
        if record.start_s is None:
            cause = f"a replica failed to start: {ending}"
        else:
            cause = f"a replica stopped: {ending}"
            if now_s - record.spawned_s - record.start_s > _STABLE_AFTER_S:
                trouble.count = 0
        if cause != trouble.cause:
            log.error("%s: %s", record.service_key, cause)
        trouble.add(cause, record.start_s is None, now_s)

    def _trouble(self, service_key: str, revision: str) -> _Trouble:
        return self._troubles.setdefault((service_key, revision), _Trouble())

    def _save(self) -> None:
        self._run_dir.save_records(list(self._records.values()))
