"""What a policy is told, and what it answers."""

from typing import NamedTuple

from manifests.spec import Scaling


class Traffic(NamedTuple):
    """The load since the last observation, summed over gateways."""

    arrivals_per_s: float = 0  # refused requests included
    refusals_per_s: float = 0
    completions_per_s: float = 0
    service_s_per_s: float = 0  # the run time of the completed requests
    mean_running: float = 0
    mean_waiting: float = 0
    running: float = 0
    waiting: float = 0


class Observation(NamedTuple):
    scaling: Scaling
    traffic: Traffic
    size: int  # what the fleet has been asked for, however much of it is ready
    ready: int
    start_s: float  # how long a replica takes to start, as far as is known
    metrics_complete: bool = True  # false when some of the load could not be read
    stalled: int = 0  # replicas that have requests and make no progress


class Decision(NamedTuple):
    replicas: int
    reason: str
