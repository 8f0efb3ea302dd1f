"""Holds a new revision back until a pod without GPUs has listed its model.

Only a mistake that the listing shows keeps it back. If the pod cannot run, or cannot ask the store,
the revision is created all the same: a replica may have a node's rights or a cached copy.
"""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass

from autoscaler.fleets.interface import MAX_CAUSE_CHARS
from autoscaler.fleets.kubernetes.replicas import revision_label
from autoscaler.fleets.kubernetes.snapshot import ServiceSnapshot
from autoscaler.fleets.kubernetes.status import read_blocking_problem
from autoscaler.fleets.kubernetes.writer import NameTaken, Writer
from headrace_core.kube.client import KubeError
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import (
    Problem,
    container_statuses,
    diagnose,
    has_ended,
    last_termination,
)
from manifests.names import LISTING_CHECK_VARIABLE, MODEL_CONTAINER

PATIENCE_S = 60
_INVALID_MODEL = "InvalidModel"
_LISTING = Problem("ListingModel", "a pod without GPUs lists the model's files", transient=True)


class HeldBack(Exception):
    """A revision may not be created yet. The problem is transient while its check runs."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


@dataclass
class _Run:
    """The check of one revision."""

    revision: str
    deadline_s: float
    # Once it is None it stays so, or a revision that the cluster refuses would be checked anew.
    problem: Problem | None


class ListingCheck:
    """Runs the check of one service's next revision, and deletes it once it has served."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._run: _Run | None = None

    async def require_passed(self, snapshot: ServiceSnapshot, deployment: Object | None) -> None:
        """Raises `HeldBack` until the check with this Deployment, if there is one, has passed."""
        running = ""  # the revision whose check goes on
        if deployment and not (snapshot.service and snapshot.service.stopped):
            problem = await self._follow(snapshot, deployment)
            running = revision_label(deployment) if problem else ""
        else:
            self._run, problem = None, _LISTING if deployment else None
        for live in snapshot.listing_checks.deployments:
            if revision_label(live) != running:
                await self._writer.delete("Deployment", live)
        if problem:
            raise HeldBack(problem)

    async def _follow(self, snapshot: ServiceSnapshot, deployment: Object) -> Problem | None:
        revision, now_s = revision_label(deployment), asyncio.get_running_loop().time()
        if not self._run or self._run.revision != revision:
            self._run = _Run(revision, now_s + PATIENCE_S, _known_problem(snapshot, revision))
        run = self._run
        if not run.problem:
            return None
        live = await self._apply(deployment, snapshot.manifest)
        pods = [
            pod
            for pod in snapshot.listing_checks.pods
            if revision_label(pod) == revision
            and not has_ended(pod)
            and "deletionTimestamp" not in pod["metadata"]
        ]
        is_hopeless = not live or now_s >= run.deadline_s or bool(diagnose(live, pods))
        run.problem = _next_problem(run.problem, pods, is_hopeless)
        return run.problem

    async def _apply(self, deployment: Object, owner: Object) -> Object | None:
        """Returns the live Deployment, or None if the cluster does not take it."""
        try:
            return await self._writer.ensure(deployment, owner)
        except NameTaken:
            return None
        except KubeError as error:
            if error.is_refusal:
                return None
            raise


def _known_problem(snapshot: ServiceSnapshot, revision: str) -> Problem:
    """Returns the mistake that an earlier leader's check of this revision found, or `_LISTING`."""
    manifest = snapshot.manifest
    if dig(manifest, "status", "observedGeneration") != dig(manifest, "metadata", "generation"):
        return _LISTING  # the status is of the manifest before an edit
    stored = read_blocking_problem(manifest)
    was_checked = revision in map(revision_label, snapshot.listing_checks.deployments)
    return stored if was_checked and stored and stored.reason == _INVALID_MODEL else _LISTING


def _next_problem(problem: Problem, pods: Sequence[Object], is_hopeless: bool) -> Problem | None:
    """Returns what holds a revision back now. Only a check that passes undoes a known mistake."""
    ends = {
        end["exitCode"]: end
        for pod in pods
        for container in container_statuses(pod)
        if container["name"] == MODEL_CONTAINER and (end := last_termination(container))
    }
    if failed := ends.get(os.EX_DATAERR):
        mistake = failed.get("message", "").strip()[:MAX_CAUSE_CHARS]
        hint = f"no replica is started for it, unless {LISTING_CHECK_VARIABLE} is false"
        return Problem(_INVALID_MODEL, f"{mistake} ({hint})")
    if os.EX_OK in ends or (problem.transient and (ends or is_hopeless)):
        return None
    return problem
