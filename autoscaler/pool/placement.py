"""Finds room for a waiting replica: GPUs that are free, or whose replicas must give way to it."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from autoscaler.pool import config, preemption, turns
from autoscaler.pool.ledger import Account, Ledger, Tenant, nominated_usage, usage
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


class _Search(NamedTuple):
    """One kind of search, whose failure holds for all waiters that have one search key."""

    last_cause: Cause
    tenant: Tenant | None  # if its victims depend on the waiter's namespace
    any_age: bool = False
    lent_to: str = ""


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
        self._all_kept: dict[Tenant, list[tuple[Account, int]]] = {}  # by the first of the rivals
        self._running: dict[Tenant | int, list[turns.Victim]] = {}  # of one tenant, or of all

    def confirm(self, waiter: Account, nomination: Nomination) -> None:
        """Renews an earlier nomination, if its GPUs are still to be had."""
        shape = waiter.need.shape
        room = partial(self._ledger.room, with_jobs=self._ledger.evicts_jobs(shape))
        places = nominated_usage(nomination.nodes, shape)
        if (
            len(nomination.nodes) == shape.pods
            and all(_allows(waiter, node) for node in nomination.nodes)
            and all(room(node) >= gpus for node, gpus in places)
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
        if self.place_on_free(waiter) or self._try(waiter, Cause.KEPT):
            return True
        if self._ledger.evicts_jobs(waiter.need.shape) and self._try(waiter, Cause.JOB):
            return True
        return self._may_preempt_needed(waiter) and any(
            self._try(waiter, cause) for cause in _CANDIDATES
        )

    def place_in_turn(self, waiter: Account) -> bool:
        """Places a service's first replica in place of others of its priority whose turn is over.

        The turns are taken within its namespace, or a namespace would gain by splitting its need.
        Only if that could never make room do other namespaces take part.
        """
        asked = waiter.search_key, waiter.tenant, waiter.need.shape.quotas
        if not self._may_preempt_needed(waiter) or asked in self._failed:
            return False
        if place := self._find_turn(waiter, waiter.tenant) or self._find_turn_elsewhere(waiter):
            return self._commit(waiter, place)
        self._failed.add(asked)
        return False

    def relieve_crowding(self, waiter: Account) -> None:
        """Drains a kept replica on a node whose replicas hold the CPU or memory for the waiter.

        Those are not counted here, so one replica goes at a time, until the node has room.
        """
        ledger, shape = self._ledger, waiter.need.shape
        if any(ledger.releasing[node] for node in shape.crowded):
            return
        rule, evictions = self._rule(waiter, Cause.KEPT), list[_Eviction]()
        for node in sorted(shape.crowded):
            gpus = max(shape.gpus, ledger.room(node, with_jobs=False) + 1)
            if self._clear(node, gpus, rule, evictions, with_jobs=False):
                self._preempt(waiter, evictions)
                return

    def _may_preempt_needed(self, waiter: Account) -> bool:
        need = waiter.need
        is_urgent = waiter.count < need.needed - need.patient
        return is_urgent and need.shape.preempts and self._preemptions_left > 0

    def _rule(self, waiter: Account, last_cause: Cause) -> _Rule:
        def rule(account: Account, holder: Holder) -> Cause | None:
            cause = preemption.cause_to_give_way(account, holder, waiter, self._now_s)
            return cause if cause and cause <= last_cause else None

        return rule

    def _try(self, waiter: Account, last_cause: Cause) -> bool:
        """Places a replica on the first nodes that the causes up to `last_cause` can clear."""
        tenant = waiter.tenant if last_cause is Cause.SHARE else None
        lent_to = waiter.need.lent_to if last_cause is Cause.NAMESPACE else ""
        search = _Search(last_cause, tenant, lent_to=lent_to)
        if (waiter.search_key, search) in self._failed:
            return False
        nodes = self._nodes_for(waiter, last_cause)
        place = self._find(waiter, search, nodes, self._rule(waiter, last_cause))
        return self._commit(waiter, place) if place else False

    def _find_turn_elsewhere(self, waiter: Account) -> _Place | None:
        """Finds a turn in any namespace, if the waiter's own has none and it has waited enough."""
        if not turns.may_ask_other_namespaces(waiter.tenant):
            return None
        if later := self._find_turn(waiter, waiter.tenant, any_age=True):
            self._undo(later.evictions)
            return None
        place = self._find_turn(waiter, None)
        if not place:
            return None
        victims = [each.account for each in place.evictions if each.cause > Cause.PRIORITY]
        if self._now_s - turns.asked_s(waiter) >= turns.wait_s(waiter, victims):
            return place
        self._undo(place.evictions)
        return None

    def _find_turn(
        self, waiter: Account, within: Tenant | None, *, any_age: bool = False
    ) -> _Place | None:
        def rule(account: Account, holder: Holder) -> Cause | None:
            if cause := preemption.cause_to_give_way(account, holder, waiter, self._now_s):
                return cause
            if within and account.tenant.namespace != within.namespace:
                return None
            if not turns.may_take_turns(account, waiter):
                return None
            is_over = any_age or turns.is_over(account, holder, waiter, self._now_s)
            return Cause.TURN if is_over else None

        if (key := within or waiter.search_key) not in self._running:
            tenants = [within] if within else waiter.rivals
            self._running[key] = turns.longest_running(tenants, waiter.tenant.priority)
        victims = (victim for victim in self._running[key] if rule(*victim))
        nodes = (node for _, holder in victims for node, _ in holder.gpus)
        return self._find(waiter, _Search(Cause.TURN, within, any_age), nodes, rule)

    def _find(
        self, waiter: Account, search: _Search, nodes: Iterable[str], rule: _Rule
    ) -> _Place | None:
        """Makes room in the waiter's quotas, and for each of its pods on one of `nodes`."""
        shape, evictions = waiter.need.shape, list[_Eviction]()
        for_any, for_quotas = (waiter.search_key, search), (waiter.search_key, search, shape.quotas)
        if for_any in self._failed or for_quotas in self._failed:
            return None
        with_jobs = search.last_cause >= Cause.JOB and self._ledger.evicts_jobs(shape)
        clear = partial(self._clear, evictions=evictions, with_jobs=with_jobs)
        if shape.pods > 1:  # each of a gang's nodes may have to be cleared for another cause
            nodes = chain(self._nodes_before(waiter, search.last_cause), nodes)
        failed: Hashable = for_quotas
        if all(clear(quota, shape.size, rule) for quota in shape.quotas):
            freed = [node for eviction in evictions for node, _ in eviction.holder.gpus]
            if found := self._find_nodes(waiter, freed, nodes, rule, clear):
                return _Place(found, evictions)
            if freed:  # without those victims, a waiter under another quota may yet find room
                self._kept.pop(waiter.search_key, None)
            else:
                failed = for_any
        self._undo(evictions)
        self._failed.add(failed)
        return None

    def _find_nodes(
        self,
        waiter: Account,
        freed: list[str],
        nodes: Iterable[str],
        rule: _Rule,
        clear: Callable[[str, int, _Rule | None], bool],
    ) -> tuple[str, ...]:
        """Returns a node for each of the waiter's pods, or none. `freed` have lost a replica."""
        shape, pods = waiter.need.shape, list[str]()
        room = partial(self._ledger.room, with_jobs=False)
        freeing = self._with_room(self._freeing_nodes, waiter, room)

        def only_kept(account: Account, holder: Holder) -> Cause | None:
            return Cause.KEPT if rule(account, holder) is Cause.KEPT else None

        # First as far as no further replica need go, and only then with victims.
        for some_nodes, some_rule in ((freed, None), (freeing, None), (nodes, rule)):
            for node in _distinct(node for node in some_nodes if _allows(waiter, node)):
                node_rule = only_kept if some_rule and node in shape.contested else some_rule
                while clear(node, (pods.count(node) + 1) * shape.gpus, node_rule):
                    pods.append(node)
                    if len(pods) == shape.pods:
                        return tuple(pods)
        return ()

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

    def _preempt(self, waiter: Account, evictions: Iterable[_Eviction]) -> None:
        for account, holder, cause in evictions:
            account.preemptions.append(Preemption(holder.id, waiter.need.service, cause))
            # What the waiter leaves of a larger victim's GPUs is there for the next.
            for nodes in self._freeing_nodes.values():
                nodes.extend(node for node, _ in holder.gpus)

    def _commit(self, waiter: Account, place: _Place) -> bool:
        self._preempt(waiter, place.evictions)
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
            usable = (shape.nodes & self._ledger.may_have_room) - shape.unusable
            fitting = [(room(node), node) for node in usable if room(node) >= gpus]
            lists[waiter.search_key] = deque(node for _, node in sorted(fitting))
        nodes = lists[waiter.search_key]
        while nodes and room(nodes[0]) < gpus:
            nodes.popleft()
        yield from (node for node in nodes if room(node) >= gpus)

    def _nodes_for(self, waiter: Account, cause: Cause) -> Iterator[str]:
        """Yields the nodes of those who give way for a cause other than a turn, in their order."""
        if cause is Cause.KEPT:
            return self._kept_nodes(waiter)
        if cause is Cause.JOB:
            jobs = self._ledger.preemptible.__getitem__
            return self._with_room(self._job_nodes, waiter, jobs, at_least=1)
        return _nodes_of(_CANDIDATES[cause](waiter))

    def _nodes_before(self, waiter: Account, last_cause: Cause) -> Iterator[str]:
        """Yields the nodes of those who give way for the causes before `last_cause`."""
        for cause in Cause:
            if cause is last_cause:
                return
            if cause is Cause.KEPT:  # the search for that cause has used up `_kept_nodes`
                yield from _nodes_of(a for a, number in self._kept_of(waiter) if a.count >= number)
            else:
                yield from self._nodes_for(waiter, cause)

    def _kept_of(self, waiter: Account) -> list[tuple[Account, int]]:
        """Returns the replicas of the waiter's rivals that were only kept, longest idle first."""
        if (key := waiter.rivals[0]) not in self._all_kept:
            self._all_kept[key] = preemption.kept_replicas(waiter.rivals)
        return self._all_kept[key]

    def _kept_nodes(self, waiter: Account) -> Iterator[str]:
        """Yields the nodes of the kept replicas, longest idle first, that are yet to be tried."""
        if waiter.search_key not in self._kept:
            self._kept[waiter.search_key] = deque(self._kept_of(waiter))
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
