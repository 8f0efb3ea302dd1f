"""The local fleet."""

import asyncio
import logging
import signal
import time
from collections.abc import Set
from dataclasses import dataclass

from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import Launcher, is_alive, send_signal
from autoscaler.fleets.local.run_dir import LocalService, ReplicaProcess, Rollout, RunDir
from autoscaler.fleets.local.spares import Spares
from autoscaler.probe import Probe, Prober
from autoscaler.replica_plan import ReplicaInfo, plan_revisions, running_size
from autoscaler.revisions import ServiceDecision, TrafficSplit, resolve_split
from manifests.spec import ServiceSpec
from serve.protocol import ReplicaStatus

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF_S = 60
_STABLE_AFTER_S = 60  # a replica that served this long wipes out the failures before it
_FATAL_SILENCE_S = 20
_FATAL_LOADING_SILENCE_S = 120  # imports and loads can keep a sound replica from answering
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
    leading = True

    def __init__(
        self, run_dir: RunDir, machine: Machine, launcher: Launcher, prober: Prober, token: str
    ) -> None:
        self.token = token
        self._run_dir, self._machine, self._launcher = run_dir, machine, launcher
        self._prober, self._spares = prober, Spares(run_dir, machine, launcher)
        self._records = {record.id: record for record in run_dir.records()}
        self._rollouts = run_dir.rollouts()
        self._probes: dict[str, Probe] = {}
        self._sizes: dict[str, int] = {}
        self._troubles: dict[tuple[str, str], _Trouble] = {}
        self._starved: set[tuple[str, str]] = set()  # revisions that find no GPU

    def gateways(self) -> list[str]:
        return self._run_dir.gateways()

    async def observe(self, idle: Set[str]) -> list[ServiceState]:
        served = self._run_dir.services()
        keys = {service.key for service, _ in served}
        for record in self._records.values():
            if record.service_key not in keys:
                self._drain(record)
        self._reap()
        self._probes = self._prober.follow({r.id: r.url for r in self._records.values()})
        await self._prober.first_round()
        replicas: dict[str, list[ReplicaInfo]] = {}
        for record in self._records.values():
            replicas.setdefault(record.service_key, []).append(self._observe(record))
        self._sizes = {key: size for key, size in self._sizes.items() if key in keys}
        states = [self._state(one, replicas.get(one.service.key, [])) for one in served]
        self._remember(states)
        self._spares.keep_for(states, self._free_gpus())
        return states

    async def apply(self, state: ServiceState, sizing: ServiceDecision) -> None:
        key, traffic_split = state.service.key, state.traffic_split
        self._sizes[key] = sizing.whole.replicas
        versions, sizes = self._rollouts[key].versions, traffic_split.sizes(sizing)
        each = max(
            self._machine.fit(versions[revision]).gpus for revision in traffic_split.revisions
        )
        room = len(self._free_gpus()) // each if each else sum(sizes.values())
        plans = plan_revisions(state.replicas, sizes, room)
        starved = (
            plans[traffic_split.latest].blocked
            and traffic_split.latest not in traffic_split.failing
        )
        (self._starved.add if starved else self._starved.discard)((key, traffic_split.latest))
        for revision, plan in plans.items():
            for replica in plan.drain:
                self._drain(self._records[replica.id])
            if plan.start:
                self._start(versions[revision], plan.start)

    async def drain_all(self) -> None:
        self._spares.keep_for([], [])
        for record in self._records.values():
            self._drain(record)
        while self._records:
            await asyncio.sleep(0.05)
            self._reap()

    def _start(self, service: ServiceSpec, count: int) -> None:
        trouble, each = (
            self._trouble(service.key, service.revision),
            self._machine.fit(service).gpus,
        )
        for _ in range(count if time.monotonic() >= trouble.retry_at_s else 0):
            gpus = self._free_gpus()[:each]
            try:
                record = self._spares.take(service, gpus) or self._launcher.start(service, gpus)
            except OSError as error:
                trouble.add(f"no process could be started: {error}", True, time.monotonic())
                return
            self._records[record.id] = record
            self._save()

    def _free_gpus(self) -> list[str]:
        taken = {gpu for record in self._records.values() for gpu in record.gpus}
        return [gpu for gpu in self._machine.gpu_ids if gpu not in taken]

    def _line_up(self, service: ServiceSpec, replicas: list[ReplicaInfo]) -> TrafficSplit:
        key, latest = service.key, service.revision
        before = self._rollouts.get(key, Rollout()).history
        faulty = [r for r in (latest, before.canary) if self._trouble(key, r).cause]
        starved = (key, latest) in self._starved
        return resolve_split(before, latest, service.canary_percent, replicas, faulty, starved)

    def _remember(self, states: list[ServiceState]) -> None:
        rollouts = {}
        for state in states:
            service, history = state.service, state.traffic_split.history
            known = self._rollouts.get(service.key, Rollout()).versions
            kept = {r: known[r] for r in (history.rolled_out, history.canary) if r in known}
            rollouts[service.key] = Rollout(history, kept | {service.revision: service})
        if rollouts != self._rollouts:
            self._rollouts = rollouts
            self._run_dir.save_rollouts(rollouts)
        current = {(key, r) for key, rollout in rollouts.items() for r in rollout.versions}
        self._troubles = {key: t for key, t in self._troubles.items() if key in current}
        self._starved &= current

    def _state(self, served: LocalService, replicas: list[ReplicaInfo]) -> ServiceState:
        service, key = served.service, served.service.key
        fit, traffic_split = self._machine.fit(service), self._line_up(service, replicas)
        causes = (
            self._trouble(key, revision).cause for revision in reversed(traffic_split.revisions)
        )
        problem = next(filter(None, causes), "")
        if (key, traffic_split.latest) in self._starved:
            keeper = "the stable revision" if traffic_split.canary else "a service's last replica"
            problem = f"waiting for a free GPU; {keeper} does not give up its own"
        trouble = self._trouble(key, traffic_split.stable)
        resting = time.monotonic() < trouble.retry_at_s and not any(r.starting for r in replicas)
        return ServiceState(
            service=service,
            replicas=tuple(replicas),
            size=self._sizes.setdefault(key, running_size(replicas, service.revision)),
            ceiling=fit.ceiling,
            problem=problem,
            unavailable=trouble.at_start and resting,
            notes=(*service.warnings, *fit.notes),
            traffic_split=traffic_split,
            access=served.access,
        )

    def _observe(self, record: ReplicaProcess) -> ReplicaInfo:
        now_s = time.monotonic()
        status = self._probes[record.id].latest() or ReplicaStatus()
        if status.phase == "ready" and record.start_s is None:
            record.start_s = now_s - record.spawned_s
            self._trouble(record.service_key, record.revision).cause = ""
            log.info("%s: %s is ready after %.1f s", record.service_key, record.id, record.start_s)
            self._save()
        if record.kill_at_s is not None:
            status = status.model_copy(update={"phase": "draining"})
        start_s = now_s - record.spawned_s if record.start_s is None else record.start_s
        return ReplicaInfo(record.id, record.revision, record.url, status, start_s)

    def _drain(self, record: ReplicaProcess) -> None:
        if record.kill_at_s is None:
            record.kill_at_s = time.monotonic() + record.drain_s + _EXIT_GRACE_S
            send_signal(record, signal.SIGTERM)
            self._save()

    def _reap(self) -> None:
        now_s = time.monotonic()
        for record in list(self._records.values()):
            if record.kill_at_s is not None and now_s > record.kill_at_s:
                send_signal(record, signal.SIGKILL)
            elif self._is_frozen(record) and is_alive(record):
                self._run_dir.cause_file(record.id).write_text("it stopped answering")
                send_signal(record, signal.SIGKILL)
            if (ending := self._launcher.ending(record)) is None:
                continue
            del self._records[record.id]
            self._save()
            if record.kill_at_s is None:
                self._count_failure(record, ending, now_s)

    def _is_frozen(self, record: ReplicaProcess) -> bool:
        loading = record.start_s is None and record.kill_at_s is None
        limit_s = _FATAL_LOADING_SILENCE_S if loading else _FATAL_SILENCE_S
        return record.id in self._probes and self._probes[record.id].silent_s > limit_s

    def _count_failure(self, record: ReplicaProcess, ending: str, now_s: float) -> None:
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
