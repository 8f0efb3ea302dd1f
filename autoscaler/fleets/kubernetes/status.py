"""An InferenceService's status, in KServe's terms."""

from typing import NamedTuple

from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem, condition
from manifests.names import predictor_name
from manifests.render.settings import Settings

INVALID_SPEC = "InvalidSpec"


class Facts(NamedTuple):
    revisions: Object  # their part of `components.predictor`
    desired: int = 0
    ready: int = 0
    ready_latest: int = 0
    stopped: bool = False
    problem: Problem | None = None
    blocked: bool = False  # the problem kept the latest manifest from becoming a Deployment
    closed: str = ""  # why no key lets a request in
    warnings: tuple[str, ...] = ()


def blocking_problem(manifest: Object) -> Problem | None:
    """What the leader last found, which is how a standby learns of it."""
    if dig(manifest, "status", "modelStatus", "transitionStatus") != INVALID_SPEC:
        return None
    found = condition(manifest, "LatestDeploymentReady")
    return Problem(found.get("reason", ""), found.get("message", ""))


def status_of(manifest: Object, facts: Facts, settings: Settings, now: str) -> Object:
    metadata, problem = manifest["metadata"], facts.problem
    host = f"{predictor_name(metadata['name'])}.{metadata['namespace']}"
    address = {"url": f"http://{host}.svc.{settings.cluster_domain}"}
    url = settings.external_url or address["url"]
    starting = Problem("Starting", "no replica is ready yet", transient=True)

    # A service that sleeps, or wakes from sleep, takes requests all the while.
    was_ready = condition(manifest, "PredictorReady").get("status") == "True"
    waking = (
        was_ready
        and dig(manifest, "status", "modelStatus", "states", "activeModelState") == "Standby"
    )
    asleep = not problem and (not facts.desired or waking)
    unready = None if facts.ready or asleep else problem or starting
    behind = problem or (None if facts.ready_latest or asleep else starting)
    if facts.stopped:
        unready = behind = Problem("Stopped", "the service is stopped")
    closed = Problem("NoUsableKeys", facts.closed) if facts.closed else None
    faults = {
        "IngressReady": closed,
        "LatestDeploymentReady": behind,
        "PredictorReady": unready,
        "Ready": closed or unready,
    }
    conditions = [
        _condition(manifest, kind, not fault, fault, now) for kind, fault in faults.items()
    ]
    conditions.append(_condition(manifest, "Stopped", facts.stopped, None, now))

    failed = problem and not problem.transient
    state = (
        "Loaded"
        if facts.ready
        else "FailedToLoad"
        if failed
        else "Standby"
        if asleep
        else "Loading"
    )
    transition = "BlockedByFailedLoad" if failed else "InProgress" if behind else "UpToDate"
    model: Object = {
        "transitionStatus": INVALID_SPEC if facts.blocked else transition,
        "states": {"activeModelState": state},
    }
    if problem:
        model["lastFailureInfo"] = {"reason": problem.reason, "message": problem.message}
    predictor = {"url": url, "address": address, **facts.revisions}
    return {
        "observedGeneration": metadata["generation"],
        "url": url,
        "address": address,
        "readyReplicas": facts.ready,
        "desiredReplicas": facts.desired,
        "conditions": conditions,
        "components": {"predictor": predictor},
        "modelStatus": model,
    } | ({"warnings": list(facts.warnings)} if facts.warnings else {})


def _condition(manifest: Object, kind: str, holds: bool, why: Problem | None, now: str) -> Object:
    before = condition(manifest, kind)
    since = before["lastTransitionTime"] if before.get("status") == str(holds) else now
    words = {"reason": why.reason, "message": why.message} if why else {}
    return {"type": kind, "status": str(holds), "lastTransitionTime": since, **words}
