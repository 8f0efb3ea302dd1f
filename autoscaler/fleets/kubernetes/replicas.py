"""Reads pods and Deployments: their addresses, their phases, and what is wrong with them."""

from autoscaler.replica_plan import ReplicaInfo
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import (
    condition,
    container_statuses,
    has_ended,
    parse_timestamp_s,
    pod_problem,
)
from manifests.accelerators import accelerators
from manifests.names import GANG_LABEL, REPLICA_PORT_NAME, REVISION_LABEL
from serve.protocol import Phase, ReplicaStatus

_LONGEST_START_S = 1800


def pod_url(pod: Object, port_name: str = REPLICA_PORT_NAME) -> str:
    """Empty while it has none, and once it has ended."""
    ip, spec = dig(pod, "status", "podIP"), pod["spec"]
    if not ip or has_ended(pod):
        return ""
    for container in [*spec["containers"], *spec.get("initContainers", [])]:
        for port in container.get("ports", []):
            if port.get("name") == port_name:
                return f"http://{f'[{ip}]' if ':' in ip else ip}:{port['containerPort']}"
    return ""


def revision_label(item: Object) -> str:
    return str(dig(item, "metadata", "labels", REVISION_LABEL))


def pod_replica(pod: Object, reported: ReplicaStatus | None, now_s: float) -> ReplicaInfo:
    """Ready takes both the replica's word and the kubelet's, which also covers sidecars."""
    status = reported or ReplicaStatus()
    ready = condition(pod, "Ready")
    problem = pod_problem(pod)
    phase: Phase = status.phase
    if "deletionTimestamp" in pod["metadata"]:
        phase = "draining"
    elif problem and not problem.transient:
        phase = "failed"
    elif phase in ("ready", "draining", "failed") and ready.get("status") != "True":
        phase = "loading"
    began = [pod["metadata"]["creationTimestamp"]]
    began += [
        dig(c, "state", "running", "startedAt")
        for c in container_statuses(pod)
        if c["restartCount"]
    ]
    since = ready.get("lastTransitionTime")
    ended_s = parse_timestamp_s(since) if phase == "ready" and since else now_s
    start_s = min(max(0.0, ended_s - parse_timestamp_s(max(filter(None, began)))), _LONGEST_START_S)
    status = status.model_copy(update={"phase": phase})
    return ReplicaInfo(pod["metadata"]["name"], revision_label(pod), pod_url(pod), status, start_s)


def gpu_wait_s(pod: Object, now_s: float) -> float | None:
    """How long it has waited for a node with free GPUs, if that is what it does."""
    problem = pod_problem(pod)
    if not problem or problem.reason != "NoFreeGPUs" or "deletionTimestamp" in pod["metadata"]:
        return None
    return max(0.0, now_s - parse_timestamp_s(pod["metadata"]["creationTimestamp"]))


def holds_gpus(pod: Object) -> bool:
    return any(map(accelerators, pod["spec"]["containers"]))


def replica_id(pod: Object) -> str:
    return str(dig(pod, "metadata", "labels", GANG_LABEL) or pod["metadata"]["name"])


def age_s(item: Object, now_s: float) -> float:
    return min(
        max(0.0, now_s - parse_timestamp_s(item["metadata"]["creationTimestamp"])), _LONGEST_START_S
    )
