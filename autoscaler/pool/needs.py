"""Turns a service's state and decision into the allocator's needs, one for each revision."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from autoscaler.fleets.interface import Gpus, ServiceState
from autoscaler.pool import config
from autoscaler.pool.model import Cause, Grant, Holder, Need, Nomination
from autoscaler.replica_plan import ReplicaInfo, scale_down_order
from autoscaler.revisions import ServiceDecision


class _Counts(NamedTuple):
    minimum: int
    needed: int
    kept: int
    patient: int = 0


@dataclass
class RevisionMemory:
    """What the allocator must be told of a revision's past, since it remembers nothing itself."""

    nominations: tuple[Nomination, ...]
    asked_s: float
    lacked: bool = False
    needed: int = 0
    placed_s: dict[str, float] = field(default_factory=dict)  # by replica
    unneeded_s: list[float] = field(default_factory=list)
    preempted: set[str] = field(default_factory=set)  # told to drain, and not yet seen to
    gave_way_s: float = -math.inf
    lent_to: str = ""
    may_start_s: float = math.inf  # since when it has had GPUs to take, and has taken none

    def record(self, replicas: list[ReplicaInfo], needed: int, now_s: float) -> tuple[Holder, ...]:
        """Takes in the replicas that have GPUs and the count needed, and returns the holders."""
        new = [replica for replica in replicas if replica.id not in self.placed_s]
        self.nominations = self.nominations[len(new) :] if self.lacked else self.nominations
        self.may_start_s = math.inf if new else self.may_start_s
        self.placed_s = {r.id: self.placed_s.get(r.id, now_s - r.placed_for_s) for r in replicas}
        self.preempted &= {replica.id for replica in replicas if not replica.draining}
        holders = tuple(
            Holder(r.id, r.gpus, self.placed_s[r.id], r.draining or r.id in self.preempted, r.stuck)
            for r in scale_down_order(replicas)
        )
        lacks = sum(not holder.draining for holder in holders) < needed
        if lacks and not self.lacked:
            self.asked_s = now_s
        self.lent_to = self.lent_to if lacks else ""
        self.unneeded_s[needed : self.needed] = [now_s] * (self.needed - needed)
        self.unneeded_s += [now_s] * (needed - len(self.unneeded_s))
        self.lacked, self.needed = lacks, needed
        return holders

    def nominate(self, need: Need, grant: Grant, now_s: float) -> None:
        """Stores a grant's nominations. One that is left unused expires, and its wait with it."""
        starts = grant.replicas - sum(not holder.draining for holder in need.holders)
        self.nominations = grant.nominations
        self.may_start_s = min(self.may_start_s, now_s) if starts > 0 else math.inf
        if now_s - self.may_start_s >= config.NOMINATION_S:
            self.nominations = grant.nominations[starts:]
            self.asked_s, self.may_start_s = now_s, math.inf

    def give_way(self, need: Need, grant: Grant, now_s: float) -> None:
        """Stores a grant's preemptions, and what they mean for the revision's next turn."""
        self.preempted.update(preemption.replica for preemption in grant.preemptions)
        if not grant.waiting:
            return
        if not self.lacked or not grant.replicas:
            self.asked_s, self.lacked = now_s, True
        if not grant.replicas:
            self.gave_way_s = now_s
        for _, preemptor, cause in grant.preemptions:
            namespace = preemptor.partition("/")[0]
            if cause is Cause.TURN and namespace != need.namespace:
                self.lent_to = namespace


def read_needs(
    state: ServiceState,
    decision: ServiceDecision | None,
    start_s: float,
    gpus: Gpus,
    memories: dict[str, RevisionMemory],
    now_s: float,
) -> list[Need]:
    """Returns a need for each revision that asks for GPUs, and updates the revisions' memories."""
    service, needs = state.service, []
    placed: defaultdict[str, list[ReplicaInfo]] = defaultdict(list)
    for replica in state.replicas:
        if replica.gpus and replica.placed:
            placed[replica.revision].append(replica)
    counts = _counts(state, decision, placed)
    for revision in memories.keys() - counts.keys():
        del memories[revision]
    for revision, (minimum, needed, kept, patient) in counts.items():
        lacks = sum(not replica.draining for replica in placed[revision]) < kept
        shape = gpus.shape(state, revision, lacks=lacks)
        if not shape:
            continue
        stored = state.nominations.get(revision, ())
        memory = memories.setdefault(revision, RevisionMemory(stored, now_s))
        holders = memory.record(placed[revision], needed, now_s)
        need = Need(
            service=service.key,
            revision=revision,
            namespace=service.namespace,
            shape=shape,
            minimum=minimum,
            needed=needed,
            kept=kept,
            holders=holders,
            start_s=start_s,
            patient=patient,
            asked_s=memory.asked_s,
            unneeded_s=tuple(memory.unneeded_s),
            # A standby follows the leader's hand-overs, so that it can finish them.
            nominations=memory.nominations if state.is_leader else stored,
            gave_way_s=memory.gave_way_s,
            lent_to=memory.lent_to,
        )
        needs.append(need)
    return needs


def _counts(
    state: ServiceState, decision: ServiceDecision | None, placed: dict[str, list[ReplicaInfo]]
) -> dict[str, _Counts]:
    """Returns how many replicas each revision must have, needs and would keep."""
    live = {r: sum(not replica.draining for replica in some) for r, some in placed.items()}
    if not decision:  # until the first, the service stays as it is
        return {revision: _Counts(count, count, count) for revision, count in live.items()}
    split, min_replicas = state.traffic_split, state.service.scaling.min_replicas
    kept, needed = split.sizes(decision), split.sizes(decision.only_needed())
    replaced = {revision: count for revision, count in live.items() if revision not in kept}

    # The replicas that a rollout is replacing stand in for their successors until those are ready.
    stable, stand_ins = split.stable, sum(replaced.values())
    wanted = needed[stable]
    if stand_ins:
        wanted = max(wanted, min(kept[stable], live.get(stable, 0) + stand_ins))
    urgent = max(0, needed[stable] - stand_ins)
    counts = {stable: _Counts(min(min_replicas, wanted), wanted, kept[stable], wanted - urgent)}
    ready = sum(replica.revision == stable for replica in state.ready)
    for revision, count in replaced.items():
        minimum, in_need = (min(count, max(0, n - ready)) for n in (min_replicas, needed[stable]))
        counts[revision] = _Counts(min(minimum, in_need), in_need, count)
        ready += count

    for revision in [revision for revision in kept if revision != stable]:
        count = needed[revision]
        if revision in split.failing:  # it is tried again only on GPUs that nobody needs
            count = min(count, live.get(revision, 0))
        if revision == split.canary:
            counts[revision] = _Counts(min(1, min_replicas, count), count, kept[revision])
        else:
            counts[revision] = _Counts(0, count, kept[revision], patient=count)
    return counts
