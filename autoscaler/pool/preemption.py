"""Says which replicas must give way to a waiting one, and in what order."""

import math
from collections.abc import Iterator, Sequence

from autoscaler.pool import config
from autoscaler.pool.ledger import Account, Tenant
from autoscaler.pool.model import Cause, Holder, Need


def cause_to_give_way(
    account: Account, holder: Holder, waiter: Account, now_s: float
) -> Cause | None:
    """Returns why a replica must give way to the waiter's next one, or None if it need not."""
    need, tenant = account.need, account.tenant
    if need.service == waiter.need.service:  # a rollout has its own rules for that
        return None
    if account.count > need.needed:
        return Cause.KEPT
    if not account.is_above_minimum or tenant.priority > waiter.tenant.priority:
        return None
    if tenant.priority < waiter.tenant.priority:
        return Cause.PRIORITY
    if now_s - holder.since_s < starts_s(need, config.MIN_AGE_STARTS):
        return None
    if tenant.namespace == waiter.tenant.namespace:
        return Cause.SHARE if account.last_rank > waiter.next_rank else None
    if tenant.gpus - account.size >= waiter.tenant.gpus + waiter.size:
        return Cause.NAMESPACE
    # What a turn took beyond an even share goes back after it, or a large replica would keep it.
    if (
        tenant.namespace == waiter.need.lent_to
        and tenant.gpus > waiter.tenant.gpus + waiter.size
        and now_s - holder.since_s >= starts_s(need, config.TURN_STARTS)
    ):
        return Cause.NAMESPACE
    return None


def starts_s(need: Need, starts: float) -> float:
    return starts * max(need.start_s, config.MIN_START_S)


def victim_order(account: Account, holder: Holder, cause: Cause) -> tuple[object, ...]:
    """Returns a key that sorts the replicas of one node in the order in which they give way."""
    place = account.holders.index(holder)
    if cause is Cause.KEPT:
        return cause, _unneeded_s(account.need, account.count), place
    if cause is Cause.TURN:
        return cause, len(account.holders) == 1, holder.since_s
    above_minimum, share = account.last_rank
    tenant = account.tenant
    return cause, tenant.priority, -tenant.gpus, not above_minimum, -share, place


# Each of these yields, across all nodes, the needs whose replicas are the next to give way.


def kept_replicas(tenants: Sequence[Tenant]) -> list[tuple[Account, int]]:
    """Returns each replica that was only kept, by its need and its number, longest idle first."""
    kept = [
        (account, number)
        for tenant in tenants
        for account in tenant.accounts
        for number in range(account.held, account.need.needed, -1)
    ]
    return sorted(kept, key=lambda entry: _unneeded_s(entry[0].need, entry[1]))


def of_lower_priorities(waiter: Account) -> Iterator[Account]:
    lower = [tenant for tenant in waiter.rivals if tenant.priority < waiter.tenant.priority]
    for tenant in sorted(lower, key=lambda tenant: (tenant.priority, -tenant.gpus)):
        yield from _largest_share_first(tenant)


def of_larger_namespaces(waiter: Account) -> Iterator[Account]:
    own = waiter.tenant
    would_hold = own.gpus + waiter.size
    larger = [t for t in waiter.rivals if t.priority == own.priority and t.gpus > would_hold]
    for tenant in sorted(larger, key=lambda tenant: -tenant.gpus):
        yield from _largest_share_first(tenant)


def of_own_namespace(waiter: Account) -> Iterator[Account]:
    rank = waiter.next_rank
    for account in _largest_share_first(waiter.tenant):
        if account.last_rank <= rank:
            return
        yield account


def _largest_share_first(tenant: Tenant) -> list[Account]:
    above_minimum = [account for account in tenant.accounts if account.is_above_minimum]
    return sorted(above_minimum, key=lambda account: account.last_rank, reverse=True)


def _unneeded_s(need: Need, number: int) -> float:
    """Returns when a need's first, second, … replica was last needed."""
    if number > min(need.kept, len(need.unneeded_s)):
        return -math.inf  # it is to be drained anyway, or has not been needed since a restart
    return need.unneeded_s[number - 1]
