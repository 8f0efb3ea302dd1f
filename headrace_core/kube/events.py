"""Finds the problems of pods that show only in events, and in no object's status."""

from headrace_core.kube import pods
from headrace_core.kube.client import EVENTS, KubeClient
from headrace_core.kube.objects import Object
from headrace_core.kube.pods import Problem

_SETUP_FAILURES = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_REPEATED_WITHIN_S = 180  # the kubelet tries again at least every two minutes


async def pod_creation_problem(api: KubeClient, owner: Object) -> Problem | None:
    """Returns why a StatefulSet or a Job has not created its pods, if an event says."""
    messages = [
        e["message"] for e in await _warning_events(api, owner) if e["reason"] == "FailedCreate"
    ]
    # A name that is taken only means that the pod before it is still stopping.
    messages = [message for message in messages if "already exists" not in message]
    return pods.creation_problem(messages[-1]) if messages else None


async def pod_setup_problem(api: KubeClient, pod: Object, now_s: float) -> Problem | None:
    """Returns why a scheduled pod does not start. Its status looks like that of a long pull."""
    latest_first = reversed(await _warning_events(api, pod))
    # A busy kubelet times out on volumes that are fine, which must not hide a lasting cause.
    for event in sorted(latest_first, key=lambda event: "timed out" in event["message"]):
        last_seen = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
        recent = now_s - pods.parse_timestamp_s(last_seen) < _REPEATED_WITHIN_S
        if recent and event["reason"] in _SETUP_FAILURES:
            return Problem("ContainerNotCreated", f"a pod cannot be set up: {event['message']}")
    return None


async def _warning_events(api: KubeClient, item: Object) -> list[Object]:
    metadata = item["metadata"]
    selector = f"involvedObject.uid={metadata['uid']},type=Warning"
    events = await api.list_all(EVENTS.path(metadata["namespace"]), fieldSelector=selector)
    return [event for event in events.items if event.keys() >= {"reason", "message"}]
