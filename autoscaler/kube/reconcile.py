"""Brings one service's objects to what its manifest and the latest decision ask for."""

import time
from collections.abc import Sequence

from autoscaler.kube import pods
from autoscaler.kube.api import SECRETS, Api, Kind, KubeError
from autoscaler.kube.pods import Problem
from autoscaler.kube.status import Facts, status_of
from autoscaler.kube.view import Entry, View
from autoscaler.kube.writer import NameTaken, Writer, timestamp
from autoscaler.policy.observation import Decision
from autoscaler.rollout import Replica, plan_revisions, revision_sizes
from autoscaler.routes import replica_token
from manifests.kube import children
from manifests.kube.children import Record
from manifests.kube.credentials import Credentials, MissingSecret, resolve_credentials
from manifests.kube.names import Object, dig
from manifests.kube.pod import Context
from manifests.service import Service
from serve.wire import token_digest

_LOOKED_UP = {"Secret": SECRETS, "ServiceAccount": Kind("v1", "serviceaccounts")}
# Secrets are read by name and not watched, so that the autoscaler needs no right to list them.
_CREDENTIALS_TTL_S = 60
_RETRY_S = 3


class Reconciler:
    """Level-triggered: each pass starts from what is there. Raises `KubeError`."""

    def __init__(self, api: Api, view: View, writer: Writer, token: str) -> None:
        self._api, self._view, self._writer, self._token = api, view, writer, token
        self._credentials: tuple[Service, float, Credentials] | None = None
        self._blocked: tuple[Service, float, Problem] | None = None
        self._announced: int | None = None

    async def run(self, entry: Entry, replicas: Sequence[Replica], decision: Decision) -> None:
        latest, blocker = await self._ensure_latest(entry, decision.replicas)
        # While an edit is blocked, the revision before it serves and scales on.
        latest = latest or next(reversed(entry.deployments), None)
        if latest:
            await self._scale(entry, latest, replicas, decision)
        revision = pods.revision(latest) if latest else ""
        facts = Facts(
            revision=latest["metadata"]["name"] if latest else "",
            desired=decision.replicas,
            ready=sum(replica.ready for replica in replicas),
            ready_latest=sum(
                replica.ready and replica.revision == revision for replica in replicas
            ),
            stopped=bool(entry.service and entry.service.stopped),
            problem=blocker or pods.diagnose(latest, entry.pods_of(latest)),
            blocked=blocker is not None,
            warnings=entry.service.warnings if entry.service else (),
        )
        known = dig(entry.manifest, "status", "modelStatus", "lastFailureInfo", "reason")
        status = status_of(entry.manifest, facts, self._view.settings, timestamp())
        await self._writer.set_status(entry.manifest, status)
        if (problem := facts.problem) and problem.reason != known:
            await self._writer.record_event(
                entry.manifest, "Warning", problem.reason, problem.message
            )

    async def _ensure_latest(
        self, entry: Entry, wanted: int
    ) -> tuple[Object | None, Problem | None]:
        service, manifest = entry.service, entry.manifest
        if entry.refusal or not service:
            return None, entry.refusal
        if self._blocked and self._blocked[0] == service and time.monotonic() < self._blocked[1]:
            return None, self._blocked[2]
        try:
            for child in children.companions(manifest, self._view.settings):
                await self._writer.ensure(child, manifest)
            return await self._ensure_deployment(entry, service, wanted), None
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

    async def _ensure_deployment(self, entry: Entry, service: Service, wanted: int) -> Object:
        digest = token_digest(replica_token(self._token, service.key))
        context = Context(self._view.settings, await self._resolve(entry, service), digest)
        revision = children.revision_of(service, context)
        live = next((d for d in entry.deployments if pods.revision(d) == revision), None)
        # A revision keeps the template that it was made with for as long as a pod runs on it.
        record = Record.of(live) if live and any(map(pods.has_begun, entry.pods_of(live))) else None
        template = (
            record.template if record else children.pod_template(entry.manifest, service, context)
        )
        record = Record(children.essence(entry.manifest), template)
        child = children.deployment(entry.manifest, revision, record)
        if not live and not wanted:  # a new Deployment has one replica, which must not start
            paused = child | {"spec": child["spec"] | {"paused": True}}
            await self._writer.scale(await self._writer.ensure(paused, entry.manifest), 0)
        return await self._writer.ensure(child, entry.manifest)

    async def _resolve(self, entry: Entry, service: Service) -> Credentials:
        async def lookup(kind: str, name: str) -> Object | None:
            plain = name and not set(name) & set("/%?#") and name.strip(".")
            return (
                await self._api.get(_LOOKED_UP[kind].path(service.namespace, name))
                if plain
                else None
            )

        failing = dig(entry.manifest, "status", "modelStatus", "lastFailureInfo")
        ttl_s, now_s = _RETRY_S if failing else _CREDENTIALS_TTL_S, time.monotonic()
        cached = self._credentials
        if not cached or cached[0] != service or now_s - cached[1] > ttl_s:
            resolved = await resolve_credentials(service, self._view.settings, lookup)
            cached = self._credentials = service, now_s, resolved
        return cached[2]

    async def _scale(
        self, entry: Entry, latest: Object, replicas: Sequence[Replica], decision: Decision
    ) -> None:
        wanted, revision = decision.replicas, pods.revision(latest)
        proven = pods.revision(entry.proven or latest)
        problem = pods.diagnose(latest, entry.pods_of(latest))
        fallback = proven if problem and not problem.waits_for_node else revision
        sizes = revision_sizes(replicas, revision, fallback, wanted)
        plans = plan_revisions(replicas, sizes, room=2 * wanted).values()
        drain = {replica.id for plan in plans for replica in plan.drain}
        older = [d for d in entry.deployments if pods.revision(d) != revision]
        counts = [(latest, sizes[revision])]
        for deployment in older:
            own = (r for r in replicas if r.revision == pods.revision(deployment))
            kept = min(
                sum(not r.draining and r.id not in drain for r in own),
                deployment["spec"]["replicas"],
            )
            counts.append((deployment, sizes.get(pods.revision(deployment), kept)))
        before = self._announced
        if before is None:
            before = max((d["spec"]["replicas"] for d in entry.deployments), default=0)
        for deployment, count in counts:
            if count < deployment["spec"]["replicas"]:
                for pod in entry.pods_of(deployment):
                    cost = -1 if pod["metadata"]["name"] in drain else 0
                    await self._writer.set_deletion_cost(pod, cost)
            await self._writer.scale(deployment, count)
        for deployment in older:
            empty = not deployment["spec"]["replicas"] and not entry.pods_of(deployment)
            if empty and deployment is not entry.proven:
                await self._writer.delete(deployment)
        self._announced = wanted
        if wanted != before:
            reason = "ScaledUp" if wanted > before else "ScaledDown"
            message = f"{before} -> {wanted} replicas: {decision.reason}"
            await self._writer.record_event(entry.manifest, "Normal", reason, message)
