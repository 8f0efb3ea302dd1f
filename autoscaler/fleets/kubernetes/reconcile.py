"""Reconciles one service: brings its objects to what its manifest and its decision ask for."""

import asyncio
import time
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.kubernetes.cache import ClusterCache, ServiceSnapshot, has_gangs
from autoscaler.fleets.kubernetes.gangs import scale_gangs
from autoscaler.fleets.kubernetes.replicas import replica_id, requests_gpus, revision_label
from autoscaler.fleets.kubernetes.state import (
    read_split,
    rollout_problem,
    service_warnings,
    unschedulable_replicas,
)
from autoscaler.fleets.kubernetes.status import StatusInputs, render_status
from autoscaler.fleets.kubernetes.writer import NameTaken, Writer, timestamp
from autoscaler.jitter import next_due_s
from autoscaler.policy.decision import Decision
from autoscaler.replica_plan import ReplicaInfo, plan_replicas, plan_revisions
from autoscaler.revisions import ServiceDecision, TrafficSplit
from autoscaler.routes import replica_token, traffic_shares
from headrace_core.kube.client import NODES, SECRETS, KubeClient, KubeError, Resource
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem, has_running_container
from manifests.render import children
from manifests.render.children import RevisionRecord
from manifests.render.credentials import Credentials, MissingSecret, resolve_credentials
from manifests.render.pod import PodContext
from manifests.spec import ServiceSpec
from serve.protocol import token_digest

# Secrets are read by name and not watched, so that the autoscaler needs no right to list them.
# The resync is what notices that a service's storage credentials have changed.
RESYNC_EVERY_S = 60
_LIST_NODES_EVERY_S = 30
_RECHECK_PROBLEM_S = 3
_CREDENTIAL_KINDS = {"Secret": SECRETS, "ServiceAccount": Resource("v1", "serviceaccounts")}


class _CachedCredentials(NamedTuple):
    service: ServiceSpec
    read_at_s: float
    credentials: Credentials


class _BlockedEdit(NamedTuple):
    """A manifest that could not be turned into a revision, and when to try it again."""

    service: ServiceSpec
    retry_at_s: float
    problem: Problem


