"""Finds room for a waiting replica: GPUs that are free, or whose replicas must give way to it."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from autoscaler.pool import config, preemption
from autoscaler.pool.ledger import Account, Ledger, nominated_usage, usage
from autoscaler.pool.model import Cause, Holder, Nomination, Preemption

# Says why a replica gives way to the waiter of one search, or None if it does not.
_Rule = Callable[[Account, Holder], Cause | None]
_CANDIDATES = {
    Cause.PRIORITY: preemption.of_lower_priorities,
    Cause.NAMESPACE: preemption.of_larger_namespaces,
    Cause.SHARE: preemption.of_own_namespace,
}


class _Eviction(NamedTuple):
    account: Account
    holder: Holder
    cause: Cause


class _Place(NamedTuple):
    nodes: tuple[str, ...]
    evictions: list[_Eviction]  # already counted in the ledger


class Placer:
    """Places replicas one by one, for one allocation.

    Waiters come in the order of their claim, and room only gets less. So a search that has failed
    is not tried for a later waiter of the same shape, which keeps an allocation's time linear.
    """

    def __init__(self, ledger: Ledger, now_s: float) -> None:
        self._ledger, self._now_s = ledger, now_s
        self._preemptions_left = config.MAX_PREEMPTIONS
        self._failed: set[Hashable] = set()
        # What is left to try, by search key.
        self._free_nodes: dict[int, deque[str]] = {}
        self._freeing_nodes: dict[int, deque[str]] = {}
        self._job_nodes: dict[int, deque[str]] = {}
        self._kept: dict[int, deque[tuple[Account, int]]] = {}

    def confirm(self, waiter: Account, nomination: Nomination) -> None:
        """Renews an earlier nomination, if its GPUs are still to be had."""
        shape, room = waiter.need.shape, self._ledger.room
        places = nominated_usage(nomination.nodes, shape)
        if (
            len(nomination.nodes) == shape.pods
            and all(_allows(waiter, node) for node in nomination.nodes)
            and all(room(node, with_jobs=shape.preempts) >= gpus for node, gpus in places)
        ):
            self._ledger.reserve(waiter, nomination)

    def place_on_free(self, waiter: Account) -> bool:
        """Places a replica on GPUs that are free now, on the fullest nodes that hold it."""
        shape, free = waiter.need.shape, self._ledger.free
        if any(free[quota] < shape.size for quota in shape.quotas):
            return False
        nodes: list[str] = []
        for node in self._with_room(self._free_nodes, waiter, free.__getitem__):
            nodes += [node] * min(shape.pods - len(nodes), free[node] // shape.gpus)
            if len(nodes) == shape.pods:
                self._ledger.reserve(waiter, Nomination(tuple(nodes)))
                return True
        return False

    def place(self, waiter: Account) -> bool:
        """Places a needed replica, with the victims that come first in the order of giving way."""
        if self.place_on_free(waiter) or self._try(waiter, Cause.KEPT, self._kept_nodes(waiter)):
            return True
        if not waiter.need.shape.preempts:
            return False
        job_nodes = self._with_room(
            self._job_nodes, waiter, lambda node: self._ledger.preemptible[node], at_least=1
        )
        if self._try(waiter, Cause.JOB, job_nodes):
            return True
        return self._may_preempt_needed(waiter) and any(
            self._try(waiter, cause, _nodes_of(candidates(waiter)))
            for cause, candidates in _CANDIDATES.items()
        )

    def place_in_turn(self, waiter: Account) -> bool:
        """Places a service's first replica in place of others of its priority whose turn is over.

        The turns are taken within its namespace, or a namespace would gain by splitting its need.
        Only if that could never make room do other namespaces take part.
        """
        own, anyone = (
            (waiter.search_key, waiter.tenant, Cause.TURN),
            (waiter.search_key, Cause.TURN),
        )
        if not self._may_preempt_needed(waiter) or own in self._failed:
            return False
        if place := self._find_turn(waiter, own_namespace=True):
            return self._commit(waiter, place)
        # A nominated replica is not on its node yet, but will take turns like any other.
        has_nominee = any(other.starts or other.nominations for other in waiter.tenant.accounts)
        if anyone not in self._failed and not has_nominee:
            if later := self._find_turn(waiter, own_namespace=True, any_age=True):
                self._undo(later.evictions)
            elif place := self._find_turn(waiter, own_namespace=False):
                return self._commit(waiter, place)
            else:
                self._failed.add(anyone)
        self._failed.add(own)
        return False

    def _may_preempt_needed(self, waiter: Account) -> bool:
        need = waiter.need
        is_urgent = waiter.count < need.needed - need.patient
        return is_urgent and need.shape.preempts and self._preemptions_left > 0

    def _try(self, waiter: Account, last_cause: Cause, nodes: Iterable[str]) -> bool:
        """Places a replica on the first of `nodes` that the causes up to `last_cause` can clear."""
        depends_on_tenant = last_cause is Cause.SHARE
        search = waiter.search_key, last_cause, waiter.tenant if depends_on_tenant else None
        if search in self._failed:
            return False

        def rule(account: Account, holder: Holder) -> Cause | None:
            cause = preemption.cause_to_give_way(account, holder, waiter, self._now_s)
            return cause if cause and cause <= last_cause else None

        if place := self._find(waiter, nodes, rule, with_jobs=last_cause >= Cause.JOB):
            return self._commit(waiter, place)
        self._failed.add(search)
        return False

    def _find_turn(
        self, waiter: Account, *, own_namespace: bool, any_age: bool = False
    ) -> _Place | None:
        def rule(account: Account, holder: Holder) -> Cause | None:
            if cause := preemption.cause_to_give_way(account, holder, waiter, self._now_s):
                return cause
            if own_namespace and account.tenant.namespace != waiter.tenant.namespace:
                return None
            if not preemption.may_take_turns(account, waiter):
                return None
            is_over = any_age or preemption.turn_is_over(account, holder, waiter, self._now_s)
            return Cause.TURN if is_over else None

        tenants = [waiter.tenant] if own_namespace else waiter.rivals
        victims = (v for v in preemption.longest_running(tenants, waiter) if rule(*v))
        nodes = (node for _, holder in victims for node, _ in holder.gpus)
        return self._find(waiter, nodes, rule, with_jobs=True)

    def _find(
        self, waiter: Account, nodes: Iterable[str], rule: _Rule, *, with_jobs: bool
    ) -> _Place | None:
        """Makes room in the waiter's quotas, and for each of its pods on one of `nodes`."""
        shape, evictions = waiter.need.shape, list[_Eviction]()
        clear = partial(self._clear, evictions=evictions, with_jobs=with_jobs)

        def only_kept(account: Account, holder: Holder) -> Cause | None:
            return Cause.KEPT if rule(account, holder) is Cause.KEPT else None

        if all(clear(quota, shape.size, rule) for quota in shape.quotas):
            pods: Counter[str] = Counter()
            room = partial(self._ledger.room, with_jobs=False)
            freeing = self._with_room(self._freeing_nodes, waiter, room)
            freed = [node for eviction in evictions for node, _ in eviction.holder.gpus]
            # First as far as no further replica need go, and only then with victims.
            for some_nodes, node_rule in ((freed, None), (freeing, None), (nodes, rule)):
                for node in _distinct(node for node in some_nodes if _allows(waiter, node)):
                    if node_rule and node in shape.contested:
                        node_clear = partial(clear, node, rule=only_kept)
                    else:
                        node_clear = partial(clear, node, rule=node_rule)
                    while node_clear((pods[node] + 1) * shape.gpus):
                        pods[node] += 1
                        if pods.total() == shape.pods:
                            return _Place(tuple(pods.elements()), evictions)
        self._undo(evictions)
        return None

    def _clear(
        self, node: str, gpus: int, rule: _Rule | None, evictions: list[_Eviction], with_jobs: bool
    ) -> bool:
        """Evicts as few replicas as give a node room for `gpus`, or none if that cannot be done."""
        ledger, evicted = self._ledger, list[_Eviction]()
        while ledger.room(node, with_jobs=with_jobs) < gpus:
            candidates = [
                _Eviction(account, holder, cause)
                for account, holder in (ledger.holders_on[node] if rule else ())
                if rule and (cause := rule(account, holder)) and holder in account.holders
            ]
            within_reach = sum(_gpus_on(node, candidate) for candidate in candidates)
            if ledger.room(node, with_jobs=with_jobs) + within_reach < gpus:
                self._undo(evicted)
                return False
            evicted.append(min(candidates, key=lambda victim: preemption.victim_order(*victim)))
            ledger.evict(evicted[-1].account, evicted[-1].holder)
        # A large victim may have made the small ones before it unnecessary.
        for eviction in reversed(evicted):
            if ledger.room(node, with_jobs=with_jobs) - _gpus_on(node, eviction) >= gpus:
                self._undo([eviction])
            else:
                evictions.append(eviction)
        return True

    def _undo(self, evictions: Iterable[_Eviction]) -> None:
        for account, holder, _ in evictions:
            self._ledger.reprieve(account, holder)

    def _commit(self, waiter: Account, place: _Place) -> bool:
        for account, holder, cause in place.evictions:
            account.preemptions.append(Preemption(holder.id, waiter.need.service, cause))
            # What the waiter leaves of a larger victim's GPUs is there for the next.
            for nodes in self._freeing_nodes.values():
                nodes.extend(node for node, _ in holder.gpus)
        victims = dict.fromkeys(eviction.account.need.service for eviction in place.evictions)
        self._ledger.reserve(waiter, Nomination(place.nodes, tuple(victims)))
        if any(eviction.cause is not Cause.KEPT for eviction in place.evictions):
            self._preemptions_left -= 1
        return True

    def _with_room(
        self,
        lists: dict[int, deque[str]],
        waiter: Account,
        room: Callable[[str], int],
        at_least: int | None = None,
    ) -> Iterator[str]:
        """Yields the waiter's nodes that have room for a pod, those with the least first."""
        shape = waiter.need.shape
        gpus = at_least or shape.gpus
        if waiter.search_key not in lists:
            fitting = [(room(n), n) for n in shape.nodes - shape.unusable if room(n) >= gpus]
            lists[waiter.search_key] = deque(node for _, node in sorted(fitting))
        nodes = lists[waiter.search_key]
        while nodes and room(nodes[0]) < gpus:
            nodes.popleft()
        yield from (node for node in nodes if room(node) >= gpus)

    def _kept_nodes(self, waiter: Account) -> Iterator[str]:
        """Yields the nodes of the kept replicas, longest idle first, that are yet to be tried."""
        if waiter.search_key not in self._kept:
            self._kept[waiter.search_key] = deque(preemption.kept_replicas(waiter.rivals))
        kept = self._kept[waiter.search_key]
        while kept:
            account, number = kept[0]
            if account.count >= number:
                yield from _nodes_of([account])
            kept.popleft()


def _allows(waiter: Account, node: str) -> bool:
    shape = waiter.need.shape
    return node in shape.nodes and node not in shape.unusable


def _nodes_of(accounts: Iterable[Account]) -> Iterator[str]:
    for account in accounts:
        yield from [node for holder in account.holders for node, _ in holder.gpus]


def _gpus_on(node: str, eviction: _Eviction) -> int:
    places = usage(eviction.holder.gpus, eviction.account.need.shape)
    return sum(gpus for name, gpus in places if name == node)


def _distinct(nodes: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for node in nodes:
        if node not in seen:
            seen.add(node)
            yield node
