"""Reads the gangs of a service whose replicas span nodes, and plans their placement.

Each is a StatefulSet. One that must hold no GPUs for now rests: it has no pods, and says why.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoscaler.fleets.kubernetes.replicas import (
    age_s,
    revision_label,
)
from autoscaler.replica_plan import ReplicaInfo
from headrace_core.kube import pods
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem
from manifests.render.gang import ORDINAL_LABEL
from serve.protocol import Phase, ReplicaStatus

SUSPENSION_ANNOTATION = "headrace.dev/rest"


class Suspension(NamedTuple):
    """Without a problem, it only waits for its turn."""

    problem: Problem | None = None
    until_s: float = 0

    @classmethod
    def of(cls, stateful_set: Object) -> "Suspension | None":
        if not (text := dig(stateful_set, "metadata", "annotations", SUSPENSION_ANNOTATION)):
            return None
        try:
            stored = json.loads(text)
            return cls(stored["problem"] and Problem(*stored["problem"]), float(stored["until_s"]))
        except (TypeError, ValueError, KeyError):
            return cls()

    def to_text(self) -> str:
        return json.dumps({"version": 1, **self._asdict()})


@dataclass(frozen=True)
class GangState:
    name: str
    size: int
    rest: Suspension | None
    pods: Sequence[Object] = ()

    @property
    def placed(self) -> list[Object]:
        return [pod for pod in self.pods if pod["spec"].get("nodeName")]


def plan_placement(
    gangs: Sequence[GangState], now_s: float, wait_s: float, freed: bool
) -> dict[str, Suspension | None]:
    """Each gang's rest, or None if it is to run. One that is left out is to be made afresh.

    Gangs are placed one at a time, or each might take a part of the room that one needs.
    `freed` says that the service is giving up other GPUs, so that a rest has no more point.
    """
    gangs = [
        replace(gang, rest=gang.rest or _rest_if_partial(gang, now_s, wait_s)) for gang in gangs
    ]
    keep = {gang.name: gang.rest for gang in gangs if _stuck_s(gang, now_s) < wait_s}
    failed = {name: rest for name, rest in keep.items() if rest and rest.problem}
    if failed:
        over = [name for name, rest in failed.items() if freed or now_s >= rest.until_s]
        return {name: rest for name, rest in keep.items() if name not in over}
    placing = any(not gang.rest and len(gang.placed) < gang.size for gang in gangs)
    if not placing and (turn := next((name for name, rest in keep.items() if rest), None)):
        keep[turn] = None
    return keep


def _rest_if_partial(gang: GangState, now_s: float, wait_s: float) -> Suspension | None:
    """One that holds nothing may wait for ever, which is how a node autoscaler learns of it."""
    problem = next((p for p in map(pods.pod_problem, gang.pods) if p and p.waits_for_node), None)
    if not problem or not gang.placed or now_s - max(map(pods.scheduled_at_s, gang.pods)) < wait_s:
        return None
    message = (
        f"only {len(gang.placed)} of a gang's {gang.size} pods found a node, so it gave its GPUs "
        f"back and tries again after {wait_s:g} s; {problem.message}"
    )
    return Suspension(problem._replace(message=message), now_s + wait_s)


def _stuck_s(gang: GangState, now_s: float) -> float:
    """A StatefulSet never replaces a pod whose node has died: that pod never finishes stopping."""
    return max((pods.past_grace_period_s(pod, now_s) for pod in gang.pods), default=0)


def as_replica(
    name: str,
    stateful_set: Object | None,
    ranks: Sequence[tuple[Object, ReplicaInfo]],
    now_s: float,
) -> ReplicaInfo:
    """Ready only when whole. Without its StatefulSet, it is on its way out."""
    leader = next(
        (r for pod, r in ranks if pod["metadata"]["labels"].get(ORDINAL_LABEL) == "0"), None
    )
    phases = [rank.status.phase for _, rank in ranks]
    status = leader.status if leader else ReplicaStatus()
    phase: Phase = status.phase
    if not stateful_set:
        phase = "draining"
    elif Suspension.of(stateful_set):
        phase = "pending"
    elif "failed" in phases:
        phase = "failed"
    elif phase == "ready" and phases.count("ready") < stateful_set["spec"]["replicas"]:
        phase = "draining" if "draining" in phases else "loading"
    owner = stateful_set or ranks[0][0]
    start_s = max((rank.start_s for _, rank in ranks), default=age_s(owner, now_s))
    status = status.model_copy(update={"phase": phase})
    return ReplicaInfo(name, revision_label(owner), leader.url if leader else "", status, start_s)
