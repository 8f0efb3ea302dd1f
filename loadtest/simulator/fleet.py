"""Starts and drains simulated replicas, and describes them as a real fleet would."""

import itertools
from collections import deque
from dataclasses import replace
from functools import lru_cache

from autoscaler.fleets.interface import ServiceState
from autoscaler.policy.objective.learnt import Learnt
from autoscaler.pool.machine import MACHINE
from autoscaler.pool.service_grant import ServiceGrant
from autoscaler.replica_plan import ReplicaInfo
from loadtest.simulator.replica import SimulatedReplica
from manifests.spec import ServiceSpec
from serve.engines.profile import LatencyProfile
from serve.engines.timings import TimingLog
from serve.protocol import Phase, ReplicaStatus

REVISION = ""  # a simulated service has only one


class SimulatedFleet:
    """Holds one service's replicas. The first `size` are ready at time zero."""

    def __init__(
        self, service: ServiceSpec, profile: LatencyProfile, start_s: float, size: int
    ) -> None:
        self.size = size  # the replica count last asked for
        self.ready_count = 0
        self.gpus_each = service.gpus * service.pods
        self.learnt: Learnt | None = None  # what the autoscaler has stored
        self.replicas: dict[str, SimulatedReplica] = {}  # oldest first, draining ones included
        self._service, self._profile, self._start_s = service, profile, start_s
        engine_limit = profile.max_sequences
        self._capacity = min(service.container_concurrency or engine_limit, engine_limit)
        self._starting: deque[SimulatedReplica] = deque()
        self._ids = map(str, itertools.count())
        self._start(size, -start_s)
        self.finish_starts(0)

    @property
    def starting_count(self) -> int:
        return len(self._starting)

    @property
    def live_count(self) -> int:
        """Returns the replicas that are not draining."""
        return self.ready_count + len(self._starting)

    def state(self, now_s: float) -> ServiceState:
        """Returns what the autoscaler would observe of the service."""
        replicas = tuple(self._describe(replica, now_s) for replica in self.replicas.values())
        if self._service.scaling.objective:
            replicas = tuple(self._with_timings(replica, now_s) for replica in replicas)
        return ServiceState(self._service, replicas, self.size, learnt=self.learnt)

    def finish_starts(self, now_s: float) -> bool:
        """Marks as ready the replicas whose start is over, and returns whether there were any."""
        before = self.ready_count
        while self._starting and self._starting[0].created_s + self._start_s <= now_s:
            self._starting.popleft().ready = True
            self.ready_count += 1
        return self.ready_count > before

    def resize(self, size: int, grant: ServiceGrant, now_s: float) -> None:
        """Starts and drains the replicas that the product's own planner chooses."""
        self.size = size
        # Of replicas that are equally busy the planner drains the first, so the newest go first.
        newest_first = sorted(self.replicas.values(), key=lambda replica: -replica.created_s)
        replicas = [self._describe(replica, now_s) for replica in newest_first]
        plan = grant.plan(replicas, {REVISION: size})[REVISION]
        preempted = [preemption.replica for preemption in grant.preemptions]
        for id in [*preempted, *(drained.id for drained in plan.drain)]:
            replica = self.replicas.get(id)
            if not replica or replica.draining:
                continue
            replica.draining = True
            if replica.ready:
                self.ready_count -= 1
            else:
                self._starting.remove(replica)
            self.remove_if_drained(replica)
        self._start(plan.start, now_s)

    def remove_if_drained(self, replica: SimulatedReplica) -> None:
        if replica.draining and not replica.running:
            del self.replicas[replica.id]

    def _start(self, count: int, now_s: float) -> None:
        for id in itertools.islice(self._ids, count):
            self.replicas[id] = SimulatedReplica(id, self._profile, now_s)
            if self._service.scaling.objective:
                self.replicas[id].timings = TimingLog()
            self._starting.append(self.replicas[id])

    def _with_timings(self, info: ReplicaInfo, now_s: float) -> ReplicaInfo:
        replica = self.replicas[info.id]
        if not replica.ready or not replica.timings:
            return info
        reported = {
            "start_s": self._start_s,
            "kv_cache_tokens": self._profile.memory_tokens,
            "timings": replica.timings.recent(now_s),
        }
        return replace(info, status=info.status.model_copy(update=reported))

    def _describe(self, replica: SimulatedReplica, now_s: float) -> ReplicaInfo:
        phase: Phase
        if replica.draining:
            phase = "draining"
        elif replica.ready:
            phase = "ready"
        else:
            phase = "loading"
        start_s = self._start_s if replica.ready else now_s - replica.created_s
        return _replica_info(
            replica.id,
            phase,
            self._capacity,
            replica.running,
            replica.stalled,
            start_s,
            self.gpus_each,
        )


# Every replica is described each simulated second, mostly with values that it has had before.
@lru_cache(maxsize=4096)
def _replica_info(
    id: str, phase: Phase, capacity: int, running: int, stalled: bool, start_s: float, gpus: int
) -> ReplicaInfo:
    status = ReplicaStatus(phase=phase, capacity=capacity, running=running, stalled=stalled)
    held = ((MACHINE, gpus),) if gpus else ()
    return ReplicaInfo(id=id, revision=REVISION, url="", status=status, start_s=start_s, gpus=held)
