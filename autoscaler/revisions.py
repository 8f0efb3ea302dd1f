"""Works out which revision is stable and which is the canary, and how many replicas each gets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoscaler.policy.decision import Decision
from autoscaler.replica_plan import ReplicaInfo


class ServiceDecision(NamedTuple):
    """The decision for a service's load and, during a traffic split, one for each share of it."""

    unsplit: Decision  # as if one revision took all the load
    stable: Decision | None = None
    canary: Decision | None = None

    @property
    def total(self) -> Decision:
        """The replicas of all revisions together."""
        stable, canary = self.stable, self.canary
        if not stable or not canary:
            return self.unsplit
        reason = (
            f"{stable.replicas} stable ({stable.reason}), "
            f"{canary.replicas} canary ({canary.reason})"
        )
        return Decision(
            stable.replicas + canary.replicas, reason, stable.only_kept + canary.only_kept
        )

    def only_needed(self) -> "ServiceDecision":
        """Returns the same decision without the replicas that are only kept."""
        unsplit, stable, canary = (part and Decision(part.needed, part.reason) for part in self)
        assert unsplit
        return ServiceDecision(unsplit, stable, canary)


@dataclass(frozen=True)
class RolloutHistory:
    """The facts of a rollout that neither the manifest nor the replicas hold. Fleets store them."""

    rolled_out: str = ""  # the last revision that was ready while no split was asked for
    canary: str = ""  # the last revision that was ready during the present split
    withdrawn: tuple[str, ...] = ()  # canaries that were not promoted and still have replicas


@dataclass(frozen=True)
class TrafficSplit:
    """The role of each of a service's revisions: latest, stable and canary."""

    latest: str = ""
    history: RolloutHistory = RolloutHistory()
    percent: int | None = None  # the canary's; None unless traffic is split
    failing: frozenset[str] = frozenset()  # revisions with a fault and no ready replica

    @property
    def stable(self) -> str:
        """The revision that takes all the load but the canary's share."""
        latest_held_back = self.percent is not None or self.latest in self.failing
        if latest_held_back and self.history.rolled_out:
            return self.history.rolled_out
        return self.latest

    @property
    def canary(self) -> str:
        """The revision with the canary's share. An earlier one keeps it until `latest` is ready."""
        if self.percent is None:
            return ""
        return self.history.canary or self.latest

    @property
    def canary_healthy(self) -> bool:
        """Whether the canary has been ready and is not failing. It may be scaled to zero."""
        return bool(self.history.canary) and self.history.canary not in self.failing

    @property
    def revisions(self) -> tuple[str, ...]:
        """The revisions whose replicas are replaced when they die, the stable one first."""
        return tuple(dict.fromkeys(filter(None, (self.stable, self.canary, self.latest))))

    def stable_replicas(self, replicas: Sequence[ReplicaInfo]) -> list[ReplicaInfo]:
        """Returns the replicas of the stable share, with those that a rollout has yet to drain."""
        excluded = set(self.history.withdrawn)
        if self.canary:
            excluded |= {self.canary, self.latest}
        return [replica for replica in replicas if replica.revision not in excluded]

    def sizes(self, decision: ServiceDecision) -> dict[str, int]:
        """Returns each revision's replica count, the stable one first.

        A latest revision that is neither stable nor the canary gets one replica, to keep trying.
        """
        wanted = decision.unsplit.replicas
        if not self.canary:
            sizes = {self.stable: wanted}
            sizes.setdefault(self.latest, min(1, wanted))
        elif decision.stable and decision.canary:
            sizes = {self.stable: decision.stable.replicas, self.canary: decision.canary.replicas}
            sizes.setdefault(self.latest, min(1, decision.total.replicas))
        else:  # the split began after the last decision
            sizes = dict.fromkeys(self.revisions, min(1, wanted)) | {self.stable: wanted}
        return sizes | dict.fromkeys(self.history.withdrawn, 0)


def resolve_split(
    previous: RolloutHistory,
    latest: str,
    percent: int | None,
    replicas: Sequence[ReplicaInfo],
    faulty: Collection[str] = (),
    unschedulable: bool = False,
) -> TrafficSplit:
    """Advances a rollout's history by what is ready now, and returns the resulting split.

    `percent` is the manifest's canaryTrafficPercent, `faulty` has the revisions with a failing
    replica, and `unschedulable` says that `latest` finds no GPU to start on.
    """
    ready = {replica.revision for replica in replicas if replica.ready}
    if previous.rolled_out in ("", latest):
        percent = None  # there is no other revision to split the traffic with
    rolled_out, canary = previous.rolled_out, previous.canary
    if percent is None:
        canary = ""
        if latest in ready:
            rolled_out = latest
    elif latest in ready:
        canary = latest
    elif unschedulable and canary != latest:
        canary = ""  # withdraw the earlier canary, to free its GPUs for the latest
    running = {replica.revision for replica in replicas}
    withdrawn = (running & {*previous.withdrawn, previous.canary}) - {rolled_out, canary, latest}
    history = RolloutHistory(rolled_out, canary, tuple(sorted(withdrawn)))
    return TrafficSplit(latest, history, percent, failing=frozenset(faulty) - ready)
