"""Turns demand into a replica count: the second stage of a decision."""

import math
from typing import NamedTuple

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.demand import Demand
from autoscaler.policy.observation import Observation


class Recommendation(NamedTuple):
    """The replicas that a service needs now, before its bounds."""

    for_load: int
    for_backlog: int = 0  # those that carry the load and drain the queue too
    stalled: int = 0  # ready replicas that are no capacity, and so come on top
    mostly_stalled: bool = False  # several and over half, whose cause would stall new ones too

    @property
    def replicas(self) -> int:
        return max(self.for_load, self.for_backlog) + self.stalled


def recommend(
    demand: Demand, previous: int, observation: Observation, config: PolicyConfig
) -> Recommendation:
    """Returns the replicas for the demand. `previous` is the last recommendation's `for_load`.

    That count changes only when the load is surely over or surely under it, so noise moves nothing.
    With a latency objective it grows as soon as the load is likely over, since a capacity that was
    learnt has no room for the wait.
    """

    def replicas(load: float) -> int:
        return replicas_for(load / demand.per_replica, config)

    at_least = demand.load if observation.scaling.objective else demand.low
    if replicas(min(at_least, demand.ceiling)) > previous:
        for_load = replicas(min(demand.load, demand.ceiling))
    elif observation.metrics_complete:
        for_load = min(previous, replicas(demand.high))
    else:
        for_load = previous
    if any(observation.traffic):
        for_load = max(1, for_load)
    return Recommendation(
        for_load=for_load,
        for_backlog=round(demand.backlog_replicas),
        stalled=observation.stalled,
        mostly_stalled=observation.stalled > max(1, observation.ready / 2),
    )


def replicas_for(share_of_replicas: float, config: PolicyConfig) -> int:
    """Rounds a load, given in replicas, up to whole ones."""
    return max(0, math.ceil(share_of_replicas - config.rounding_replicas))
