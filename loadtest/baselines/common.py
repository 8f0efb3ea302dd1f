"""Holds what all baselines share: the metric that they scale on, and the replica bounds."""

from autoscaler.policy.decision import Decision
from autoscaler.policy.observation import Observation


def metric_value(observation: Observation, *, averaged: bool) -> float:
    """Returns the request rate or the concurrency, whichever the service scales on.

    Concurrency counts running and waiting requests: their mean over the last second if
    `averaged`, and else their number now.
    """
    traffic = observation.traffic
    if observation.scaling.metric == "rps":
        return traffic.arrivals_per_s
    if averaged:
        return traffic.mean_running + traffic.mean_waiting
    return traffic.running + traffic.waiting


def clamped(replicas: int, observation: Observation, reason: str) -> Decision:
    """Returns a decision for `replicas`, kept between minReplicas and maxReplicas."""
    scaling = observation.scaling
    return Decision(min(max(replicas, scaling.min_replicas), scaling.max_replicas), reason)
