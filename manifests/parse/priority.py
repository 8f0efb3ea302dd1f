"""Resolves a pod's priority from the PriorityClasses, as Kubernetes' admission does."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace_core.kube.objects import Object, dig

_BUILT_IN = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class Priority(NamedTuple):
    """A pod's priority, and whether it may preempt pods of a lower one."""

    value: int = 0
    preempts: bool = True


def resolve_priority(pod_spec: Object, classes: Iterable[Object]) -> Priority | None:
    """Returns a pod's priority, or None if it names a PriorityClass that is not among `classes`."""
    name = pod_spec.get("priorityClassName")
    matches = [
        Priority(item["value"], item.get("preemptionPolicy") != "Never")
        for item in classes
        if (dig(item, "metadata", "name") == name if name else item.get("globalDefault"))
    ]
    if name in _BUILT_IN:
        return Priority(_BUILT_IN[name])
    return min(matches, default=None if name else Priority())
