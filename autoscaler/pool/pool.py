"""Runs the allocator on the services' states, and carries its grants from one call to the next."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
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
# To find the service that the allocator fails on takes several allocations, so that is rationed.
_EXCLUDED_FOR_S = 30
_MAX_SEARCHES = 4  # in one call
_Grants = dict[str, dict[str, Grant]]  # by service key, then by revision


@dataclass
class _Member:
    """One service, as the pool last saw it."""

    state: ServiceState
    decision: ServiceDecision | None
    start_s: float
    needs: list[Need] = field(default_factory=list)
    memories: dict[str, RevisionMemory] = field(default_factory=dict)  # by revision
    excluded_until_s: float | None = None  # set while an error keeps it out of the allocation

    @property
    def is_pooled(self) -> bool:
        """Whether it asks for GPUs, or may."""
        return bool(self.needs) or self.excluded_until_s is not None


def _raise(_key: str, error: Exception) -> None:
    raise error


class GpuPool:
    """Keeps a grant for each service that asks for GPUs. Call `update`, and then `allocate`.

    An exception that one service causes goes to `on_error` with its key. If that returns, the
    service is excluded for a while: it keeps the GPUs that it has, and the others share the rest.
    """

    def __init__(self, on_error: Callable[[str, Exception], None] = _raise) -> None:
        self._on_error = on_error
        self.grants: dict[str, ServiceGrant] = {}  # by service key
        self.new_preemptions: list[tuple[str, Preemption]] = []  # of the last call, by victim
        self._members: dict[str, _Member] = {}
        self._updated: set[str] = set()
        self._unsettled: set[str] = set()  # those that wait, start, give way or are excluded
        self._inventory: Inventory | None = None  # that of the last allocation, if it still holds
        self._allocated_s = -math.inf

    @property
    def is_settled(self) -> bool:
        """Whether no replica waits, is about to start or is giving way."""
        return not self._unsettled

    def is_excluded(self, key: str) -> bool:
        return key in self._members and self._members[key].excluded_until_s is not None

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
        previous, self.grants = self.grants, self._grant(gpus.inventory, now_s)
        return {key for key in self._members if self.grants.get(key) != previous.get(key)}

    def _read(self, keys: set[str], gpus: Gpus, now_s: float) -> bool:
        """Reads some services' needs again, and returns whether any count or holder differs."""
        has_changed = False
        for key in keys:
            member = self._members[key]
            if member.excluded_until_s is not None:
                has_changed = True
                if now_s < member.excluded_until_s:
                    continue
            try:
                needs = read_needs(
                    member.state, member.decision, member.start_s, gpus, member.memories, now_s
                )
                has_changed |= _essentials(needs) != _essentials(member.needs)
                member.needs, member.excluded_until_s = needs, None
            except Exception as error:
                self._exclude(key, error, now_s + _REALLOCATE_EVERY_S)
                has_changed = True
        return has_changed

    def _exclude(self, key: str, error: Exception, until_s: float) -> None:
        self._on_error(key, error)
        self._members[key].excluded_until_s = until_s
        self._members[key].memories.clear()  # they may be the cause, or half updated

    def _grant(self, inventory: Inventory, now_s: float) -> dict[str, ServiceGrant]:
        allocated = self._allocate_around_errors(inventory, now_s)
        needs = [need for key in allocated for need in self._members[key].needs]
        held_on = cache(partial(gpus_by_service, needs))
        self._unsettled = set()
        result = {}
        for key, member in self._members.items():
            if key in allocated:
                try:
                    result[key] = self._service_grant(key, allocated[key], held_on, now_s)
                except Exception as error:
                    self._exclude(key, error, now_s + _EXCLUDED_FOR_S)
            if key not in result and member.is_pooled:
                result[key] = _grant_of_what_it_has(member)
                self._unsettled.add(key)
        return result

    def _allocate_around_errors(self, inventory: Inventory, now_s: float) -> _Grants:
        """Allocates among as many services as the allocator does not fail on."""
        keys = [key for key, m in self._members.items() if m.needs and m.excluded_until_s is None]

        def fails_on_first(count: int) -> bool:
            try:
                self._allocate_among(keys[:count], inventory, now_s)
            except Exception:
                return True
            return False

        for _ in range(_MAX_SEARCHES):
            if not keys:
                break
            try:
                return self._allocate_among(keys, inventory, now_s)
            except Exception as error:
                # The allocator is pure, so it can be tried on fewer services.
                count = bisect_left(range(len(keys)), True, lo=1, key=fails_on_first)
                self._exclude(keys.pop(count - 1), error, now_s + _EXCLUDED_FOR_S)
        return {}

    def _allocate_among(self, keys: list[str], inventory: Inventory, now_s: float) -> _Grants:
        """Allocates to these services the GPUs that the others do not hold."""
        if others := {key for key, m in self._members.items() if m.is_pooled}.difference(keys):
            free = Counter(inventory.gpus)
            for key in others:
                free.subtract(_held_gpus(self._members[key]))
            inventory = inventory._replace(gpus={node: free[node] for node in inventory.gpus})
        needs = [need for key in keys for need in self._members[key].needs]
        grants = iter(allocate(needs, inventory, now_s))
        return {key: {n.revision: next(grants) for n in self._members[key].needs} for key in keys}

    def _service_grant(
        self,
        key: str,
        revisions: dict[str, Grant],
        held_on: Callable[[frozenset[str]], Counter[str]],
        now_s: float,
    ) -> ServiceGrant:
        member = self._members[key]
        grant = ServiceGrant(revisions, self._remember(key, member, revisions, now_s))
        waiter = next((need for need in member.needs if revisions[need.revision].waiting), None)
        if not waiter:
            return grant
        held = held_on(waiter.shape.nodes)
        reason, waits_for = explain_wait(waiter, revisions[waiter.revision], held)
        since_s = member.memories[waiter.revision].asked_s
        return grant._replace(wait_reason=reason, waits_for=waits_for, waiting_since_s=since_s)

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


def _held_gpus(member: _Member) -> Counter[str]:
    """Returns the GPUs of a service's replicas, by node and by the quotas last known."""
    quotas = {need.revision: need.shape.quotas for need in member.needs}
    held = Counter[str]()
    for replica in member.state.replicas:
        for node, gpus in replica.gpus if replica.placed else ():
            held.update(dict.fromkeys((node, *quotas.get(replica.revision, ())), gpus))
    return held


def _grant_of_what_it_has(member: _Member) -> ServiceGrant:
    """Returns a grant with which a service keeps its replicas, and starts none.

    Only those that wait for GPUs go, since they could take what is freed for another service.
    """
    state, with_gpus = member.state, {need.revision for need in member.needs}
    staying = (r for r in state.replicas if r.placed or r.revision not in with_gpus)
    counts = Counter(replica.revision for replica in staying if not replica.draining)
    revisions = {state.traffic_split.latest, *state.traffic_split.revisions, *counts}
    return ServiceGrant({revision: Grant(counts[revision]) for revision in revisions})


def _essentials(needs: list[Need]) -> list[tuple[object, ...]]:
    """Returns the part of some needs that calls for an allocation, unlike their replicas' load."""
    return [(n.revision, n.shape, n.minimum, n.needed, n.kept, set(n.holders)) for n in needs]
