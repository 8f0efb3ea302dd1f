"""Turns a snapshot of a service's objects, and its probes, into the control loop's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autoscaler.canary.progress import Progress
from autoscaler.fleets.interface import Access, RefusedEdit, ServiceState
from autoscaler.fleets.kubernetes.crashes import read_crashes
from autoscaler.fleets.kubernetes.old_images import old_image_warnings
from autoscaler.fleets.kubernetes.prefetch import read_prefetched
from autoscaler.fleets.kubernetes.replicas import (
    Suspension,
    gang_replica,
    gpu_wait_s,
    pod_replica,
    replica_id,
    revision_label,
)
from autoscaler.fleets.kubernetes.snapshot import ServiceSnapshot
from autoscaler.fleets.kubernetes.stand_ins import with_stand_ins
from autoscaler.fleets.kubernetes.status import (
    read_blocking_problem,
    read_learnt,
    read_nominations,
    read_rollout_history,
)
from autoscaler.probe import Probe
from autoscaler.replica_plan import ReplicaInfo
from autoscaler.revisions import TrafficSplit, resolve_split
from headrace_core.kube.objects import Object
from headrace_core.kube.pods import Problem, has_running_container
from manifests.names import GANG_LABEL
from manifests.render.children import RevisionRecord, fabric_warnings
from manifests.render.settings import Settings
from manifests.spec import RequestLimits, ServiceSpec
from serve.protocol import ReplicaStatus


def read_state(
    snapshot: ServiceSnapshot,
    service: ServiceSpec,
    probes: Mapping[str, Probe],
    access: Access,
    settings: Settings,
    now_s: float,
) -> ServiceState:
    """Returns a service's state as a standby sees it. `probes` go by their pods' uids."""
    reported = {uid: status for uid, probe in probes.items() if (status := probe.status)}
    replicas = _read_replicas(snapshot, reported, now_s)
    canary = read_rollout_history(snapshot).canary
    replicas = list(with_stand_ins(snapshot, service, replicas, reported, canary, now_s))
    split = read_split(snapshot, snapshot.latest, replicas, now_s)
    refusal = snapshot.rejection or read_blocking_problem(snapshot.manifest)
    problem = refusal or rollout_problem(snapshot, split, now_s)
    is_lasting = problem is not None and not problem.transient
    starting = any(replica.starting for replica in replicas)
    counts = [_wanted_count(snapshot, item, replicas) for item in snapshot.revision_objects]
    namespaces = settings.bare_name_namespaces
    return ServiceState(
        service=service,
        replicas=tuple(sorted(replicas, key=lambda replica: replica.id)),
        size=sum(counts) if split.canary else max(counts, default=0),
        problem=problem.message if problem else "",
        unavailable=is_lasting and not starting and not _can_recover(snapshot, split, reported),
        bare_name_allowed=not namespaces or service.namespace in namespaces,
        is_leader=False,
        notes=service_warnings(service, snapshot.latest)
        + split.warnings
        + old_image_warnings(service, snapshot.pods, settings),
        traffic_split=split,
        stable_limits=_stable_limits(snapshot, split),
        access=access,
        crashes=read_crashes(snapshot.pods),
        refused_edit=RefusedEdit(refusal.message, service=service.key) if refusal else None,
        learnt=read_learnt(snapshot.manifest) if service.scaling.objective else None,
        prefetched=read_prefetched(snapshot, reported, now_s),
        nominations=read_nominations(snapshot.manifest),
    )


def read_split(
    snapshot: ServiceSnapshot,
    latest: Object | None,
    replicas: Sequence[ReplicaInfo],
    now_s: float,
    progress: Progress | None = None,
) -> TrafficSplit:
    """Returns the service's traffic split, given the revision object of its latest revision.

    `progress` takes the place of the canary's stored progress.
    """
    if not latest:
        return TrafficSplit()
    # The percentage is not taken from the manifest, which may be an edit ahead: a rollback that
    # also removes it would for a moment read as a promotion.
    record = RevisionRecord.from_object(latest)
    percent = snapshot.kind.canary_percent(record.manifest) if record else None
    plan = snapshot.kind.canary_plan(record.manifest) if record and percent is None else None
    faulty = []
    for revision_object in snapshot.revision_objects:
        problem = snapshot.problem_of(revision_object)
        if problem and not problem.waits_for_node:
            faulty.append(revision_label(revision_object))
    history = read_rollout_history(snapshot)
    return resolve_split(
        replace(history, progress=progress) if progress else history,
        revision_label(latest),
        None if percent == 100 else percent,
        replicas,
        faulty,
        unschedulable=bool(unschedulable_replicas(snapshot, latest, now_s)),
        plan=plan,
    )


def unschedulable_replicas(
    snapshot: ServiceSnapshot, revision_object: Object, now_s: float
) -> set[str]:
    """Returns the ids of a revision's replicas that wait for GPUs.

    It is empty until one of them has waited long enough for a node autoscaler to have added a node.
    """
    waits_s = {
        replica_id(pod): wait_s
        for pod in snapshot.pods_of(revision_object)
        if (wait_s := gpu_wait_s(pod, now_s)) is not None
    }
    suspensions = {
        gang["metadata"]["name"]: suspension
        for gang in snapshot.gangs_of(revision_object)
        if (suspension := Suspension.from_object(gang))
    }
    service = snapshot.service
    pod_timed_out = service and any(wait_s >= service.node_wait_s for wait_s in waits_s.values())
    gang_timed_out = any(
        s.problem and s.problem.reason == "NoFreeGPUs" for s in suspensions.values()
    )
    return {*waits_s, *suspensions} if pod_timed_out or gang_timed_out else set()


def rollout_problem(snapshot: ServiceSnapshot, split: TrafficSplit, now_s: float) -> Problem | None:
    """Returns the latest revision's problem, or else that of another that is meant to serve.

    If a rollout lacks GPUs, the message also says whether old replicas will free any.
    """
    serving = [snapshot.revision_object(revision) for revision in reversed(split.revisions)]
    problem = next(filter(None, map(snapshot.problem_of, serving)), None)
    eviction = next(filter(None, (snapshot.eviction_of(item, now_s) for item in serving)), None)
    if eviction and not problem:
        return eviction
    if eviction and problem and problem.reason == "Unschedulable":  # by the node's new taint
        return eviction._replace(message=f"{eviction.message}; {problem.message}")
    if not problem or problem.reason != "NoFreeGPUs" or not snapshot.service:
        return problem
    has_old_pods = any(revision_label(pod) != split.latest for pod in snapshot.pods)
    waiting = {replica_id(pod) for pod in snapshot.pods if not has_running_container(pod)}
    running = set(map(replica_id, snapshot.pods)) - waiting
    if split.canary:
        outlook = "during a split, no revision gives up its GPUs for another"
    elif not has_old_pods:
        return problem
    elif len(running) > 1:
        outlook = f"after {snapshot.service.node_wait_s} s, old replicas give way one at a time"
    else:
        outlook = "a service's last replica does not give up its own"
    return problem._replace(message=f"{problem.message.rstrip('. ')}; {outlook}")


def service_warnings(service: ServiceSpec, latest: Object | None) -> tuple[str, ...]:
    """Returns the manifest's warnings, and one more if its pods did not get the fabric it wants."""
    record = RevisionRecord.from_object(latest) if latest and service.wants_fabric else None
    if not record:
        return service.warnings
    return service.warnings + fabric_warnings(service, record.template)


