"""Renders a service's status in KServe's shape, and reads back what is stored there.

The status also stores the rollout's history, and tells a standby what the leader has found.
Every kind has those fields, and adds its own.
"""

from contextlib import suppress
from typing import NamedTuple

from autoscaler.canary.progress import ROLLED_BACK_REASON, Progress
from autoscaler.fleets.interface import Prefetched
from autoscaler.fleets.kubernetes.replicas import revision_label
from autoscaler.fleets.kubernetes.snapshot import ServiceSnapshot
from autoscaler.policy.objective.learnt import Learnt
from autoscaler.pool.model import Nomination
from autoscaler.pool.service_grant import ServiceGrant
from autoscaler.revisions import RolloutHistory, TrafficSplit
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem, condition
from manifests.kinds.table import KINDS
from manifests.names import service_name
from manifests.render.children import revision_name
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec
from serve.protocol import StartTimes

GPUS_CONDITION = "GPUsAvailable"
_INVALID_SPEC = "InvalidSpec"
_STARTING = Problem("Starting", "no replica is ready yet", transient=True)
_STOPPED = Problem("Stopped", "the service is stopped")


class GpuStatus(NamedTuple):
    """Where a service stands in the pool."""

    held: int
    grant: ServiceGrant
    misfit: Problem | None  # why a replica could not start even on an empty cluster

    @property
    def problem(self) -> Problem | None:
        if self.misfit or not self.grant.waiting:
            return self.misfit
        return Problem("WaitingForGPUs", self.grant.wait_reason, transient=True)


class StatusInputs(NamedTuple):
    """What one reconcile has found, from which the status is rendered."""

    split: TrafficSplit
    traffic_shares: dict[str, int]  # a percentage for each revision
    desired: int
    ready: int
    ready_latest: int
    stopped: bool
    problem: Problem | None
    blocked: bool  # the problem kept the latest manifest from becoming a revision
    key_problem: str  # why no API key is accepted
    warnings: tuple[str, ...]
    learnt: Learnt | None
    gpus: GpuStatus | None  # None if it asks for none, or if GPUs are not shared
    pull_wait: str = ""  # why a replica's pull waits for its store
    last_start: StartTimes | None = None
    prefetched: Prefetched | None = None
    pending_edit: Problem | None = None  # why the latest manifest is not a revision just yet


def render_status(
    manifest: Object,
    service: ServiceSpec | None,
    inputs: StatusInputs,
    settings: Settings,
    now: str,
) -> Object:
    common = _common_status(manifest, inputs, settings, now)
    return KINDS[manifest["kind"]].status(manifest, service, common, settings.external_url, now)


def namesake_inputs(holder: Object) -> StatusInputs:
    """Returns the inputs for a manifest that is not served, since `holder` has its name."""
    message = (
        f"the {holder['kind']} {holder['metadata']['name']} has this name; rename or delete one"
    )
    return StatusInputs(
        split=TrafficSplit(),
        traffic_shares={},
        desired=0,
        ready=0,
        ready_latest=0,
        stopped=False,
        problem=Problem("NameTaken", message),
        blocked=True,
        key_problem="",
        warnings=(),
        learnt=None,
        gpus=None,
    )


