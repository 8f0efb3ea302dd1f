"""Reads the crashes of a service's containers from its pods, which keep the last of each."""

from collections.abc import Sequence

from autoscaler.fleets.interface import MAX_CAUSE_CHARS, Crash
from autoscaler.fleets.kubernetes.replicas import replica_id, revision_label
from headrace_core.kube.objects import Object
from headrace_core.kube.pods import container_statuses, last_termination, parse_timestamp_s


def read_crashes(pods: Sequence[Object]) -> tuple[Crash, ...]:
    """Returns the last failure of each container, in the pods that are not being deleted."""
    crashes = [
        Crash(parse_timestamp_s(end["finishedAt"]), replica_id(pod), revision_label(pod), _why(end))
        for pod in pods
        if "deletionTimestamp" not in pod["metadata"]
        for container in container_statuses(pod)
        if (end := last_termination(container)).get("exitCode") and end.get("finishedAt")
    ]
    return tuple(sorted(crashes))


def _why(end: Object) -> str:
    if end.get("reason") == "OOMKilled":
        return "it was killed for lack of memory"
    message: str = end.get("message", "").strip()[-MAX_CAUSE_CHARS:]
    return message or f"it exited with {end['exitCode']}"
