"""Says which pods may exist on a cluster, where the scheduler places them and not the allocator.

A pod that waits is left Pending, so that a cluster autoscaler adds a node for it. It is withheld
only while the scheduler would do harm with it: give it GPUs that are meant for another, or evict a
replica for it that is not to go, or not yet.
"""

from collections import defaultdict
from functools import cached_property

from autoscaler.pool.ledger import Account, Ledger, nominated_usage
from autoscaler.pool.model import Inventory, ReplicaShape


class PendingPods:
    """Judges the pods of one finished allocation."""

    def __init__(self, ledger: Ledger, inventory: Inventory) -> None:
        self._ledger, self._inventory = ledger, inventory
        # By node: for whom GPUs are set aside, and how many.
        self._nominees: defaultdict[str, dict[Account, int]] = defaultdict(dict)
        self._handed_over: dict[str, int] = {}  # by node: the largest pod that others gave way for
        for account in ledger.accounts:
            shape = account.need.shape
            for nomination in (*account.starts, *account.nominations):
                for node, gpus in nominated_usage(nomination.nodes, shape):
                    nominees = self._nominees[node]
                    nominees[account] = nominees.get(account, 0) + gpus
                    if nomination.victims:
                        self._handed_over[node] = max(self._handed_over.get(node, 0), shape.gpus)
        self._nominees_by_key: dict[int, set[Account]] = {}
        self._evicts_by_key: dict[int, bool] = {}

    def may_start(self, account: Account) -> int:
        """Returns how many of a need's replicas that have free GPUs may be created now.

        The scheduler likes empty nodes, and would put one where a larger pod's GPUs are gathering.
        """
        shape = account.need.shape
        if not account.starts or not self._handed_over:
            return len(account.starts)
        tempting = {
            node
            for node, largest in self._handed_over.items()
            if largest > shape.gpus and node in shape.nodes
            if self._ledger.unheld[node] >= shape.gpus
        }
        return sum(tempting <= set(start.nodes) for start in account.starts)

    def may_be_pending(self, account: Account, waiting: int) -> int:
        """Returns how many of a need's `waiting` replicas may have Pending pods."""
        need, shape = account.need, account.need.shape
        if not waiting or self._nominees_within_reach(account) - {account}:
            return 0
        if account.nominations:
            would_evict_job = self._ledger.evicts_jobs(shape) and bool(self._inventory.preemptible)
            # The scheduler would preempt for it even a replica that is draining already.
            may_evict = shape.preempts and shape.priority > self._lowest_priority
            if would_evict_job or shape.quotas or may_evict:
                return 0
        elif self.would_evict(account):
            # If the minimums do not all fit, Kubernetes decides between them by priority.
            waiting = min(waiting, max(0, need.minimum - account.count))
        for quota in shape.quotas:
            waiting = min(waiting, max(0, self._ledger.free[quota]) // shape.size)
        for quota in shape.quotas:  # a Pending pod counts against its quota
            self._ledger.free[quota] -= waiting * shape.size
        return waiting

    def _nominees_within_reach(self, account: Account) -> set[Account]:
        """Returns some of the needs, two if there are, whose GPUs a pod of this one could get."""
        if account.search_key not in self._nominees_by_key:
            shape, found = account.need.shape, set[Account]()
            for node, nominees in self._nominees.items():
                if node in shape.nodes and len(found) < 2:
                    room = self._ledger.room(node, with_jobs=False) + sum(nominees.values())
                    if room >= shape.gpus:
                        found.update(nominees)
            self._nominees_by_key[account.search_key] = found
        return self._nominees_by_key[account.search_key]

    def would_evict(self, account: Account) -> bool:
        """Returns whether the scheduler could evict one of our replicas for a pod of this need."""
        shape = account.need.shape
        if not shape.preempts or shape.priority <= self._lowest_priority:
            return False
        if account.search_key not in self._evicts_by_key:
            usable = shape.nodes - shape.unusable
            evicts = any(self._fits_by_evicting(shape, node) for node in usable)
            self._evicts_by_key[account.search_key] = evicts
        return self._evicts_by_key[account.search_key]

    def _fits_by_evicting(self, shape: ReplicaShape, node: str) -> bool:
        ledger = self._ledger
        lower = sum(
            gpus
            for account, holder in ledger.holders_on[node]
            if account.tenant.priority < shape.priority and holder in account.holders
            for name, gpus in holder.gpus
            if name == node
        )
        nominated = sum(self._nominees.get(node, {}).values())
        return lower > 0 and lower + nominated + ledger.room(node, with_jobs=True) >= shape.gpus

    @cached_property
    def _lowest_priority(self) -> int:
        return min(account.tenant.priority for account in self._ledger.accounts)
