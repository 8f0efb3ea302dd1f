"""Defines what the pool gives one service, and how a fleet's plan keeps within that."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoscaler.policy.decision import Decision
from autoscaler.pool.model import Grant, Preemption
from autoscaler.replica_plan import ReplicaInfo, ReplicaPlan, plan_revisions
from autoscaler.revisions import ServiceDecision
from manifests.spec import RolloutLimits


class ServiceGrant(NamedTuple):
    """What the pool gives one service. A revision that is not in it asks for no GPU."""

    revisions: Mapping[str, Grant]
    preemptions: tuple[Preemption, ...] = ()  # its replicas that are to drain, until they do
    wait_reason: str = ""
    waits_for: tuple[str, ...] = ()  # the services that give way to it, or else hold the most
    waiting_since_s: float | None = None

    @property
    def waiting(self) -> int:
        """Returns the needed replicas that have no GPUs."""
        return sum(grant.waiting for grant in self.revisions.values())

    def staying(self, replicas: Sequence[ReplicaInfo]) -> list[ReplicaInfo]:
        """Returns the replicas that are not preempted."""
        preempted = {preemption.replica for preemption in self.preemptions}
        return [replica for replica in replicas if replica.id not in preempted]

    def plan(
        self,
        replicas: Sequence[ReplicaInfo],
        sizes: Mapping[str, int],
        limits: RolloutLimits | None = None,
    ) -> dict[str, ReplicaPlan]:
        """Plans the revisions of a fleet that places replicas itself, and so has none Pending."""
        replicas, free_slots = self.staying(replicas), dict(sizes)
        for revision in sizes.keys() & self.revisions.keys():
            live = sum(r.revision == revision and not r.draining for r in replicas)
            free_slots[revision] = max(0, self.revisions[revision].replicas - live)
        plans = plan_revisions(replicas, sizes, free_slots, limits)
        for revision, grant in self.revisions.items():
            # While GPUs are being freed for it, no old replica need give up its own.
            if revision in plans and grant.nominations and not free_slots[revision]:
                unhurried = plan_revisions(replicas, sizes, sizes, limits)[revision]
                plans[revision] = unhurried._replace(start=0)
        return plans

    def limit(self, decision: ServiceDecision) -> ServiceDecision:
        """Drops from a decision the kept replicas that got no GPUs.

        The policy then forgets them, so that none starts later for a load that has long gone.
        """
        unsplit = decision.unsplit
        granted = sum(grant.replicas for grant in self.revisions.values())
        if decision.canary or max(granted, unsplit.needed) >= unsplit.replicas:
            return decision
        replicas = max(granted, unsplit.needed)
        reason = f"{unsplit.replicas - replicas} that it would keep have no GPUs; {unsplit.reason}"
        return ServiceDecision(Decision(replicas, reason, replicas - unsplit.needed))


NO_LIMIT = ServiceGrant({})  # for a service that asks for no GPU
