"""Brings one service's objects to what its manifest and the latest decision ask for."""

import time
from dataclasses import replace

from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.kubernetes.cache import ClusterCache, ServiceSnapshot, holds_gangs
from autoscaler.fleets.kubernetes.placement import scale_gangs
from autoscaler.fleets.kubernetes.replicas import (
    holds_gpus,
    replica_id,
    revision_label,
)
from autoscaler.fleets.kubernetes.revisions import (
    read_split,
    revision_status,
    rollout_problem,
    starved_replicas,
    warnings_of,
)
from autoscaler.fleets.kubernetes.status import Facts, status_of
from autoscaler.fleets.kubernetes.writer import NameTaken, Writer, timestamp
from autoscaler.jitter import next_due_s
from autoscaler.replica_plan import ReplicaInfo, plan_replicas, plan_revisions
from autoscaler.revisions import ServiceDecision, TrafficSplit
from autoscaler.routes import replica_token, traffic_shares
from headrace_core.kube import pods
from headrace_core.kube.client import NODES, SECRETS, KubeClient, KubeError, Resource
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem
from manifests.render import children
from manifests.render.children import RevisionRecord
from manifests.render.credentials import Credentials, MissingSecret, resolve_credentials
from manifests.render.pod import PodContext
from manifests.spec import ServiceSpec
from serve.protocol import token_digest

_LOOKED_UP = {"Secret": SECRETS, "ServiceAccount": Resource("v1", "serviceaccounts")}
# Secrets are read by name and not watched, so that the autoscaler needs no right to list them.
CREDENTIALS_EVERY_S = 60
_NODES_EVERY_S = 30
_RETRY_S = 3


