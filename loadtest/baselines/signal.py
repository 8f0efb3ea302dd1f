"""What the peers scale on, and the bounds that they all apply last."""

from autoscaler.policy.observation import Decision, Observation


def load_of(seen: Observation, *, averaged: bool) -> float:
    """Requests running and waiting: their mean over the last second, or their count now."""
    traffic = seen.traffic
    if seen.scaling.metric == "rps":
        return traffic.arrivals_per_s
    if averaged:
        return traffic.mean_running + traffic.mean_waiting
    return traffic.running + traffic.waiting


def bounded(replicas: int, seen: Observation, reason: str) -> Decision:
    return Decision(
        min(max(replicas, seen.scaling.min_replicas), seen.scaling.max_replicas), reason
    )
