"""A service's line-up in a cluster. Its history is kept in the object's status."""

from collections.abc import Sequence

from autoscaler.fleets.kubernetes.cache import Entry
from autoscaler.fleets.kubernetes.gangs import Rest
from autoscaler.fleets.kubernetes.replicas import (
    gpu_wait_s,
    replica_id,
    revision_label,
)
from autoscaler.replica_plan import Replica
from autoscaler.revisions import History, Lineup, line_up
from headrace_core.kube import pods
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem
from manifests.render.children import Record, fabric_warnings, revision_name
from manifests.spec import Service


def read_lineup(
    entry: Entry, latest: Object | None, replicas: Sequence[Replica], now_s: float
) -> Lineup:
    if not latest:
        return Lineup()
    # Not from the manifest, which may be an edit ahead: a rollback that also removes the
    # percentage would for a moment read as a promotion.
    record = Record.of(latest)
    percent = dig(record and record.manifest, "spec", "predictor", "canaryTrafficPercent")
    faulty = [
        revision_label(holder)
        for holder in entry.revisions
        if (problem := entry.problem_of(holder)) and not problem.waits_for_node
    ]
    return line_up(
        _read_history(entry),
        revision_label(latest),
        None if percent == 100 else percent,
        replicas,
        faulty,
        starved=bool(starved_replicas(entry, latest, now_s)),
    )


def starved_replicas(entry: Entry, holder: Object | None, now_s: float) -> set[str]:
    """Those that wait for GPUs, once one of them has given new nodes their time to come."""
    waits_s = {
        replica_id(pod): wait_s
        for pod in entry.pods_of(holder)
        if (wait_s := gpu_wait_s(pod, now_s)) is not None
    }
    rests = {g["metadata"]["name"]: rest for g in entry.gangs_of(holder) if (rest := Rest.of(g))}
    overdue = entry.service and waits_s and max(waits_s.values()) >= entry.service.node_wait_s
    gave_up = any(rest.problem and rest.problem.reason == "NoFreeGPUs" for rest in rests.values())
    return {*waits_s, *rests} if overdue or gave_up else set()


def warnings_of(service: Service, latest: Object | None) -> tuple[str, ...]:
    record = Record.of(latest) if latest and service.wants_fabric else None
    return service.warnings + (fabric_warnings(service, record.template) if record else ())


def rollout_problem(entry: Entry, lineup: Lineup) -> Problem | None:
    """The latest revision's fault, or else that of another which is meant to serve."""
    problems = (entry.problem_of(entry.holder(r)) for r in reversed(lineup.revisions))
    problem = next(filter(None, problems), None)
    if not problem or problem.reason != "NoFreeGPUs" or not entry.service:
        return problem
    old = [pod for pod in entry.pods if revision_label(pod) != lineup.latest]
    waiting = {replica_id(pod) for pod in entry.pods if not pods.has_begun(pod)}
    if lineup.canary:
        outlook = "during a split, no revision gives up its GPUs for another"
    elif not old:
        return problem
    elif len(set(map(replica_id, entry.pods)) - waiting) > 1:
        outlook = f"after {entry.service.node_wait_s} s, old replicas give way one at a time"
    else:
        outlook = "a service's last replica does not give up its own"
    return problem._replace(message=f"{problem.message.rstrip('. ')}; {outlook}")


def revision_status(manifest: Object, lineup: Lineup, shares: dict[str, int]) -> Object:
    """Under `components.predictor`. As in KServe, revisions go by their objects' names."""

    def named(revision: str) -> str:
        return revision and revision_name(manifest["metadata"]["name"], revision)

    history = lineup.history
    traffic = [
        {"revisionName": named(r), "percent": percent, "latestRevision": r == lineup.latest}
        for r, percent in shares.items()
    ]
    status = {
        "latestCreatedRevision": named(lineup.latest),
        "latestReadyRevision": named(history.canary or history.rolled_out),
        "latestRolledoutRevision": named(history.rolled_out),
        "traffic": traffic,
    }
    withdrawn = [named(revision) for revision in history.withdrawn]
    return status | ({"withdrawnRevisions": withdrawn} if withdrawn else {})


def _read_history(entry: Entry) -> History:
    stored = dig(entry.manifest, "status", "components", "predictor") or {}
    revisions = {d["metadata"]["name"]: revision_label(d) for d in entry.revisions}
    ready = stored.get("latestReadyRevision", "")
    rolled_out = stored.get("latestRolledoutRevision", ready)  # absent from an earlier release's
    return History(
        revisions.get(rolled_out, ""),
        revisions.get(ready, "") if ready != rolled_out else "",
        tuple(
            revisions[name] for name in stored.get("withdrawnRevisions", []) if name in revisions
        ),
    )
