"""Reconciles one service: brings its objects to what its manifest and its decision ask for."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from autoscaler.canary.progress import Progress
from autoscaler.fleets.interface import Access, ServiceState
from autoscaler.fleets.kubernetes.cache import ClusterCache, owner_key
from autoscaler.fleets.kubernetes.gpus.shapes import ClusterGpus
from autoscaler.fleets.kubernetes.listing_check import HeldBack, ListingCheck
from autoscaler.fleets.kubernetes.old_images import old_image_warnings
from autoscaler.fleets.kubernetes.prefetch import ensure_prefetch
from autoscaler.fleets.kubernetes.replicas import revision_label
from autoscaler.fleets.kubernetes.resize import Resizer
from autoscaler.fleets.kubernetes.snapshot import ServiceSnapshot, has_gangs, is_child
from autoscaler.fleets.kubernetes.state import (
    read_split,
    rollout_problem,
    service_warnings,
)
from autoscaler.fleets.kubernetes.status import (
    GPUS_CONDITION,
    GpuStatus,
    StatusInputs,
    namesake_inputs,
    read_progress,
    render_status,
)
from autoscaler.fleets.kubernetes.writer import NameTaken, Writer, timestamp
from autoscaler.jitter import next_due_s
from autoscaler.pool.service_grant import ServiceGrant
from autoscaler.revisions import ServiceDecision, TrafficSplit
from autoscaler.routes import replica_token, traffic_shares
from headrace_core.kube.client import SECRETS, KubeClient, KubeError, Resource
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem, condition, has_running_container
from manifests.render import children
from manifests.render.children import RevisionRecord
from manifests.render.credentials import Credentials, MissingSecret, resolve_credentials
from manifests.render.pod import PodContext
from manifests.spec import ServiceSpec
from serve.protocol import token_digest

# Secrets are read by name and not watched, so that the autoscaler needs no right to list them.
# The resync is what notices that a service's storage credentials have changed.
RESYNC_EVERY_S = 60
_RECHECK_PROBLEM_S = 3
_CREDENTIAL_KINDS = {"Secret": SECRETS, "ServiceAccount": Resource("v1", "serviceaccounts")}


class ProgressUpdate(NamedTuple):
    """A canary's new progress, and the one that it follows from."""

    previous: Progress | None
    progress: Progress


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

    def __init__(
        self, api: KubeClient, cache: ClusterCache, gpus: ClusterGpus, writer: Writer, token: str
    ) -> None:
        self._api, self._cache, self._writer, self._token = api, cache, writer, token
        self._clock = asyncio.get_running_loop()
        self._cached_credentials: _CachedCredentials | None = None
        self._blocked: _BlockedEdit | None = None
        self._gpus, self._resizer = gpus, Resizer(api, gpus, writer)
        self._listing_check = ListingCheck(writer)

    async def reconcile(
        self,
        snapshot: ServiceSnapshot,
        state: ServiceState | None,
        decision: ServiceDecision,
        grant: ServiceGrant,
        update: ProgressUpdate | None = None,
    ) -> None:
        """Ensures the latest revision, writes the status, and scales. Raises `KubeError`.

        `state` is None if no manifest of the service has ever been accepted.
        """
        latest, obstacle = await self._ensure_children(snapshot, decision.total.replicas)
        blocker = None if obstacle and obstacle.transient else obstacle
        # While an edit is blocked, the revision before it goes on serving and scaling.
        latest = latest or snapshot.latest
        service, replicas = snapshot.service, state.replicas if state else ()
        split = read_split(snapshot, latest, replicas, time.time())
        if update and update.previous == split.history.progress:
            split = read_split(snapshot, latest, replicas, time.time(), update.progress)
        warnings = service_warnings(service, latest) + split.warnings if service else ()
        if service:
            warnings += old_image_warnings(service, snapshot.pods, self._cache.settings)
        if service and service.http_route and not self._cache.http_routes.is_served:
            warnings += ("router.route makes no HTTPRoute: this cluster has no Gateway API",)
        if service and (service.stopped or not obstacle):
            warnings += await self._ensure_prefetch(snapshot, service)
        if state and state.prefetched:
            warnings += state.prefetched.warnings
        access = state.access if state else Access()
        if access.keys and access.problem:
            warnings += (access.problem,)
        pool_problem, pool_warnings = self._gpus.diagnose(snapshot, latest)
        gpus = None
        if state and latest and self._gpus.is_pooled(snapshot, latest):
            gpus = GpuStatus(state.gpus, grant, self._gpus.misfit(snapshot, latest))
        inputs = StatusInputs(
            split=split,
            traffic_shares=traffic_shares(replace(state, traffic_split=split)) if state else {},
            desired=decision.total.replicas,
            ready=sum(replica.ready for replica in replicas),
            ready_latest=sum(r.ready and r.revision == split.latest for r in replicas),
            stopped=bool(service and service.stopped),
            problem=blocker or rollout_problem(snapshot, split, time.time()) or pool_problem,
            blocked=blocker is not None,
            key_problem="" if access.keys else access.problem,
            warnings=warnings + pool_warnings + (state.objective_warnings if state else ()),
            gpus=gpus,
            learnt=state.learnt if state else None,
            pull_wait=state.pull_wait if state else "",
            prefetched=state.prefetched if state else None,
            last_start=state.last_start if state else None,
            pending_edit=None if blocker else obstacle,
        )
        # The status comes first: it holds the rollout's history, which must survive a crash below.
        await self._write_status(snapshot.manifest, service, inputs)
        if latest:
            await self._resizer.resize(snapshot, latest, split, replicas, decision, grant)
            await self._delete_unused_revisions(snapshot, split)
        for namesake in snapshot.namesakes:
            await self._write_status(namesake, None, namesake_inputs(snapshot.manifest))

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
            await self._ensure_http_route(manifest, service)
            return await self._ensure_revision(snapshot, service, wanted), None
        except HeldBack as held:
            return None, held.problem
        except MissingSecret as error:
            problem = Problem("MissingSecret", str(error))
        except NameTaken as error:
            problem = Problem("NameTaken", str(error))
        except KubeError as error:
            if not error.is_refusal:
                raise
            problem = Problem("InvalidPredictorSpec", f"the cluster refused it: {error}")
        self._blocked = _BlockedEdit(service, self._clock.time() + _RECHECK_PROBLEM_S, problem)
        return None, problem

    async def _ensure_http_route(self, manifest: Object, service: ServiceSpec) -> None:
        """Applies the HTTPRoute that a service asks for, or deletes the one that it had."""
        informer = self._cache.http_routes
        if not (route := children.http_route(manifest, service)):
            for former in informer.of(owner_key(service.namespace, service.name)):
                if is_child(former, manifest):
                    await self._writer.delete("HTTPRoute", former)
        elif informer.is_served:
            await self._writer.grant_reference(service.namespace)
            await self._writer.ensure(route, manifest)

    async def _ensure_revision(
        self, snapshot: ServiceSnapshot, service: ServiceSpec, wanted: int
    ) -> Object:
        """Applies the revision object of the present manifest and credentials, and returns it."""
        manifest = snapshot.manifest
        context = await self._pod_context(snapshot, service)
        revision = children.revision_of(service, context)
        live = snapshot.revision_object(revision)
        check = None if live else children.listing_check(manifest, service, context)
        await self._listing_check.require_passed(snapshot, check)
        # A revision keeps the template that it was made with for as long as a pod runs on it.
        in_use = any(map(has_running_container, snapshot.pods_of(live)))
        stored = RevisionRecord.from_object(live) if live and in_use else None
        if stored:
            template = stored.template
        else:
            if service.wants_fabric:
                context = replace(context, nodes=self._cache.inventory.all_nodes)
            template = children.pod_template(manifest, service, context)
        record = RevisionRecord.new(manifest, service, template)
        child = children.revision_object(manifest, revision, record)
        # A new Deployment has one replica, which must not start unless it is wanted and granted.
        # One that is still paused was left by a reconcile that failed or was cancelled.
        needs_grant = service.gpus and not self._gpus.warning
        is_new = not live or (live["spec"].get("paused") and not snapshot.pods_of(live))
        must_wait = needs_grant or not wanted or service.rollout_limits
        if is_new and must_wait and not has_gangs(child):
            paused = child | {"spec": child["spec"] | {"paused": True}}
            await self._writer.scale(await self._writer.ensure(paused, manifest), 0)
        return await self._writer.ensure(child, manifest)

    async def _ensure_prefetch(
        self, snapshot: ServiceSnapshot, service: ServiceSpec
    ) -> tuple[str, ...]:
        """Applies the prefetch objects. A failure is only a warning, since replicas need none."""
        try:
            template = None
            if service.prefetch_nodes and not service.stopped:
                context = await self._pod_context(snapshot, service)
                template = children.pod_template(snapshot.manifest, service, context)
            return await ensure_prefetch(self._writer, self._cache.inventory, snapshot, template)
        except (KubeError, MissingSecret, NameTaken) as error:
            return (f"the prefetch pods cannot be made: {error}",)

    async def _pod_context(self, snapshot: ServiceSnapshot, service: ServiceSpec) -> PodContext:
        digest = token_digest(replica_token(self._token, service.key))
        credentials = await self._credentials(snapshot, service)
        return PodContext(self._cache.settings, credentials, digest)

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

    async def _write_status(
        self, manifest: Object, service: ServiceSpec | None, inputs: StatusInputs
    ) -> None:
        """Writes the status, and records an event for a problem that it did not show before."""
        previous_reason = dig(manifest, "status", "modelStatus", "lastFailureInfo", "reason")
        status = render_status(manifest, service, inputs, self._cache.settings, timestamp())
        await self._writer.set_status(manifest, status)
        progress = inputs.split.history.progress
        for event in progress.events_since(read_progress(manifest)) if progress else ():
            event_type = "Warning" if event.is_warning else "Normal"
            await self._writer.record_event(manifest, event_type, event.reason, event.message)
        problem = inputs.problem
        if problem and problem.reason != previous_reason:
            await self._writer.record_event(manifest, "Warning", problem.reason, problem.message)
        waits = inputs.gpus.problem if inputs.gpus else None
        if (
            waits
            and waits != problem
            and waits.reason != condition(manifest, GPUS_CONDITION).get("reason")
        ):
            await self._writer.record_event(manifest, "Warning", waits.reason, waits.message)

    async def _delete_unused_revisions(
        self, snapshot: ServiceSnapshot, split: TrafficSplit
    ) -> None:
        needed = split.latest, split.history.rolled_out, split.history.canary
        for revision_object in snapshot.revision_objects:
            in_use = snapshot.replica_count(revision_object) or snapshot.pods_of(revision_object)
            if not in_use and revision_label(revision_object) not in needed:
                kind = "Service" if has_gangs(revision_object) else "Deployment"
                await self._writer.delete_revision(kind, revision_object)