def _wanted_count(
    snapshot: ServiceSnapshot, revision_object: Object, replicas: Sequence[ReplicaInfo]
) -> int:
    """Returns the count that a revision was last scaled to.

    A gang that stands in keeps its StatefulSet, and counts as one with its successor.
    """
    gangs = {gang["metadata"]["name"] for gang in snapshot.gangs_of(revision_object)}
    stand_ins = sum(replica.stands_in and replica.id in gangs for replica in replicas)
    return max(stand_ins, snapshot.replica_count(revision_object) - stand_ins)


def _stable_limits(snapshot: ServiceSnapshot, split: TrafficSplit) -> RequestLimits | None:
    stable = snapshot.revision_object(split.stable) if split.stable != split.latest else None
    record = RevisionRecord.from_object(stable) if stable else None
    return snapshot.kind.request_limits(record.manifest) if record else None


def _read_replicas(
    snapshot: ServiceSnapshot, reported: Mapping[str, ReplicaStatus], now_s: float
) -> list[ReplicaInfo]:
    replicas = []
    stateful_sets = {gang["metadata"]["name"]: gang for gang in snapshot.gangs}
    gangs: dict[str, list[tuple[Object, ReplicaInfo]]] = {name: [] for name in stateful_sets}
    for pod in snapshot.pods:
        replica = pod_replica(pod, reported.get(pod["metadata"]["uid"]), now_s)
        if GANG_LABEL in pod["metadata"]["labels"]:
            gangs.setdefault(replica_id(pod), []).append((pod, replica))
        else:
            replicas.append(replica)
    for name, ranks in gangs.items():
        replicas.append(gang_replica(name, stateful_sets.get(name), ranks, now_s))
    return replicas


def _can_recover(
    snapshot: ServiceSnapshot, split: TrafficSplit, reported: Mapping[str, ReplicaStatus]
) -> bool:
    """Returns whether a replica may come despite a problem, so that requests should be queued."""
    for pod in snapshot.pods:
        status = reported.get(pod["metadata"]["uid"])
        # The pod was ready before it crashed, so its restart is likely to succeed.
        if status and status.phase == "ready" and "deletionTimestamp" not in pod["metadata"]:
            return True
    # After a bad edit, the revision before it can still scale up from zero.
    candidates = snapshot.latest, snapshot.revision_object(split.history.rolled_out)
    return any(item and not snapshot.problem_of(item) for item in candidates)
