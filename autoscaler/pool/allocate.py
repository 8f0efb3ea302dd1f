"""Decides what each service gets of the GPUs that exist."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set

from autoscaler.pool import config, turns
from autoscaler.pool.ledger import Account, Ledger, Tenant
from autoscaler.pool.model import Grant, Inventory, Need
from autoscaler.pool.pending import PendingPods
from autoscaler.pool.placement import Placer
from autoscaler.pool.preemption import starts_s


def allocate(needs: Sequence[Need], inventory: Inventory, now_s: float) -> list[Grant]:
    """Returns a grant for each need, in their order."""
    ledger = Ledger(needs, inventory)
    placer = Placer(ledger, now_s)
    lacking: defaultdict[int, list[Account]] = defaultdict(list)
    for account in ledger.accounts:
        if account.count < account.need.needed:
            lacking[account.tenant.priority].append(account)
    # As in Kubernetes, a nomination does not hold against a higher priority.
    for priority in sorted(lacking, reverse=True):
        _serve(lacking[priority], placer, now_s)
    crowded = {node for some in lacking.values() for a in some for node in a.need.shape.crowded}
    for account in ledger.accounts:
        _use_free_gpus(account, placer, crowded)
    pods = PendingPods(ledger, inventory)
    return [_grant(account, ledger, pods) for account in ledger.accounts]


def _serve(accounts: list[Account], placer: Placer, now_s: float) -> None:
    """Finds GPUs for the needed replicas that some needs of one priority lack."""
    # GPUs that are being freed go to whom they were freed for.
    for account in accounts:
        for nomination in account.need.nominations:
            if account.count < account.need.needed:
                placer.confirm(account, nomination)
    waiters = [account for account in accounts if account.count < account.need.needed]
    waiters.sort(key=lambda account: account.need.asked_s)
    _place_fairly(waiters, placer.place)
    _give_turns(waiters, placer, now_s)
    for account in waiters:
        if account.need.shape.crowded and account.count < account.need.needed:
            placer.relieve_crowding(account)


def _place_fairly(waiters: Iterable[Account], place: Callable[[Account], bool]) -> None:
    """Places needed replicas one at a time, always that with the best claim, while any fits.

    The namespace that holds the fewest GPUs comes first, and in that the service with the smallest
    share of its need. Of equals, the earlier in `waiters` does.
    """
    queues: defaultdict[Tenant, list[tuple[tuple[bool, float], int, Account]]] = defaultdict(list)
    tenants: list[tuple[int, float, int, Tenant]] = []
    for order, account in enumerate(waiters):
        tenant = account.tenant
        if tenant not in queues:
            heapq.heappush(tenants, (tenant.gpus, turns.asked_s(account), order, tenant))
        heapq.heappush(queues[tenant], (account.next_rank, order, account))
    while tenants:
        _, asked_s, tenant_order, tenant = heapq.heappop(tenants)
        _, order, account = heapq.heappop(queues[tenant])
        if place(account) and account.count < account.need.needed:
            heapq.heappush(queues[tenant], (account.next_rank, order, account))
        if queues[tenant]:
            heapq.heappush(tenants, (tenant.gpus, asked_s, tenant_order, tenant))


def _give_turns(waiters: Iterable[Account], placer: Placer, now_s: float) -> None:
    """Gives a turn to services that have no replica at all, to the longest waiting first.

    Namespaces that hold nothing come before the others, whose services would otherwise pass the
    GPUs around among themselves.
    """
    without_replica = [account for account in waiters if not account.count]
    for account in sorted(without_replica, key=lambda a: (a.tenant.gpus > 0, turns.asked_s(a))):
        if now_s - account.need.asked_s >= starts_s(account.need, config.TURN_AFTER_STARTS):
            placer.place_in_turn(account)


def _use_free_gpus(account: Account, placer: Placer, crowded: Set[str]) -> None:
    """Gives GPUs that nobody needs to replicas that wait for a drain, and then to kept ones."""
    while account.nominations and placer.place_on_free(account):
        account.nominations.pop()
        account.add(-1)
    # One that is leaving a node for its CPU or memory still finds GPUs free, and would come back.
    leaving = (node for h in account.need.holders if h.draining for node, _ in h.gpus)
    if crowded and not crowded.isdisjoint(leaving):
        return
    while account.need.needed <= account.count < account.need.kept and not account.preemptions:
        if not placer.place_on_free(account):
            return


def _grant(account: Account, ledger: Ledger, pods: PendingPods) -> Grant:
    need, shape = account.need, account.need.shape
    replicas = min(len(account.holders) + pods.may_start(account), need.kept)
    waiting = max(0, need.needed - replicas)
    if not waiting and not account.starts and not account.preemptions:
        return Grant(replicas)
    unplaced = max(0, need.needed - account.count)
    pending = pods.may_be_pending(account, waiting)
    return Grant(
        replicas=replicas,
        waiting=waiting,
        over_quota=unplaced > 0
        and any(ledger.room(quota, with_jobs=False) < shape.size for quota in shape.quotas),
        pending=pending,
        would_evict=unplaced > pending and pods.would_evict(account),
        nominations=(*account.starts, *account.nominations),
        preemptions=tuple(account.preemptions),
    )
