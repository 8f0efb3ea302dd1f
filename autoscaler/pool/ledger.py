"""Counts, during one allocation, who holds each node's GPUs and which of them are spoken for."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from autoscaler.pool.model import (
    Holder,
    Inventory,
    Need,
    Nomination,
    Preemption,
    ReplicaShape,
)

_without_quotas = attrgetter(*(name for name in ReplicaShape._fields if name != "quotas"))


class Tenant:
    """The needs of one namespace that have one priority and compete for the same nodes."""

    __slots__ = ("accounts", "gave_way_s", "gpus", "namespace", "priority")

    def __init__(self, namespace: str, priority: int) -> None:
        self.namespace, self.priority = namespace, priority
        self.accounts: list[Account] = []
        self.gpus = 0  # of its needed replicas, nominated ones included
        self.gave_way_s: dict[int, float] = {}  # the latest of its needs', by search key


class Account:
    """One need, and what the allocation has given to it and taken from it so far."""

    __slots__ = (
        "count",
        "held",
        "holders",
        "need",
        "nominations",
        "preemptions",
        "rivals",
        "search_key",
        "size",
        "starts",
        "tenant",
    )

    def __init__(self, need: Need, tenant: Tenant, rivals: list[Tenant], search_key: int) -> None:
        self.need, self.size, self.tenant = need, need.shape.size, tenant
        self.rivals = rivals  # all tenants that compete for its nodes, its own among them
        self.search_key = search_key  # equal for needs that can use the same places, quotas aside
        self.holders = [holder for holder in need.holders if not holder.draining]
        self.held = len(self.holders)  # before the allocation
        self.count = self.held  # its replicas that stay, and those that are nominated
        self.starts: list[Nomination] = []  # whose GPUs can be taken now
        self.nominations: list[Nomination] = []  # whose GPUs cannot
        self.preemptions: list[Preemption] = []
        tenant.gpus += min(self.held, need.needed) * self.size

    def add(self, replicas: int) -> None:
        needed = self.need.needed
        before, self.count = self.count, self.count + replicas
        self.tenant.gpus += (min(self.count, needed) - min(before, needed)) * self.size

    @property
    def is_above_minimum(self) -> bool:
        return len(self.holders) > self.need.minimum

    @property
    def last_rank(self) -> tuple[bool, float]:
        """The rank of the replica that it would lose. Nominated ones do not serve yet."""
        return self._rank(len(self.holders))

    @property
    def next_rank(self) -> tuple[bool, float]:
        """The rank of the replica that it would gain."""
        return self._rank(self.count + 1)

    def _rank(self, number: int) -> tuple[bool, float]:
        """Returns how dispensable its first, second, … replica is within its namespace."""
        need = self.need
        return number > need.minimum, number / max(1, need.needed) if number > 1 else 0


class Ledger:
    """Holds an account for each need, and the GPUs of each node that are not spoken for."""

    def __init__(self, needs: Sequence[Need], inventory: Inventory) -> None:
        self.free = defaultdict(int, inventory.gpus)
        self.releasing = defaultdict(int, inventory.terminating)  # free once their pods have gone
        self.preemptible = defaultdict(int, inventory.preemptible)
        self._job_priority = inventory.job_priority
        self.accounts = _open_accounts(needs)
        free, releasing = self.free, self.releasing
        for need in needs:
            for holder in need.holders:
                for node, gpus in usage(holder.gpus, need.shape):
                    free[node] -= gpus
                    if holder.draining and not holder.stuck:
                        releasing[node] += gpus
        self.unheld = defaultdict(int, free)  # what the scheduler sees: nominations do not count
        # Most nodes of a full cluster have no room at all, and a search need not look at those.
        self.may_have_room = {node for node in free if self.room(node, with_jobs=False) > 0}
        self.may_have_room.update(inventory.preemptible)

    @cached_property
    def holders_on(self) -> defaultdict[str, list[tuple[Account, Holder]]]:
        """The replicas on each node. Those that are preempted stay, but leave their account."""
        holders_on = defaultdict(list)
        for account in self.accounts:
            shape = account.need.shape
            for holder in account.holders:
                for node, _ in usage(holder.gpus, shape):
                    holders_on[node].append((account, holder))
        return holders_on

    def evict(self, account: Account, holder: Holder) -> None:
        """Counts a replica as draining."""
        account.holders.remove(holder)
        account.add(-1)
        for node, gpus in usage(holder.gpus, account.need.shape):
            self.releasing[node] += gpus
            self.may_have_room.add(node)

    def reprieve(self, account: Account, holder: Holder) -> None:
        """Undoes `evict`."""
        staying = {holder, *account.holders}
        account.holders = [other for other in account.need.holders if other in staying]
        account.add(1)
        for node, gpus in usage(holder.gpus, account.need.shape):
            self.releasing[node] -= gpus

    def evicts_jobs(self, shape: ReplicaShape) -> bool:
        """Returns whether Kubernetes would evict the jobs for a pod of this shape."""
        return shape.preempts and shape.priority > self._job_priority

    def room(self, node: str, *, with_jobs: bool) -> int:
        """Returns the GPUs that a node will have free, with those of jobs if they may be had."""
        room = self.free[node] + self.releasing[node]
        return room + self.preemptible[node] if with_jobs else room

    def reserve(self, account: Account, nomination: Nomination) -> None:
        """Sets GPUs aside for one more replica. There must be room for it."""
        places = list(nominated_usage(nomination.nodes, account.need.shape))
        # With no pod left to drain, the scheduler has what it needs, or evicts jobs to get it.
        can_start = all(
            self.free[node] >= gpus or not self.releasing[node] for node, gpus in places
        )
        for node, gpus in places:
            # One that waits anyway leaves the free GPUs to a smaller replica, which need not.
            releasing = 0 if can_start else min(gpus, self.releasing[node])
            free = min(gpus - releasing, max(0, self.free[node]))
            self.releasing[node] -= releasing
            self.free[node] -= free
            self.preemptible[node] -= gpus - releasing - free
        (account.starts if can_start else account.nominations).append(nomination)
        account.add(1)


def usage(gpus: Sequence[tuple[str, int]], shape: ReplicaShape) -> Sequence[tuple[str, int]]:
    """Adds a replica's quotas to the nodes on which it has GPUs."""
    if not shape.quotas:
        return gpus
    return [*gpus, *((quota, shape.size) for quota in shape.quotas)]


