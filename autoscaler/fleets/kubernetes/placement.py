"""Makes, rests and removes the StatefulSets of one revision's gangs."""

import hashlib
import json
import time
from collections.abc import Set
from dataclasses import replace
from itertools import count

from autoscaler.fleets.kubernetes.cache import ServiceSnapshot
from autoscaler.fleets.kubernetes.gangs import (
    SUSPENSION_ANNOTATION,
    GangState,
    Suspension,
    plan_placement,
)
from autoscaler.fleets.kubernetes.replicas import (
    replica_id,
    revision_label,
)
from autoscaler.fleets.kubernetes.writer import Writer
from headrace_core.kube import pods
from headrace_core.kube.client import KubeClient
from headrace_core.kube.events import pod_creation_problem, pod_setup_problem
from headrace_core.kube.objects import Object, dig
from manifests.render.children import RevisionRecord, gang_name, stateful_set
from manifests.render.gang import MIN_NODE_WAIT_S
from manifests.spec import ServiceSpec

_TEMPLATE_ANNOTATION = "headrace.dev/template"
_REST_AFTER_FAULT_S = 30


async def scale_gangs(
    api: KubeClient,
    writer: Writer,
    entry: ServiceSnapshot,
    holder: Object,
    wanted: int,
    drain: Set[str],
) -> None:
    """`holder` is the revision's Service. Those in `drain` are the first to go."""
    if not (record := RevisionRecord.of(holder)):
        return
    revision, now_s = revision_label(holder), time.time()
    wait_s = max((entry.service or ServiceSpec).node_wait_s, MIN_NODE_WAIT_S)
    digest = hashlib.sha256(json.dumps(record.template, sort_keys=True).encode()).hexdigest()[:8]
    live = {item["metadata"]["name"]: item for item in entry.gangs_of(holder)}
    gangs = [
        await _read(api, entry, item, record.pods, wait_s)
        for item in live.values()
        # A revision's template changes only while none of its pods runs.
        if dig(item, "metadata", "annotations", _TEMPLATE_ANNOTATION) == digest
    ]
    gangs.sort(key=lambda gang: (gang.name in drain, *_dispensability(gang)))
    gangs = gangs[:wanted]
    names = {item["metadata"]["name"] for item in entry.gangs}
    lingering = set(map(replica_id, entry.pods)) - names
    free = (gang_name(entry.name, revision, number) for number in count())
    free = (name for name in free if name not in names and name not in lingering)
    gangs += [GangState(next(free), record.pods, Suspension()) for _ in range(wanted - len(gangs))]

    leaving = (pod for pod in entry.pods if replica_id(pod) in lingering)
    freed = any(
        pods.has_running_container(pod) and not pods.past_grace_period_s(pod, now_s)
        for pod in leaving
    )
    keep = plan_placement(gangs, now_s, wait_s, freed)
    for name in live.keys() - keep.keys():
        await writer.delete("StatefulSet", live[name])
    for name, rest in keep.items():
        child = stateful_set(entry.manifest, revision, record, name)
        child["metadata"]["annotations"] = {_TEMPLATE_ANNOTATION: digest}
        if rest:
            child["metadata"]["annotations"][SUSPENSION_ANNOTATION] = rest.to_text()
            child["spec"]["replicas"] = 0
        await writer.ensure(child, entry.manifest)


async def _read(
    api: KubeClient, entry: ServiceSnapshot, item: Object, size: int, wait_s: float
) -> GangState:
    name, now_s = item["metadata"]["name"], time.time()
    gang = GangState(
        name, size, Suspension.of(item), [p for p in entry.pods if replica_id(p) == name]
    )
    if gang.rest:
        return gang
    problem = await pod_creation_problem(api, item) if len(gang.pods) < size else None
    late = [
        p
        for p in gang.placed
        if not pods.has_running_container(p) and now_s - pods.scheduled_at_s(p) > wait_s
    ]
    if late and not problem:
        problem = await pod_setup_problem(api, late[0], now_s)
    return replace(gang, rest=Suspension(problem, now_s + _REST_AFTER_FAULT_S)) if problem else gang


def _dispensability(gang: GangState) -> tuple[int, bool, bool]:
    """Of those that rest, one with a problem is kept, so that the status goes on showing it."""
    staying = [pod for pod in gang.placed if "deletionTimestamp" not in pod["metadata"]]
    ready = all(pods.condition(pod, "Ready").get("status") == "True" for pod in staying)
    return -len(staying), not ready, not (gang.rest and gang.rest.problem)