class Reconciler:
    """Reconciles one service. It is level-triggered: each call starts from what is there."""

    def __init__(self, api: KubeClient, cache: ClusterCache, writer: Writer, token: str) -> None:
        self._api, self._cache, self._writer, self._token = api, cache, writer, token
        self._clock = asyncio.get_running_loop()
        self._cached_credentials: _CachedCredentials | None = None
        self._blocked: _BlockedEdit | None = None
        self._nodes: list[Object] = []
        self._list_nodes_at_s = 0.0
        self._last_count: int | None = None  # what the previous reconcile scaled the service to
        # The revision that an old replica was last preempted for, and how many it had ready then.
        self._last_preemption: tuple[str, int] | None = None

    async def reconcile(
        self, snapshot: ServiceSnapshot, state: ServiceState | None, decision: ServiceDecision
    ) -> None:
        """Ensures the latest revision, writes the status, and scales. Raises `KubeError`.

        `state` is None if no manifest of the service has ever been accepted.
        """
        latest, blocker = await self._ensure_children(snapshot, decision.total.replicas)
        # While an edit is blocked, the revision before it goes on serving and scaling.
        latest = latest or snapshot.latest
        service, replicas = snapshot.service, state.replicas if state else ()
        split = read_split(snapshot, latest, replicas, time.time())
        warnings = service_warnings(service, latest) if service else ()
        inputs = StatusInputs(
            split=split,
            traffic_shares=traffic_shares(replace(state, traffic_split=split)) if state else {},
            desired=decision.total.replicas,
            ready=sum(replica.ready for replica in replicas),
            ready_latest=sum(r.ready and r.revision == split.latest for r in replicas),
            stopped=bool(service and service.stopped),
            problem=blocker or rollout_problem(snapshot, split),
            blocked=blocker is not None,
            key_problem=state.access.problem if state else "",
            warnings=warnings + state.objective_warnings if state else warnings,
            learnt=state.learnt if state else None,
        )
        # The status comes first: it holds the rollout's history, which must survive a crash below.
        await self._write_status(snapshot.manifest, inputs)
        if latest:
            await self._scale(snapshot, latest, split, replicas, decision)
            await self._delete_unused_revisions(snapshot, split)
            await self._record_resize(snapshot, decision.total)

    async def _ensure_children(
        self, snapshot: ServiceSnapshot, wanted: int
    ) -> tuple[Object | None, Problem | None]:
        """Applies the manifest's children. Returns its revision object, or what prevents one."""
        service, manifest, blocked = snapshot.service, snapshot.manifest, self._blocked
        if snapshot.rejection or not service:
            return None, snapshot.rejection
        if blocked and blocked.service == service and self._clock.time() < blocked.retry_at_s:
            return None, blocked.problem
        try:
            for child in children.shared_children(manifest, self._cache.settings):
                await self._writer.ensure(child, manifest)
            return await self._ensure_revision(snapshot, service, wanted), None
        except MissingSecret as error:
            problem = Problem("MissingSecret", str(error))
        except NameTaken as error:
            problem = Problem("NameTaken", str(error))
        except KubeError as error:
            # A field of the wrong type makes server-side apply answer 500.
            if error.status not in (400, 403, 422) and "typed patch" not in str(error):
                raise
            problem = Problem("InvalidPredictorSpec", f"the cluster refused it: {error}")
        self._blocked = _BlockedEdit(service, self._clock.time() + _RECHECK_PROBLEM_S, problem)
        return None, problem

    async def _ensure_revision(
        self, snapshot: ServiceSnapshot, service: ServiceSpec, wanted: int
    ) -> Object:
        """Applies the revision object of the present manifest and credentials, and returns it."""
        manifest = snapshot.manifest
        digest = token_digest(replica_token(self._token, service.key))
        credentials = await self._credentials(snapshot, service)
        context = PodContext(self._cache.settings, credentials, digest)
        revision = children.revision_of(service, context)
        live = snapshot.revision_object(revision)
        # A revision keeps the template that it was made with for as long as a pod runs on it.
        in_use = any(map(has_running_container, snapshot.pods_of(live)))
        stored = RevisionRecord.from_object(live) if live and in_use else None
        if stored:
            template = stored.template
        else:
            if service.wants_fabric:
                context = replace(context, nodes=await self._list_nodes())
            template = children.pod_template(manifest, service, context)
        record = RevisionRecord.new(manifest, service, template)
        child = children.revision_object(manifest, revision, record)
        # A new Deployment has one replica, which must not start if none is wanted.
        if not live and not wanted and not has_gangs(child):
            paused = child | {"spec": child["spec"] | {"paused": True}}
            await self._writer.scale(await self._writer.ensure(paused, manifest), 0)
        return await self._writer.ensure(child, manifest)

    async def _credentials(self, snapshot: ServiceSnapshot, service: ServiceSpec) -> Credentials:
        """Returns the storage credentials, read again at each resync and sooner after a failure."""
        cached, now_s = self._cached_credentials, self._clock.time()
        if cached and cached.service == service:
            if dig(snapshot.manifest, "status", "modelStatus", "lastFailureInfo"):
                expires_s = cached.read_at_s + _RECHECK_PROBLEM_S
            else:
                expires_s = next_due_s(snapshot.key, RESYNC_EVERY_S, cached.read_at_s)
            if now_s < expires_s:
                return cached.credentials
        lookup = partial(self._get_by_name, service.namespace)
        credentials = await resolve_credentials(service, self._cache.settings, lookup)
        self._cached_credentials = _CachedCredentials(service, now_s, credentials)
        return credentials

    async def _get_by_name(self, namespace: str, kind: str, name: str) -> Object | None:
        # The name is a tenant's, and must not lead the request to some other path.
        if not name or not name.strip(".") or set(name) & set("/%?#"):
            return None
        return await self._api.get(_CREDENTIAL_KINDS[kind].path(namespace, name))

    async def _list_nodes(self) -> list[Object]:
        """Returns the nodes' labels and resources, from which a pod's fabric is chosen."""
        if self._clock.time() >= self._list_nodes_at_s:
            listing = await self._api.request("GET", NODES.path(), resourceVersion="0")
            self._nodes = [
                {
                    "metadata": {"labels": dig(node, "metadata", "labels")},
                    "status": {"allocatable": dig(node, "status", "allocatable")},
                }
                for node in listing["items"]
            ]
            self._list_nodes_at_s = self._clock.time() + _LIST_NODES_EVERY_S
        return self._nodes

    async def _write_status(self, manifest: Object, inputs: StatusInputs) -> None:
        """Writes the status, and records an event for a problem that it did not show before."""
        previous_reason = dig(manifest, "status", "modelStatus", "lastFailureInfo", "reason")
        status = render_status(manifest, inputs, self._cache.settings, timestamp())
        await self._writer.set_status(manifest, status)
        problem = inputs.problem
        if problem and problem.reason != previous_reason:
            await self._writer.record_event(manifest, "Warning", problem.reason, problem.message)

    async def _scale(
        self,
        snapshot: ServiceSnapshot,
        latest: Object,
        split: TrafficSplit,
        replicas: Sequence[ReplicaInfo],
        decision: ServiceDecision,
    ) -> None:
        """Sets each revision's count. A replaced one shrinks as its successor becomes ready."""
        sizes = split.sizes(decision)
        plans = plan_revisions(replicas, sizes, free_slots=sizes)
        drain = {replica.id for plan in plans.values() for replica in plan.drain}
        if not drain and split.stable == split.latest:
            drain = await self._preempt_old_replica(snapshot, latest, replicas, sizes[split.latest])
        await self._set_replica_count(snapshot, latest, sizes[split.latest], drain)
        for revision_object in snapshot.revision_objects:
            revision = revision_label(revision_object)
            if revision == split.latest:
                continue
            remaining = sum(
                replica.revision == revision and not replica.draining and replica.id not in drain
                for replica in replicas
            )
            count = sizes.get(revision, min(remaining, snapshot.replica_count(revision_object)))
            await self._set_replica_count(snapshot, revision_object, count, drain)

    async def _set_replica_count(
        self, snapshot: ServiceSnapshot, revision_object: Object, count: int, drain: Set[str]
    ) -> None:
        """Scales one revision. If it shrinks, the replicas in `drain` are the ones to go."""
        if has_gangs(revision_object):
            await scale_gangs(self._api, self._writer, snapshot, revision_object, count, drain)
            return
        if count < snapshot.replica_count(revision_object):
            for pod in snapshot.pods_of(revision_object):
                cost = -1 if pod["metadata"]["name"] in drain else 0
                await self._writer.set_deletion_cost(pod, cost)
        await self._writer.scale(revision_object, count)

    async def _preempt_old_replica(
        self,
        snapshot: ServiceSnapshot,
        latest: Object,
        replicas: Sequence[ReplicaInfo],
        wanted: int,
    ) -> set[str]:
        """Picks an old replica to drain, if a pod of the rollout has waited too long for GPUs."""
        revision = revision_label(latest)
        unschedulable = unschedulable_replicas(snapshot, latest, time.time())
        progress = revision, sum(r.ready and r.revision == revision for r in replicas)
        # Without progress, the GPUs freed last time went to somebody else, and so would the next.
        if not unschedulable or progress == self._last_preemption:
            return set()
        scheduled = [replica for replica in replicas if replica.id not in unschedulable]
        plan = plan_replicas(scheduled, revision, wanted, free_slots=0)
        with_gpus = {replica_id(pod) for pod in snapshot.pods if requests_gpus(pod)}
        preempted = {replica.id for replica in plan.drain} & with_gpus
        for name in preempted:
            self._last_preemption = progress
            message = f"no node with free GPUs has come, so {name} is drained to free its GPUs"
            await self._writer.record_event(snapshot.manifest, "Normal", "GaveWay", message)
        return preempted

    async def _delete_unused_revisions(
        self, snapshot: ServiceSnapshot, split: TrafficSplit
    ) -> None:
        needed = split.latest, split.history.rolled_out, split.history.canary
        for revision_object in snapshot.revision_objects:
            in_use = snapshot.replica_count(revision_object) or snapshot.pods_of(revision_object)
            if not in_use and revision_label(revision_object) not in needed:
                kind = "Service" if has_gangs(revision_object) else "Deployment"
                await self._writer.delete(kind, revision_object)

    async def _record_resize(self, snapshot: ServiceSnapshot, decision: Decision) -> None:
        """Records an event, with the decision's reason, if the replica count has changed."""
        previous, self._last_count = self._last_count, decision.replicas
        if previous is None:
            previous = max(map(snapshot.replica_count, snapshot.revision_objects), default=0)
        if decision.replicas != previous:
            reason = "ScaledUp" if decision.replicas > previous else "ScaledDown"
            message = f"{previous} -> {decision.replicas} replicas: {decision.reason}"
            await self._writer.record_event(snapshot.manifest, "Normal", reason, message)
