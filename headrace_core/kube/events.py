"""Faults of a gang's pods that only an event tells of."""

from headrace_core.kube import pods
from headrace_core.kube.client import EVENTS, KubeClient
from headrace_core.kube.objects import Object
from headrace_core.kube.pods import Problem

_SET_UP_FAULTS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_REPEATED_WITHIN_S = 180  # the kubelet tries again at least every two minutes


async def pod_creation_problem(api: KubeClient, owner: Object) -> Problem | None:
    """Why a StatefulSet or a Job has not made its pods."""
    messages = [e["message"] for e in await _warnings(api, owner) if e["reason"] == "FailedCreate"]
    # A name that is taken only means that the pod before it is still stopping.
    messages = [message for message in messages if "already exists" not in message]
    return pods.creation_problem(messages[-1]) if messages else None


async def pod_setup_problem(api: KubeClient, pod: Object, now_s: float) -> Problem | None:
    """Why a pod that has a node does not start. Its status reads as it does for a long pull."""
    for event in reversed(await _warnings(api, pod)):
        last = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
        if (
            event["reason"] in _SET_UP_FAULTS
            and now_s - pods.parse_timestamp_s(last) < _REPEATED_WITHIN_S
        ):
            return Problem("ContainerNotCreated", f"a pod cannot be set up: {event['message']}")
    return None


async def _warnings(api: KubeClient, item: Object) -> list[Object]:
    metadata = item["metadata"]
    about = f"involvedObject.uid={metadata['uid']},type=Warning"
    events = await api.request("GET", EVENTS.path(metadata["namespace"]), fieldSelector=about)
    return [event for event in events["items"] if event.keys() >= {"reason", "message"}]
