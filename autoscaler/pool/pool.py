"""Runs the allocator on the services' states, and carries its grants from one call to the next."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial

from autoscaler.fleets.interface import Gpus, ServiceState
from autoscaler.pool.allocate import allocate
from autoscaler.pool.model import Grant, Inventory, Need, Preemption
from autoscaler.pool.needs import RevisionMemory, read_needs
from autoscaler.pool.reasons import explain_wait, gpus_by_service
from autoscaler.pool.service_grant import ServiceGrant
from autoscaler.revisions import ServiceDecision

# While replicas wait, the passing of time alone can end a protection or a turn.
_REALLOCATE_EVERY_S = 1.0


@dataclass
class _Member:
    """One service, as the pool last saw it."""

    state: ServiceState
    decision: ServiceDecision | None
    start_s: float
    needs: list[Need] = field(default_factory=list)
    memories: dict[str, RevisionMemory] = field(default_factory=dict)  # by revision


class GpuPool:
    """Keeps a grant for each service that asks for GPUs. Call `update`, and then `allocate`."""

    def __init__(self) -> None:
        self.grants: dict[str, ServiceGrant] = {}  # by service key
        self.new_preemptions: list[tuple[str, Preemption]] = []  # of the last call, by victim
        self._members: dict[str, _Member] = {}
        self._updated: set[str] = set()
        self._unsettled: set[str] = set()  # those that wait, start or give way
        self._inventory: Inventory | None = None  # that of the last allocation, if it still holds
        self._allocated_s = -math.inf

    @property
    def is_settled(self) -> bool:
        """Whether no replica waits, is about to start or is giving way."""
        return not self._unsettled

    def update(self, state: ServiceState, decision: ServiceDecision | None, start_s: float) -> None:
        """Takes a service's new state or decision. `start_s` is how long its starts take."""
        key = state.service.key
        member = self._members.setdefault(key, _Member(state, decision, start_s))
        member.state, member.decision, member.start_s = state, decision, start_s
        self._updated.add(key)

    def remove(self, key: str) -> None:
        self._members.pop(key, None)
        self.grants.pop(key, None)
        self._updated.discard(key)
        self._unsettled.discard(key)
        self._inventory = None

    def allocate(self, gpus: Gpus | None, now_s: float) -> set[str]:
        """Allocates again if anything has changed, and returns the keys of the changed grants.

        Without `gpus` there are no grants, and each service scales as if it were alone.
        """
        self.new_preemptions = []
        if not gpus:
            withdrawn, self.grants, self._inventory = set(self.grants), {}, None
            self._updated = set(self._members)
            return withdrawn
        is_due = bool(self._unsettled) and now_s - self._allocated_s >= _REALLOCATE_EVERY_S
        has_changed = self._read(self._updated, gpus, now_s) or gpus.inventory != self._inventory
        if not has_changed and not is_due:
            self._updated = set()
            return set()
        self._read(self._unsettled - self._updated, gpus, now_s)
        self._updated, self._inventory, self._allocated_s = set(), gpus.inventory, now_s
        needs = [need for member in self._members.values() for need in member.needs]
        previous, self.grants = self.grants, self._grant(needs, gpus.inventory, now_s)
        return {key for key in self._members if self.grants.get(key) != previous.get(key)}

    def _read(self, keys: set[str], gpus: Gpus, now_s: float) -> bool:
        """Reads some services' needs again, and returns whether any count or holder differs."""
        has_changed = False
        for key in keys:
            member = self._members[key]
            needs = read_needs(
                member.state, member.decision, member.start_s, gpus, member.memories, now_s
            )
            has_changed |= _essentials(needs) != _essentials(member.needs)
            member.needs = needs
        return has_changed

    def _grant(
        self, needs: list[Need], inventory: Inventory, now_s: float
    ) -> dict[str, ServiceGrant]:
        held_on = cache(partial(gpus_by_service, needs))
        grants = iter(allocate(needs, inventory, now_s))
        self._unsettled = set()
        result = {}
        for key, member in self._members.items():
            if not member.needs:
                continue
            revisions = {need.revision: next(grants) for need in member.needs}
            result[key] = ServiceGrant(revisions, self._remember(key, member, revisions, now_s))
            if waiter := next((n for n in member.needs if revisions[n.revision].waiting), None):
                held: Counter[str] = held_on(waiter.shape.nodes)
                reason, waits_for = explain_wait(waiter, revisions[waiter.revision], held)
                since_s = member.memories[waiter.revision].asked_s
                result[key] = result[key]._replace(
                    wait_reason=reason, waits_for=waits_for, waiting_since_s=since_s
                )
        return result

    def _remember(
        self, key: str, member: _Member, revisions: dict[str, Grant], now_s: float
    ) -> tuple[Preemption, ...]:
        """Stores a service's nominations and victims, and returns those that are yet to drain."""
        preemptions = list(self.grants[key].preemptions) if key in self.grants else []
        for need in member.needs:
            grant, memory = revisions[need.revision], member.memories[need.revision]
            memory.nominate(need, grant, now_s)
            if grant.waiting or grant.nominations or grant.preemptions:
                self._unsettled.add(key)
            if grant.preemptions and member.state.is_leader:
                preemptions += grant.preemptions
                self.new_preemptions += [(key, preemption) for preemption in grant.preemptions]
                memory.give_way(need, grant, now_s)
        if not preemptions or not member.state.is_leader:
            return ()
        open_ids = {id for memory in member.memories.values() for id in memory.preempted}
        return tuple(preemption for preemption in preemptions if preemption.replica in open_ids)


def _essentials(needs: list[Need]) -> list[tuple[object, ...]]:
    """Returns the part of some needs that calls for an allocation, unlike their replicas' load."""
    return [(n.revision, n.shape, n.minimum, n.needed, n.kept, set(n.holders)) for n in needs]
