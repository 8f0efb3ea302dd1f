"""Which replicas to start and which to drain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serve.protocol import ReplicaStatus


@dataclass(frozen=True)
class ReplicaInfo:
    id: str
    revision: str
    url: str  # empty while it has no address
    status: ReplicaStatus
    start_s: float  # how long its start took, or has taken so far

    @property
    def ready(self) -> bool:
        return self.status.phase == "ready"

    @property
    def starting(self) -> bool:
        return self.status.phase in ("pending", "pulling", "loading")

    @property
    def draining(self) -> bool:
        return self.status.phase == "draining"


class ReplicaPlan(NamedTuple):
    start: int
    drain: list[ReplicaInfo]
    blocked: bool = False  # more are wanted, and nothing under way will make room for them


def scale_down_order(replicas: Iterable[ReplicaInfo]) -> list[ReplicaInfo]:
    """In the order to give them up: failed, starting (the newest first), then the least busy."""
    return sorted(
        replicas,
        key=lambda r: (r.ready and not r.status.stalled, r.starting, r.status.running, r.start_s),
    )


def plan_replicas(
    replicas: Sequence[ReplicaInfo], revision: str, wanted: int, room: int
) -> ReplicaPlan:
    """`room` is how many more fit. An old revision drains only as the new one becomes ready."""
    live = scale_down_order(replica for replica in replicas if not replica.draining)
    current = [replica for replica in live if replica.revision == revision]
    old = [replica for replica in live if replica.revision != revision]
    old_ready = [replica for replica in old if replica.ready]
    covered = sum(replica.ready for replica in current)

    drain = current[: max(0, len(current) - wanted)] + [r for r in old if not r.ready]
    drain += old_ready[: max(0, len(old_ready) - max(0, wanted - covered))]
    missing = max(0, wanted - len(current))
    under_way = bool(drain) or covered < len(current) or len(live) < len(replicas)
    if missing and not room and not under_way:
        # One gives up its hardware, but never the last: its successor may fail to load.
        if old_ready and len(old_ready) + covered > 1:
            return ReplicaPlan(0, old_ready[:1])
        return ReplicaPlan(0, [], blocked=True)
    return ReplicaPlan(min(missing, room), drain)


def running_size(replicas: Iterable[ReplicaInfo], revision: str) -> int:
    """The size that somebody asked for before, judged by what they left running."""
    live = [replica.revision == revision for replica in replicas if not replica.draining]
    return max(sum(live), len(live) - sum(live))


def plan_revisions(
    replicas: Sequence[ReplicaInfo], sizes: dict[str, int], room: int
) -> dict[str, ReplicaPlan]:
    """Revisions that are not in `sizes` give way to the first that is."""
    first, plans = next(iter(sizes)), {}
    for revision, size in sizes.items():
        own = [r for r in replicas if (r.revision if r.revision in sizes else first) == revision]
        plans[revision] = plan_replicas(own, revision, size, room)
        room -= plans[revision].start
    return plans
