"""Holds a new revision back until a pod without GPUs has listed its model.

Only a mistake that the listing shows keeps it back. If the pod cannot run, or cannot ask the store,
the revision is created all the same: a replica may have a node's rights or a cached copy.
"""

import asyncio
import os
from collections.abc import Sequence

from autoscaler.fleets.interface import MAX_CAUSE_CHARS
from autoscaler.fleets.kubernetes.replicas import revision_label
from autoscaler.fleets.kubernetes.snapshot import ServiceSnapshot
from autoscaler.fleets.kubernetes.writer import NameTaken, Writer
from headrace_core.kube.client import KubeError
from headrace_core.kube.objects import Object
from headrace_core.kube.pods import Problem, container_statuses, diagnose, last_termination
from manifests.names import LISTING_CHECK_VARIABLE, MODEL_CONTAINER

PATIENCE_S = 60
_LISTING = Problem("ListingModel", "a pod without GPUs lists the model's files", transient=True)


class HeldBack(Exception):
    """A revision may not be created yet. The problem is transient while its check runs."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class ListingCheck:
    """Runs the check of one service's next revision, and deletes it once it has served."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._revision = ""  # the last whose check was begun
        self._deadline_s = 0.0  # for its result
        self._passed = ""  # a revision that the cluster then refuses is not checked again and again

    async def require_passed(self, snapshot: ServiceSnapshot, deployment: Object | None) -> None:
        """Raises `HeldBack` until the check with this Deployment, if there is one, has passed."""
        problem = await self._run(snapshot, deployment) if deployment else None
        if not deployment:
            self._revision = self._passed = ""
        for live in snapshot.listing_checks.deployments:
            if not problem or revision_label(live) != self._revision:
                await self._writer.delete("Deployment", live)
        if problem:
            raise HeldBack(problem)

    async def _run(self, snapshot: ServiceSnapshot, deployment: Object) -> Problem | None:
        revision, now_s = revision_label(deployment), asyncio.get_running_loop().time()
        if revision != self._revision:
            self._revision, self._deadline_s = revision, now_s + PATIENCE_S
        if revision == self._passed:
            return None
        try:
            live = await self._writer.ensure(deployment, snapshot.manifest)
        except (KubeError, NameTaken):
            return None
        pods = [pod for pod in snapshot.listing_checks.pods if revision_label(pod) == revision]
        problem = read_result(live, pods)
        if problem and not problem.transient:
            self._deadline_s = now_s + PATIENCE_S  # for a pod that takes this one's place
        if problem and now_s < self._deadline_s:
            return problem
        self._passed = revision
        return None


def read_result(deployment: Object, pods: Sequence[Object]) -> Problem | None:
    """Returns the mistake that a check has found, or that it still runs, or else None."""
    ends = [
        end
        for pod in pods
        if "deletionTimestamp" not in pod["metadata"]
        for container in container_statuses(pod)
        if container["name"] == MODEL_CONTAINER and (end := last_termination(container))
    ]
    for end in ends:
        if end["exitCode"] == os.EX_DATAERR:
            mistake = end.get("message", "").strip()[:MAX_CAUSE_CHARS]
            hint = f"no replica is started for it, unless {LISTING_CHECK_VARIABLE} is false"
            return Problem("InvalidModel", f"{mistake} ({hint})")
    return None if ends or diagnose(deployment, pods) else _LISTING
