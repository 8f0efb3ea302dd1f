"""Says when a service that has no replica at all gets a turn, and from whom."""

import math
from collections import Counter
from collections.abc import Sequence

from autoscaler.pool import config
from autoscaler.pool.ledger import Account, Tenant
from autoscaler.pool.model import Holder
from autoscaler.pool.preemption import starts_s

Victim = tuple[Account, Holder]


def may_take_turns(account: Account, waiter: Account) -> bool:
    """Returns whether a need's replicas are such that they would give way in their turn."""
    return (
        account.tenant.priority == waiter.tenant.priority
        and account.is_above_minimum
        and account.need.service != waiter.need.service
    )


def is_over(account: Account, holder: Holder, waiter: Account, now_s: float) -> bool:
    """Returns whether a replica has had its turn, or has only filled a gap until the waiter's.

    Without the latter, small replicas that come and go would keep a large one out for ever.
    """
    if now_s - holder.since_s >= starts_s(account.need, config.TURN_STARTS):
        return True
    return account.size < waiter.size and account.need.asked_s > asked_s(waiter)


def longest_running(tenants: Sequence[Tenant], priority: int) -> list[Victim]:
    """Returns the replicas of a priority in the order of their turns, by namespace."""
    victims = [
        (account, holder)
        for tenant in tenants
        if tenant.priority == priority
        for account in tenant.accounts
        if account.is_above_minimum
        for holder in account.holders
    ]
    return sorted(victims, key=lambda v: (-v[0].tenant.gpus, len(v[0].holders) == 1, v[1].since_s))


def asked_s(waiter: Account) -> float:
    """Returns since when a waiter counts as waiting, against other namespaces.

    The like services of a namespace wait as one, or it would get a turn for each of them.
    """
    return max(waiter.need.asked_s, waiter.tenant.gave_way_s.get(waiter.search_key, -math.inf))


def may_ask_other_namespaces(tenant: Tenant) -> bool:
    """Returns whether a namespace's services may have turns at the cost of other namespaces."""
    return not any(
        # A nominated replica is not on its node yet, but will take turns like any other.
        account.starts
        or account.nominations
        # A minimum would take the GPUs, at once or from its neighbour, and never give them back.
        or (tenant.gpus and account.count < account.need.minimum)
        for account in tenant.accounts
    )


def wait_s(waiter: Account, victims: Sequence[Account]) -> float:
    """Returns how long a waiter must have waited for a turn that costs these needed replicas.

    It is so long that over the wait and the turn, its namespace holds on average an even share of
    what it and the victims' namespaces have. The victims are already counted as gone.
    """
    own, lost = waiter.tenant, Counter[Tenant]()
    for account in victims:
        lost[account.tenant] += account.size
    before = {tenant: tenant.gpus + lost[tenant] for tenant in (own, *lost)}
    in_turn = own.gpus + waiter.size
    if not before[own] and in_turn <= max(before.values()):
        return 0  # two namespaces only change places
    after = waiter.size + sum(tenant.gpus for tenant in before)
    share = max(after, sum(before.values())) / len(before)
    unused = max(share - before[own], config.TURN_GAIN * share)
    return starts_s(waiter.need, config.TURN_STARTS) * (in_turn - share) / unused
