"""What the control loop needs from the place where replicas run."""

from collections.abc import Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from autoscaler.api_keys import Access
from autoscaler.replica_plan import ReplicaInfo
from autoscaler.revisions import ServiceDecision, TrafficSplit
from manifests.spec import ServiceSpec


@dataclass(frozen=True)
class ServiceState:
    service: ServiceSpec
    replicas: tuple[ReplicaInfo, ...]
    size: int  # the replica count last asked for
    ceiling: int | None = None  # the most that the hardware allows, where that is known
    problem: str = ""  # why a replica did not start or is not starting
    unavailable: bool = False  # no start is under way that a request could wait for
    bare_name_allowed: bool = True
    is_leader: bool = True  # false on a standby, whose decisions are only kept ready
    notes: tuple[str, ...] = ()
    traffic_split: TrafficSplit = field(default_factory=TrafficSplit)
    access: Access = field(default_factory=Access)

    @cached_property
    def ready(self) -> list[ReplicaInfo]:
        return [replica for replica in self.replicas if replica.ready]

    @cached_property
    def starting(self) -> list[ReplicaInfo]:
        return [replica for replica in self.replicas if replica.starting]


class Fleet(Protocol):
    token: str  # what gateways show to get the routes
    first_start_s: float  # a guess, until a start has been seen

    @property
    def leading(self) -> bool:
        """Whether this autoscaler is the one that acts."""

    def gateways(self) -> list[str]:
        """The admin URL of every gateway, those that are shutting down included."""

    async def observe(self, idle: Set[str]) -> list[ServiceState] | None:
        """Every service, oldest first; None until all are known.

        `idle` has the keys of those for which no gateway shows traffic, which need less watching.
        A service that needs nothing done may come as the same object as last time.
        """

    async def apply(self, state: ServiceState, sizing: ServiceDecision) -> None:
        """Moves one service towards its sizes. Called for each new state and each decision."""
