"""Reads the status of pods, and says what keeps one from being ready."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from headrace_core.kube.objects import Object, dig

_CRASH_LOOP_RUN_S = 60


class Problem(NamedTuple):
    reason: str
    message: str
    transient: bool = False  # a request does well to wait: a node or another attempt is coming

    @property
    def waits_for_node(self) -> bool:
        return self.reason in ("NoFreeGPUs", "Unschedulable")


def has_ended(pod: Object) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def condition(item: Object, kind: str) -> Object:
    return next((c for c in dig(item, "status", "conditions") or [] if c["type"] == kind), {})


def has_running_container(pod: Object) -> bool:
    """Whether replacing it would throw away a start or a running model."""
    return any(dig(container, "state", "running") for container in container_statuses(pod))


def past_grace_period_s(item: Object, now_s: float) -> float:
    """How long past its grace period it is still there, as a pod is whose node has died."""
    deadline = item["metadata"].get("deletionTimestamp")
    return max(0.0, now_s - parse_timestamp_s(deadline)) if deadline else 0


def scheduled_at_s(pod: Object) -> float:
    """When it was bound to its node, or else when it began to wait for one."""
    bound = pod["spec"].get("nodeName") and condition(pod, "PodScheduled").get("lastTransitionTime")
    return parse_timestamp_s(bound or pod["metadata"]["creationTimestamp"])


def diagnose(deployment: Object | None, pods: Iterable[Object]) -> Problem | None:
    """The first thing that keeps a revision's pods from being ready; a hard one if any."""
    problems = [pod_problem(pod) for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    failure = condition(deployment or {}, "ReplicaFailure")
    if failure.get("status") == "True":
        problems.append(creation_problem(failure.get("message", "")))
    return min(
        filter(None, problems),
        key=lambda p: (p.transient, p.waits_for_node, p.reason, p.message),
        default=None,
    )


def creation_problem(message: str) -> Problem:
    """From a controller's words on a pod that it could not make."""
    message = message.partition(" is forbidden: ")[2] or message
    if "PodSecurity" not in message:
        return Problem("PodRefused", f"the cluster refused the pod: {message}")
    fix = '; the fabric needs a namespace at the level "privileged"' * ("IPC_LOCK" in message)
    return Problem("RefusedByPodSecurity", f"Pod Security refused the pod: {message}{fix}")


def pod_problem(pod: Object) -> Problem | None:
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        why = scheduled.get("message", "").partition(" preemption:")[0]
        if re.search(r"Insufficient \S*(gpu|tpu)", why):
            return Problem("NoFreeGPUs", f"a pod is waiting for a node with free GPUs: {why}", True)
        return Problem("Unschedulable", f"a pod is waiting for a node that fits it: {why}", True)
    if condition(pod, "Ready").get("status") == "True":
        return None
    return next(filter(None, (_container_problem(pod, c) for c in container_statuses(pod))), None)


def _container_problem(pod: Object, container: Object) -> Problem | None:
    waiting = dig(container, "state", "waiting") or {}
    reason, detail = waiting.get("reason", ""), waiting.get("message", "")
    if reason in ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"):
        message = f"the image {container['image']} cannot be pulled"
        return Problem("ImageNotPulled", message, transient=reason == "ErrImagePull")
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        if "secret" in detail.lower():
            return Problem("MissingSecret", f"a Secret that the pod needs is missing: {detail}")
        return Problem("ContainerNotCreated", f"the container cannot be created: {detail}")
    end = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
    if not end or not end["exitCode"] or container["ready"]:
        return None
    # The first restart is immediate. Only from the second on is there a back-off to sit out.
    times = [parse_timestamp_s(at) for at in (end.get("startedAt"), end.get("finishedAt")) if at]
    ran_s = times[-1] - times[0] if times else 0  # a container that the kubelet lost has neither
    looping = reason == "CrashLoopBackOff" or (
        container["restartCount"] and ran_s < _CRASH_LOOP_RUN_S
    )
    transient = bool(dig(container, "state", "running")) or not looping
    if end.get("reason") == "OOMKilled":
        limit = _memory_limit(pod, container["name"])
        return Problem("OutOfMemory", f"a replica was killed for lack of memory{limit}", transient)
    cause = end.get("message", "").strip()[-1500:] or f"it exited with {end['exitCode']}"
    return Problem("ModelLoadFailed", f"a replica failed: {cause}", transient)


def _memory_limit(pod: Object, name: str) -> str:
    for container in pod["spec"]["containers"]:
        if container["name"] == name and (limit := dig(container, "resources", "limits", "memory")):
            return f" at its limit of {limit}; raise resources.limits.memory"
    return ""


def container_statuses(pod: Object) -> Iterator[Object]:
    for field in ("initContainerStatuses", "containerStatuses"):
        yield from dig(pod, "status", field) or []


def parse_timestamp_s(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