def _common_status(manifest: Object, inputs: StatusInputs, settings: Settings, now: str) -> Object:
    metadata = manifest["metadata"]
    host = f"{service_name(manifest['kind'], metadata['name'])}.{metadata['namespace']}"
    address = {"url": f"http://{host}.svc.{settings.cluster_domain}"}
    url = settings.external_url or address["url"]

    standby = _is_standby(manifest, inputs)
    starting = inputs.pending_edit or _STARTING
    if inputs.pull_wait:
        starting = Problem("WaitingForStore", f"the pull waits: {inputs.pull_wait}", transient=True)
    unready = None if inputs.ready or standby else inputs.problem or starting
    latest_unready = inputs.problem or (None if inputs.ready_latest or standby else starting)
    rollback = _rollback(inputs.split)
    latest_unready = inputs.problem or inputs.pending_edit or rollback or latest_unready
    if inputs.stopped:
        unready = latest_unready = _STOPPED
    no_keys = Problem("NoUsableKeys", inputs.key_problem) if inputs.key_problem else None
    problems = {
        "IngressReady": no_keys,
        "LatestDeploymentReady": latest_unready,
        "PredictorReady": unready,
        "Ready": no_keys or unready,
    }
    if inputs.gpus:
        problems[GPUS_CONDITION] = inputs.gpus.problem
    conditions = [
        _condition(manifest, kind, not problem, problem, now) for kind, problem in problems.items()
    ]
    conditions.append(_condition(manifest, "Stopped", inputs.stopped, None, now))

    predictor = {"url": url, "address": address, **_revision_fields(manifest, inputs)}
    status = {
        "observedGeneration": metadata["generation"],
        "url": url,
        "address": address,
        "readyReplicas": inputs.ready,
        "desiredReplicas": inputs.desired,
        "conditions": conditions,
        "components": {"predictor": predictor},
        "modelStatus": _model_status(inputs, standby, up_to_date=not latest_unready),
    }
    if inputs.warnings:
        status["warnings"] = list(inputs.warnings)
    if inputs.pull_wait:  # a service that scales up is Ready meanwhile, so no condition says it
        status["pullWait"] = inputs.pull_wait
    # It is kept at zero replicas, where it says what the next start may cost.
    if last_start := _start_fields(inputs.last_start) or dig(manifest, "status", "lastStart"):
        status["lastStart"] = last_start
    if inputs.prefetched:
        status["prefetchedNodes"] = list(inputs.prefetched.nodes)
    if progress := inputs.split.history.progress:
        status["canary"] = progress.to_json()
    if inputs.learnt:
        status["learnt"] = inputs.learnt.to_json()
    if inputs.gpus:
        status["gpus"] = _gpu_fields(inputs.gpus)
    return status


def read_nominations(manifest: Object) -> dict[str, tuple[Nomination, ...]]:
    """Returns the places that are being freed for a service, by revision."""
    nominations: dict[str, tuple[Nomination, ...]] = {}
    with suppress(KeyError, TypeError):  # the allocator can do without them
        for stored in dig(manifest, "status", "gpus", "nominations") or []:
            nodes, victims = (tuple(map(str, stored[key])) for key in ("nodes", "victims"))
            earlier = nominations.get(stored["revision"], ())
            nominations[stored["revision"]] = (*earlier, Nomination(nodes, victims))
    return nominations


def read_learnt(manifest: Object) -> Learnt | None:
    """Returns what a leader has stored for the service's latency objective."""
    return Learnt.from_json(dig(manifest, "status", "learnt"))


def read_progress(manifest: Object) -> Progress | None:
    """Returns what a leader has stored of the service's canary."""
    return Progress.from_json(dig(manifest, "status", "canary"))


def read_blocking_problem(manifest: Object) -> Problem | None:
    """Returns why the leader could not turn the latest manifest into a revision, if so."""
    if dig(manifest, "status", "modelStatus", "transitionStatus") != _INVALID_SPEC:
        return None
    latest_ready = condition(manifest, "LatestDeploymentReady")
    return Problem(latest_ready.get("reason", ""), latest_ready.get("message", ""))


def read_rollout_history(snapshot: ServiceSnapshot) -> RolloutHistory:
    """Reads the rollout's history from the status, leaving out revisions that no longer exist."""
    stored = dig(snapshot.manifest, "status", "components", "predictor") or {}
    revisions = {o["metadata"]["name"]: revision_label(o) for o in snapshot.revision_objects}
    ready = stored.get("latestReadyRevision", "")
    rolled_out = stored.get("latestRolledoutRevision", ready)  # an earlier release did not write it
    withdrawn = stored.get("withdrawnRevisions", [])
    untried = stored.get("untriedRevision" if rolled_out else "latestCreatedRevision")
    return RolloutHistory(
        rolled_out=revisions.get(rolled_out, ""),
        canary=revisions.get(ready, "") if ready != rolled_out else "",
        withdrawn=tuple(revisions[name] for name in withdrawn if name in revisions),
        untried=revisions.get(untried, ""),
        progress=read_progress(snapshot.manifest),
    )