def nominated_usage(nodes: Sequence[str], shape: ReplicaShape) -> Sequence[tuple[str, int]]:
    """Returns the GPUs that a replica would take of each node and quota."""
    if len(nodes) == 1:
        return usage([(nodes[0], shape.gpus)], shape)
    return usage([(node, pods * shape.gpus) for node, pods in Counter(nodes).items()], shape)


def _open_accounts(needs: Sequence[Need]) -> list[Account]:
    groups = _group_overlapping(need.shape.nodes for need in needs)
    revisions = Counter(need.service for need in needs)
    rivals: defaultdict[int, list[Tenant]] = defaultdict(list)
    tenants: dict[tuple[int, int, str], Tenant] = {}
    search_keys: dict[tuple[object, str], int] = {}
    accounts: list[Account] = []
    for need in needs:
        shape, group = need.shape, groups[need.shape.nodes]
        tenant = tenants.get((group, shape.priority, need.namespace))
        if not tenant:
            tenant = Tenant(need.namespace, shape.priority)
            tenants[group, shape.priority, need.namespace] = tenant
            rivals[group].append(tenant)
        # A service's revisions do not preempt each other, so its choice of victims is its own.
        alike = _without_quotas(shape), need.service if revisions[need.service] > 1 else ""
        account = Account(need, tenant, rivals[group], search_keys.setdefault(alike, len(accounts)))
        if need.gave_way_s > tenant.gave_way_s.get(account.search_key, -math.inf):
            tenant.gave_way_s[account.search_key] = need.gave_way_s
        tenant.accounts.append(account)
        accounts.append(account)
    return accounts


def _group_overlapping(node_sets: Iterable[frozenset[str]]) -> dict[frozenset[str], int]:
    """Numbers sets of nodes, and gives one number to those that overlap, directly or not.

    A namespace's GPUs of one kind thus do not count against it where it competes for another.
    """
    sets_with: defaultdict[str, list[frozenset[str]]] = defaultdict(list)
    distinct = dict.fromkeys(node_sets)
    for nodes in distinct:
        for node in nodes:
            sets_with[node].append(nodes)

    def overlapping(nodes: frozenset[str]) -> Iterator[frozenset[str]]:
        return (other for node in nodes for other in sets_with.pop(node, ()))

    groups: dict[frozenset[str], int] = {}
    for number, first in enumerate(distinct):
        reached = [first]
        while reached:
            if (nodes := reached.pop()) not in groups:
                groups[nodes] = number
                reached += overlapping(nodes)
    return groups
