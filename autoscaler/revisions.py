"""The part that each revision of a service plays, and how many replicas each is to have."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoscaler.policy.observation import Decision
from autoscaler.replica_plan import ReplicaInfo


class ServiceDecision(NamedTuple):
    """The decision for the whole load, and during a split the one for each share."""

    whole: Decision
    stable: Decision | None = None
    canary: Decision | None = None

    @property
    def total(self) -> Decision:
        if not (self.stable and self.canary):
            return self.whole
        (stable, why), (canary, canary_why) = self.stable, self.canary
        return Decision(stable + canary, f"{stable} stable ({why}), {canary} canary ({canary_why})")


@dataclass(frozen=True)
class RolloutHistory:
    """What the manifest and the replicas cannot tell, so a fleet stores it."""

    rolled_out: str = ""  # the last revision that was ready while no split was asked for
    canary: str = ""  # the last that was ready during the present split
    withdrawn: tuple[str, ...] = ()  # canaries that were not promoted and still have replicas


@dataclass(frozen=True)
class TrafficSplit:
    latest: str = ""
    history: RolloutHistory = RolloutHistory()
    percent: int | None = None  # set while traffic is split
    failing: frozenset[str] = frozenset()  # revisions with a fault and no ready replica

    @property
    def stable(self) -> str:
        """The revision that carries the load, a canary's share apart."""
        held_back = self.percent is not None or self.latest in self.failing
        return (held_back and self.history.rolled_out) or self.latest

    @property
    def canary(self) -> str:
        """An earlier canary keeps the share until the latest is ready to take it."""
        return "" if self.percent is None else self.history.canary or self.latest

    @property
    def canary_works(self) -> bool:
        """It has been ready, and would be again if it were woken."""
        return bool(self.history.canary) and self.history.canary not in self.failing

    @property
    def revisions(self) -> tuple[str, ...]:
        """Those whose replicas are replaced when they die."""
        return tuple(dict.fromkeys(filter(None, (self.stable, self.canary, self.latest))))

    def stable_replicas(self, replicas: Sequence[ReplicaInfo]) -> list[ReplicaInfo]:
        """With those of earlier revisions, which serve until they have given way."""
        apart = {*self.history.withdrawn, *([self.canary, self.latest] if self.canary else [])}
        return [replica for replica in replicas if replica.revision not in apart]

    def sizes(self, sizing: ServiceDecision) -> dict[str, int]:
        """The stable revision comes first. One replica keeps trying a latest that is not it."""
        wanted = sizing.whole.replicas
        if not self.canary:
            sizes = {self.stable: wanted}
            sizes.setdefault(self.latest, min(1, wanted))
        elif sizing.stable and sizing.canary:
            sizes = {self.stable: sizing.stable.replicas, self.canary: sizing.canary.replicas}
            sizes.setdefault(self.latest, min(1, sizing.total.replicas))
        else:  # the split began after the last decision
            sizes = dict.fromkeys(self.revisions, min(1, wanted)) | {self.stable: wanted}
        return sizes | dict.fromkeys(self.history.withdrawn, 0)


def resolve_split(
    before: RolloutHistory,
    latest: str,
    percent: int | None,
    replicas: Sequence[ReplicaInfo],
    faulty: Collection[str] = (),
    starved: bool = False,
) -> TrafficSplit:
    """`percent` is the manifest's. `starved` says that `latest` finds no GPU to start on."""
    ready = {replica.revision for replica in replicas if replica.ready}
    if before.rolled_out in ("", latest):
        percent = None  # there is nothing to split the traffic with
    rolled_out, canary = before.rolled_out, before.canary
    if percent is None:
        rolled_out, canary = latest if latest in ready else rolled_out, ""
    elif latest in ready:
        canary = latest
    elif starved and canary != latest:
        canary = ""
    present = {replica.revision for replica in replicas}
    withdrawn = (present & {*before.withdrawn, before.canary}) - {rolled_out, canary, latest}
    history = RolloutHistory(rolled_out, canary, tuple(sorted(withdrawn)))
    return TrafficSplit(latest, history, percent, frozenset(faulty) - ready)