def _rollback(split: TrafficSplit) -> Problem | None:
    progress = split.history.progress
    return (
        Problem(ROLLED_BACK_REASON, progress.message) if progress and split.is_rolled_back else None
    )


def _is_standby(manifest: Object, inputs: StatusInputs) -> bool:
    """Returns whether the service is at zero or scaling up from it, which KServe calls Standby.

    It accepts requests all the while, and so stays Ready.
    """
    if inputs.problem or (inputs.pending_edit and not inputs.split.latest):
        return False
    was_ready = condition(manifest, "PredictorReady").get("status") == "True"
    was_standby = dig(manifest, "status", "modelStatus", "states", "activeModelState") == "Standby"
    return not inputs.desired or (was_ready and was_standby)


def _model_status(inputs: StatusInputs, standby: bool, up_to_date: bool) -> Object:
    problem = inputs.problem
    failed = problem is not None and not problem.transient
    if inputs.ready:
        state = "Loaded"
    elif failed:
        state = "FailedToLoad"
    elif standby:
        state = "Standby"
    else:
        state = "Loading"
    rollback = _rollback(inputs.split)
    if inputs.blocked:
        transition = _INVALID_SPEC
    elif failed or rollback:
        transition = "BlockedByFailedLoad"
    elif up_to_date:
        transition = "UpToDate"
    else:
        transition = "InProgress"
    status: Object = {"transitionStatus": transition, "states": {"activeModelState": state}}
    if problem := problem or rollback:
        status["lastFailureInfo"] = {"reason": problem.reason, "message": problem.message}
    return status


def _revision_fields(manifest: Object, inputs: StatusInputs) -> Object:
    """Returns the revisions' part of `components.predictor`, by object name as in KServe."""

    def object_name(revision: str) -> str:
        return (
            revision_name(manifest["metadata"]["name"], revision, manifest["kind"])
            if revision
            else ""
        )

    latest, history = inputs.split.latest, inputs.split.history
    fields: Object = {
        "latestCreatedRevision": object_name(latest),
        "latestReadyRevision": object_name(history.canary or history.rolled_out),
        "latestRolledoutRevision": object_name(history.rolled_out),
        "traffic": [
            {"revisionName": object_name(r), "percent": percent, "latestRevision": r == latest}
            for r, percent in inputs.traffic_shares.items()
        ],
    }
    if history.rolled_out and history.untried:
        fields["untriedRevision"] = object_name(history.untried)
    if history.withdrawn:
        fields["withdrawnRevisions"] = [object_name(revision) for revision in history.withdrawn]
    return fields


def _start_fields(times: StartTimes | None) -> Object:
    if not times:
        return {}
    return {
        "waitingSeconds": round(times.waiting_s),
        "imageSeconds": round(times.image_s),
        "pullSeconds": round(times.pull_s),
        "loadSeconds": round(times.load_s),
        "warmUpSeconds": round(times.warm_up_s),
    }


def _gpu_fields(gpus: GpuStatus) -> Object:
    """Returns `status.gpus`. Its nominations let a new leader finish a hand-over."""
    fields: Object = {"version": 1, "held": gpus.held, "waitingReplicas": gpus.grant.waiting}
    nominations = [
        {"revision": revision, "nodes": list(nomination.nodes), "victims": list(nomination.victims)}
        for revision, grant in gpus.grant.revisions.items()
        for nomination in grant.nominations
        if nomination.victims
    ]
    return fields | {"nominations": nominations} if nominations else fields


def _condition(
    manifest: Object, kind: str, is_true: bool, problem: Problem | None, now: str
) -> Object:
    previous = condition(manifest, kind)
    since = previous["lastTransitionTime"] if previous.get("status") == str(is_true) else now
    rendered = {"type": kind, "status": str(is_true), "lastTransitionTime": since}
    if problem:
        rendered |= {"reason": problem.reason, "message": problem.message}
    return rendered
