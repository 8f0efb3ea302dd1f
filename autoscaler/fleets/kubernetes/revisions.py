"""A service's line-up in a cluster. Its history is kept in the object's status."""

from collections.abc import Sequence

from autoscaler.fleets.kubernetes.cache import ServiceSnapshot
from autoscaler.fleets.kubernetes.gangs import Suspension
from autoscaler.fleets.kubernetes.replicas import (
    gpu_wait_s,
    replica_id,
    revision_label,
)
from autoscaler.replica_plan import ReplicaInfo
from autoscaler.revisions import RolloutHistory, TrafficSplit, resolve_split
from headrace_core.kube import pods
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem
from manifests.render.children import RevisionRecord, fabric_warnings, revision_name
from manifests.spec import ServiceSpec


def read_split(
    entry: ServiceSnapshot, latest: Object | None, replicas: Sequence[ReplicaInfo], now_s: float
) -> TrafficSplit:
    if not latest:
        return TrafficSplit()
    # Not from the manifest, which may be an edit ahead: a rollback that also removes the
    # percentage would for a moment read as a promotion.
    record = RevisionRecord.of(latest)
    percent = dig(record and record.manifest, "spec", "predictor", "canaryTrafficPercent")
    faulty = [
        revision_label(holder)
        for holder in entry.revisions
        if (problem := entry.problem_of(holder)) and not problem.waits_for_node
    ]
    return resolve_split(
        _read_history(entry),
        revision_label(latest),
        None if percent == 100 else percent,
        replicas,
        faulty,
        starved=bool(starved_replicas(entry, latest, now_s)),
    )


def starved_replicas(entry: ServiceSnapshot, holder: Object | None, now_s: float) -> set[str]:
    """Those that wait for GPUs, once one of them has given new nodes their time to come."""
    waits_s = {
        replica_id(pod): wait_s
        for pod in entry.pods_of(holder)
        if (wait_s := gpu_wait_s(pod, now_s)) is not None
    }
    rests = {
        g["metadata"]["name"]: rest for g in entry.gangs_of(holder) if (rest := Suspension.of(g))
    }
    overdue = entry.service and waits_s and max(waits_s.values()) >= entry.service.node_wait_s
    gave_up = any(rest.problem and rest.problem.reason == "NoFreeGPUs" for rest in rests.values())
    return {*waits_s, *rests} if overdue or gave_up else set()


def warnings_of(service: ServiceSpec, latest: Object | None) -> tuple[str, ...]:
    record = RevisionRecord.of(latest) if latest and service.wants_fabric else None
    return service.warnings + (fabric_warnings(service, record.template) if record else ())


def rollout_problem(entry: ServiceSnapshot, traffic_split: TrafficSplit) -> Problem | None:
    """The latest revision's fault, or else that of another which is meant to serve."""
    problems = (entry.problem_of(entry.holder(r)) for r in reversed(traffic_split.revisions))
    problem = next(filter(None, problems), None)
    if not problem or problem.reason != "NoFreeGPUs" or not entry.service:
        return problem
    old = [pod for pod in entry.pods if revision_label(pod) != traffic_split.latest]
    waiting = {replica_id(pod) for pod in entry.pods if not pods.has_running_container(pod)}
    if traffic_split.canary:
        outlook = "during a split, no revision gives up its GPUs for another"
    elif not old:
        return problem
    elif len(set(map(replica_id, entry.pods)) - waiting) > 1:
        outlook = f"after {entry.service.node_wait_s} s, old replicas give way one at a time"
    else:
        outlook = "a service's last replica does not give up its own"
    return problem._replace(message=f"{problem.message.rstrip('. ')}; {outlook}")


def revision_status(
    manifest: Object, traffic_split: TrafficSplit, shares: dict[str, int]
) -> Object:
    """Under `components.predictor`. As in KServe, revisions go by their objects' names."""

    def named(revision: str) -> str:
        return revision and revision_name(manifest["metadata"]["name"], revision)

    history = traffic_split.history
    traffic = [
        {"revisionName": named(r), "percent": percent, "latestRevision": r == traffic_split.latest}
        for r, percent in shares.items()
    ]
    status = {
        "latestCreatedRevision": named(traffic_split.latest),
        "latestReadyRevision": named(history.canary or history.rolled_out),
        "latestRolledoutRevision": named(history.rolled_out),
        "traffic": traffic,
    }
    withdrawn = [named(revision) for revision in history.withdrawn]
    return status | ({"withdrawnRevisions": withdrawn} if withdrawn else {})


def _read_history(entry: ServiceSnapshot) -> RolloutHistory:
    stored = dig(entry.manifest, "status", "components", "predictor") or {}
    revisions = {d["metadata"]["name"]: revision_label(d) for d in entry.revisions}
    ready = stored.get("latestReadyRevision", "")
    rolled_out = stored.get("latestRolledoutRevision", ready)  # absent from an earlier release's
    return RolloutHistory(
        revisions.get(rolled_out, ""),
        revisions.get(ready, "") if ready != rolled_out else "",
        tuple(
            revisions[name] for name in stored.get("withdrawnRevisions", []) if name in revisions
        ),
    )