class Reconciler:
    """Level-triggered: each pass starts from what is there. Raises `KubeError`."""

    def __init__(self, api: KubeClient, view: ClusterCache, writer: Writer, token: str) -> None:
        self._api, self._view, self._writer, self._token = api, view, writer, token
        self._credentials: tuple[ServiceSpec, float, Credentials] | None = None
        self._blocked: tuple[ServiceSpec, float, Problem] | None = None
        self._nodes: tuple[float, list[Object]] | None = None  # with the time to list them again
        self._announced: int | None = None
        # The revision that an old replica last gave its GPUs up for, and how many it had ready.
        self._gave_way: tuple[str, int] | None = None

    async def run(
        self, entry: ServiceSnapshot, state: ServiceState | None, sizing: ServiceDecision
    ) -> None:
        """Without `state`, no manifest of the service has ever been accepted."""
        latest, blocker = await self._ensure_latest(entry, sizing.total.replicas)
        # While an edit is blocked, the revision before it serves and scales on.
        latest = latest or entry.latest
        replicas = state.replicas if state else ()
        traffic_split = read_split(entry, latest, replicas, time.time())
        state = state and replace(state, traffic_split=traffic_split)
        facts = Facts(
            revisions=revision_status(
                entry.manifest, traffic_split, traffic_shares(state) if state else {}
            ),
            desired=sizing.total.replicas,
            ready=sum(replica.ready for replica in replicas),
            ready_latest=sum(r.ready and r.revision == traffic_split.latest for r in replicas),
            stopped=bool(entry.service and entry.service.stopped),
            problem=blocker or rollout_problem(entry, traffic_split),
            blocked=blocker is not None,
            closed=state.access.problem if state else "",
            warnings=warnings_of(entry.service, latest) if entry.service else (),
        )
        # The status comes first: it holds the history, which must outlive any step that follows.
        await self._report(entry.manifest, facts)
        if latest:
            await self._scale(entry, latest, traffic_split, replicas, sizing)

    async def _report(self, manifest: Object, facts: Facts) -> None:
        known = dig(manifest, "status", "modelStatus", "lastFailureInfo", "reason")
        status = status_of(manifest, facts, self._view.settings, timestamp())
        await self._writer.set_status(manifest, status)
        if (problem := facts.problem) and problem.reason != known:
            await self._writer.record_event(manifest, "Warning", problem.reason, problem.message)

    async def _ensure_latest(
        self, entry: ServiceSnapshot, wanted: int
    ) -> tuple[Object | None, Problem | None]:
        service, manifest = entry.service, entry.manifest
        if entry.refusal or not service:
            return None, entry.refusal
        if self._blocked and self._blocked[0] == service and time.monotonic() < self._blocked[1]:
            return None, self._blocked[2]
        try:
            for child in children.shared_children(manifest, self._view.settings):
                await self._writer.ensure(child, manifest)
            return await self._ensure_revision(entry, service, wanted), None
        except MissingSecret as error:
            problem = Problem("MissingSecret", str(error))
        except NameTaken as error:
            problem = Problem("NameTaken", str(error))
        except KubeError as error:
            # A field of the wrong type makes server-side apply answer 500.
            if error.status not in (400, 403, 422) and "typed patch" not in str(error):
                raise
            problem = Problem("InvalidPredictorSpec", f"the cluster refused it: {error}")
        self._blocked = service, time.monotonic() + _RETRY_S, problem
        return None, problem

    async def _ensure_revision(
        self, entry: ServiceSnapshot, service: ServiceSpec, wanted: int
    ) -> Object:
        digest = token_digest(replica_token(self._token, service.key))
        context = PodContext(self._view.settings, await self._resolve(entry, service), digest)
        revision = children.revision_of(service, context)
        live = entry.holder(revision)
        # A revision keeps the template that it was made with for as long as a pod runs on it.
        record = (
            RevisionRecord.of(live)
            if live and any(map(pods.has_running_container, entry.pods_of(live)))
            else None
        )
        if record:
            template = record.template
        else:
            context = replace(
                context, nodes=await self._list_nodes() if service.wants_fabric else ()
            )
            template = children.pod_template(entry.manifest, service, context)
        record = RevisionRecord.new(entry.manifest, service, template)
        child = children.revision_object(entry.manifest, revision, record)
        # A new Deployment has one replica, which must not start.
        if not live and not wanted and not holds_gangs(child):
            paused = child | {"spec": child["spec"] | {"paused": True}}
            await self._writer.scale(await self._writer.ensure(paused, entry.manifest), 0)
        return await self._writer.ensure(child, entry.manifest)

    async def _list_nodes(self) -> list[Object]:
        if not self._nodes or time.monotonic() >= self._nodes[0]:
            listing = await self._api.request("GET", NODES.path(), resourceVersion="0")
            nodes = [
                {
                    "metadata": {"labels": dig(n, "metadata", "labels")},
                    "status": {"allocatable": dig(n, "status", "allocatable")},
                }
                for n in listing["items"]
            ]
            self._nodes = time.monotonic() + _NODES_EVERY_S, nodes
        return self._nodes[1]

    async def _resolve(self, entry: ServiceSnapshot, service: ServiceSpec) -> Credentials:
        async def lookup(kind: str, name: str) -> Object | None:
            plain = name and not set(name) & set("/%?#") and name.strip(".")
            return (
                await self._api.get(_LOOKED_UP[kind].path(service.namespace, name))
                if plain
                else None
            )

        failing = dig(entry.manifest, "status", "modelStatus", "lastFailureInfo")
        cached, now_s = self._credentials, time.monotonic()
        read_s = cached[1] if cached else now_s
        due_s = read_s + _RETRY_S if failing else next_due_s(entry.key, CREDENTIALS_EVERY_S, read_s)
        if not cached or cached[0] != service or now_s >= due_s:
            resolved = await resolve_credentials(service, self._view.settings, lookup)
            cached = self._credentials = service, now_s, resolved
        return cached[2]

    async def _scale(
        self,
        entry: ServiceSnapshot,
        latest: Object,
        traffic_split: TrafficSplit,
        replicas: tuple[ReplicaInfo, ...],
        sizing: ServiceDecision,
    ) -> None:
        sizes, (wanted, why) = traffic_split.sizes(sizing), sizing.total
        plans = plan_revisions(replicas, sizes, room=sum(sizes.values())).values()
        drain = {replica.id for plan in plans for replica in plan.drain}
        if not drain and traffic_split.stable == traffic_split.latest:
            drain = await self._give_way(entry, latest, replicas, sizes[traffic_split.latest])
        older = [
            holder for holder in entry.revisions if revision_label(holder) != traffic_split.latest
        ]
        counts = [(latest, sizes[traffic_split.latest])]
        for holder in older:
            own = (r for r in replicas if r.revision == revision_label(holder))
            kept = min(sum(not r.draining and r.id not in drain for r in own), entry.count(holder))
            counts.append((holder, sizes.get(revision_label(holder), kept)))
        before = self._announced
        if before is None:
            before = max(map(entry.count, entry.revisions), default=0)
        for holder, count in counts:
            await self._set_count(entry, holder, count, drain)
        history = traffic_split.history
        for holder in older:
            empty = not entry.count(holder) and not entry.pods_of(holder)
            if empty and revision_label(holder) not in (history.rolled_out, history.canary):
                await self._writer.delete(
                    "Service" if holds_gangs(holder) else "Deployment", holder
                )
        self._announced = wanted
        if wanted != before:
            reason = "ScaledUp" if wanted > before else "ScaledDown"
            message = f"{before} -> {wanted} replicas: {why}"
            await self._writer.record_event(entry.manifest, "Normal", reason, message)

    async def _set_count(
        self, entry: ServiceSnapshot, holder: Object, count: int, drain: set[str]
    ) -> None:
        if holds_gangs(holder):
            return await scale_gangs(self._api, self._writer, entry, holder, count, drain)
        if count < entry.count(holder):
            for pod in entry.pods_of(holder):
                cost = -1 if pod["metadata"]["name"] in drain else 0
                await self._writer.set_deletion_cost(pod, cost)
        return await self._writer.scale(holder, count)

    async def _give_way(
        self, entry: ServiceSnapshot, latest: Object, replicas: tuple[ReplicaInfo, ...], wanted: int
    ) -> set[str]:
        """The old replica, if any, that is to give its GPUs to a pod that no node has come for."""
        revision, starved = revision_label(latest), starved_replicas(entry, latest, time.time())
        progress = revision, sum(r.ready and r.revision == revision for r in replicas)
        # What the last one gave up may have gone to somebody else, and so would the next one's.
        if not starved or progress == self._gave_way:
            return set()
        placed = [replica for replica in replicas if replica.id not in starved]
        holders = {replica_id(pod) for pod in entry.pods if holds_gpus(pod)}
        given = {r.id for r in plan_replicas(placed, revision, wanted, room=0).drain} & holders
        for name in given:
            self._gave_way = progress
            message = f"no node with free GPUs has come, so {name} gives up its own"
            await self._writer.record_event(entry.manifest, "Normal", "GaveWay", message)
        return given
