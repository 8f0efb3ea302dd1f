"""Says when a service lacks a replica because the kubelet evicted its pod."""

import re
from collections.abc import Sequence

from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem, condition, parse_timestamp_s

_RELEVANT_FOR_S = 3600  # an evicted pod is kept for weeks, and says nothing about a later start
_MAX_CAUSE_CHARS = 500
_ABOUT_DISK = re.compile(r"ephemeral|emptydir|diskpressure|inodes", re.IGNORECASE)
_DISK_CURE = (
    "the weights are on the node's disk, so request ephemeral-storage for them, "
    "and leave them room under any limit"
)


def eviction_problem(
    ended: Sequence[Object], pods: Sequence[Object], wanted: int, now_s: float
) -> Problem | None:
    """Names a revision's last eviction, until it has its replicas or a later pod is ready."""
    ready = [pod for pod in pods if condition(pod, "Ready").get("status") == "True"]
    evicted = [pod for pod in ended if _cause(pod)]
    last = max(evicted, key=lambda pod: (_evicted_at_s(pod), pod["metadata"]["name"]), default=None)
    if not last or len(ready) >= wanted or now_s - _evicted_at_s(last) > _RELEVANT_FOR_S:
        return None
    if any(_created_at_s(pod) >= _evicted_at_s(last) for pod in ready):
        return None
    cause = _cause(last).strip(". ")[:_MAX_CAUSE_CHARS]
    name = last["metadata"]["name"]
    if _ABOUT_DISK.search(cause):
        message = f"the pod {name} was evicted for disk space: {cause}; {_DISK_CURE}"
        return Problem("EvictedForDisk", message, transient=True)
    return Problem("Evicted", f"the pod {name} was evicted: {cause}", transient=True)


def _cause(pod: Object) -> str:
    """Returns why the kubelet evicted a pod that has ended, or nothing if it did not."""
    if dig(pod, "status", "reason") == "Evicted":
        return str(dig(pod, "status", "message") or "the kubelet gave no reason")
    if dig(pod, "status", "phase") != "Succeeded" or "deletionTimestamp" in pod["metadata"]:
        return ""
    # A replica that drains exits with 0, and its pod then loses the reason and the message. Only
    # the kubelet ends a pod that always restarts, and it adds this condition except for a limit.
    disruption = condition(pod, "DisruptionTarget")
    return str(disruption.get("message") or "it passed a limit on its ephemeral storage")


def _created_at_s(pod: Object) -> float:
    return parse_timestamp_s(pod["metadata"]["creationTimestamp"])


def _evicted_at_s(pod: Object) -> float:
    """Returns a pod's last change. One that was evicted before it started has no conditions."""
    changes = (item.get("lastTransitionTime") for item in dig(pod, "status", "conditions") or [])
    return max([_created_at_s(pod), *map(parse_timestamp_s, filter(None, changes))])
