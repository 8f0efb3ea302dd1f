"""Defines a policy's input."""

import math
from typing import NamedTuple

from manifests.spec import Scaling


class Traffic(NamedTuple):
    """The load since the last observation, summed over gateways."""

    arrivals_per_s: float = 0  # refused requests included
    refusals_per_s: float = 0
    completions_per_s: float = 0
    service_s_per_s: float = 0  # the summed run time of the requests completed each second
    mean_running: float = 0  # the means are over that interval
    mean_waiting: float = 0
    running: float = 0  # and these two are the counts at its end
    waiting: float = 0
    failures_per_s: float = 0  # requests that got a server error, or left while they waited


class Observation(NamedTuple):
    """One service's settings, load and replicas at one moment."""

    scaling: Scaling
    traffic: Traffic
    size: int  # the replica count last asked for, whether or not they are ready yet
    ready: int
    start_s: float  # the current estimate of how long a replica takes to start
    metrics_complete: bool = True  # false when some of the load could not be read
    stalled: int = 0  # replicas that have requests and make no progress
    concurrency_limit: float = math.inf  # the most requests that one replica may be sent
