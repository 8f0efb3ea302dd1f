"""Reads the status of pods, and says what keeps one from being ready."""

import math
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from headrace_core.kube.objects import Object, dig

_CRASH_LOOP_RUN_S = 60  # a restarted container that fails sooner than this is in a crash loop
_MAX_CAUSE_CHARS = 1500
_STUCK_AFTER_S = 30  # past its grace period, when a kubelet has long since killed it


class Problem(NamedTuple):
    """Why something is not ready, as a condition's reason and message. It is stored by position."""

    reason: str
    message: str
    transient: bool = False  # a node or another attempt is coming, so requests should wait

    @property
    def waits_for_node(self) -> bool:
        return self.reason in ("NoFreeGPUs", "Unschedulable")


def has_ended(pod: Object) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def condition(item: Object, kind: str) -> Object:
    """Returns the status condition of this type, or an empty dictionary."""
    return next((c for c in dig(item, "status", "conditions") or [] if c["type"] == kind), {})


def has_running_container(pod: Object) -> bool:
    """Returns whether any container runs, so that replacing the pod would throw work away."""
    return any(dig(container, "state", "running") for container in container_statuses(pod))


def past_grace_period_s(item: Object, now_s: float) -> float:
    """Returns how long an object has outlived its grace period, as a pod on a dead node does."""
    deadline = item["metadata"].get("deletionTimestamp")
    return max(0.0, now_s - parse_timestamp_s(deadline)) if deadline else 0


def stuck_from_s(pod: Object) -> float:
    """Returns from when a terminating pod counts as stuck, and so as not about to go."""
    deadline = pod["metadata"].get("deletionTimestamp")
    return parse_timestamp_s(deadline) + _STUCK_AFTER_S if deadline else math.inf


def scheduled_at_s(pod: Object) -> float:
    """Returns when a pod was bound to its node, or else when it began to wait for one."""
    bound_at = condition(pod, "PodScheduled").get("lastTransitionTime")
    if pod["spec"].get("nodeName") and bound_at:
        return parse_timestamp_s(bound_at)
    return parse_timestamp_s(pod["metadata"]["creationTimestamp"])


def diagnose(deployment: Object | None, pods: Iterable[Object]) -> Problem | None:
    """Returns the worst problem of a Deployment and its pods: a permanent one, if there is any."""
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
    """Turns a controller's message about a pod that it could not create into a problem."""
    message = message.partition(" is forbidden: ")[2] or message
    if "PodSecurity" not in message:
        return Problem("PodRefused", f"the cluster refused the pod: {message}")
    if "IPC_LOCK" in message:
        message += '; the fabric needs a namespace at the level "privileged"'
    return Problem("RefusedByPodSecurity", f"Pod Security refused the pod: {message}")


def pod_problem(pod: Object) -> Problem | None:
    """Returns why a pod is not ready, or None if it is ready or is starting normally."""
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        why = _without_preemption(scheduled.get("message", ""))
        if re.search(r"Insufficient \S*(gpu|tpu)", why):
            message = f"a pod is waiting for a node with free GPUs: {why}"
            return Problem("NoFreeGPUs", message, transient=True)
        message = f"a pod is waiting for a node that fits it: {why}"
        return Problem("Unschedulable", message, transient=True)
    if condition(pod, "Ready").get("status") == "True":
        return None
    return next(filter(None, (_container_problem(pod, c) for c in container_statuses(pod))), None)


def _without_preemption(message: str) -> str:
    """Removes from the scheduler's message the sentence on preemption, in which others may join."""
    before, found, _ = message.partition(" preemption:")
    if not found or before.endswith("."):
        return before
    causes, full_stop, _ = before.rpartition(". ")
    return f"{causes}." if full_stop else before.rstrip(",")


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
    terminated = last_termination(container)
    if not terminated or not terminated["exitCode"] or container["ready"]:
        return None
    # The first restart is immediate. Only from the second on does the kubelet back off.
    # A container that is created and not yet started counts as a restart, and has not failed.
    restarts_before = container["restartCount"] - (not dig(container, "state", "terminated"))
    failed_again = restarts_before > 0 and _run_time_s(terminated) < _CRASH_LOOP_RUN_S
    crash_looping = reason == "CrashLoopBackOff" or failed_again
    transient = bool(dig(container, "state", "running")) or not crash_looping
    if terminated.get("reason") == "OOMKilled":
        hint = _memory_limit_hint(pod, container["name"])
        return Problem("OutOfMemory", f"a replica was killed for lack of memory{hint}", transient)
    termination_message = terminated.get("message", "").strip()[-_MAX_CAUSE_CHARS:]
    cause = termination_message or f"it exited with {terminated['exitCode']}"
    return Problem("ModelLoadFailed", f"a replica failed: {cause}", transient)


def _run_time_s(terminated: Object) -> float:
    started, finished = terminated.get("startedAt"), terminated.get("finishedAt")
    if not started or not finished:  # the kubelet has lost the container
        return 0
    return parse_timestamp_s(finished) - parse_timestamp_s(started)


def _memory_limit_hint(pod: Object, name: str) -> str:
    for container in pod["spec"]["containers"]:
        if container["name"] == name and (limit := dig(container, "resources", "limits", "memory")):
            return f" at its limit of {limit}; raise resources.limits.memory"
    return ""


def container_statuses(pod: Object) -> Iterator[Object]:
    for field in ("initContainerStatuses", "containerStatuses"):
        yield from dig(pod, "status", field) or []


def last_termination(container: Object) -> Object:
    """Returns how a container last ended, or an empty dictionary if it never has."""
    return dig(container, "state", "terminated") or dig(container, "lastState", "terminated") or {}


def parse_timestamp_s(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
