"""The Kubernetes fleet. Every autoscaler surveys and serves routes; only the leader writes."""

import asyncio
import base64
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from autoscaler.fleet import ServiceState
from autoscaler.keys import Access
from autoscaler.kube import pods
from autoscaler.kube.api import SECRETS, Api, KubeError
from autoscaler.kube.election import Election
from autoscaler.kube.keyring import Keyring
from autoscaler.kube.reconcile import Reconciler
from autoscaler.kube.revisions import read_lineup, rollout_problem
from autoscaler.kube.status import blocking_problem
from autoscaler.kube.view import Entry, View
from autoscaler.kube.writer import Writer
from autoscaler.lineup import Sizing
from autoscaler.policy.observation import Decision
from autoscaler.probe import Probe, Prober
from manifests.kube.names import SYSTEM_NAMESPACE, TOKEN_SECRET
from manifests.service import Service

log = logging.getLogger(__name__)
_RETRY_S = 2


@dataclass
class _Worker:
    """Each service is reconciled by a task of its own, so a slow one holds up no other."""

    reconciler: Reconciler
    task: asyncio.Task[None] | None = None
    size: int | None = None
    complaint: str = ""


class KubeFleet:
    first_start_s = 60.0

    def __init__(
        self, api: Api, view: View, election: Election, prober: Prober, token: str
    ) -> None:
        self.token = token
        self._api, self._view, self._election, self._prober = api, view, election, prober
        self._keyring = Keyring(api)
        self._entries: dict[str, Entry] = {}
        self._workers: dict[str, _Worker] = {}  # by uid, and only while leading

    @property
    def leading(self) -> bool:
        return self._election.leading

    def gateways(self) -> list[str]:
        return self._view.gateway_urls()

    async def survey(self) -> list[ServiceState] | None:
        if not all(mirror.listed for mirror in self._view.mirrors):
            return None
        self._entries = {entry.key: entry for entry in self._view.entries()}
        entries = self._entries.values()
        if (access := await self._keyring.follow(list(entries))) is None:
            return None
        live = {_uid(entry) for entry in entries if self._election.leading}
        self._workers = {uid: worker for uid, worker in self._workers.items() if uid in live}
        urls = {
            p["metadata"]["uid"]: url for e in entries for p in e.pods if (url := pods.address(p))
        }
        probes = await self._prober.follow(urls)
        states = []
        for entry in entries:
            if not entry.service:
                self._reconcile(entry, None, Sizing(Decision(0, "its manifest is refused")))
                continue
            try:
                states.append(self._state(entry, entry.service, probes, access[entry.key]))
            except Exception:  # whatever one service's objects hold, the others must go on
                log.exception("%s: its pods cannot be read", entry.key)
        return states

    async def apply(self, state: ServiceState, sizing: Sizing) -> None:
        self._reconcile(self._entries[state.service.key], state, sizing)

    def _state(
        self, entry: Entry, service: Service, probes: dict[str, Probe], access: Access
    ) -> ServiceState:
        replicas, crashed = [], False
        for pod in entry.pods:
            probe = probes.get(pod["metadata"]["uid"])
            reported = probe.latest() if probe else None
            replicas.append(replica := pods.as_replica(pod, reported, time.time()))
            # Its last word was that it served, so a restart will mend it.
            crashed |= bool(reported and reported.phase == "ready" and not replica.draining)
        lineup = read_lineup(entry, entry.latest, replicas, time.time())
        problem = blocking_problem(entry.manifest) or rollout_problem(entry, lineup)
        # The leader goes by its own last decision, so that a hand edit of the count is undone.
        worker = self._workers.get(_uid(entry))
        counts = [d["spec"]["replicas"] for d in entry.deployments]
        asked = sum(counts) if lineup.canary else max(counts, default=0)
        namespaces = self._view.settings.bare_name_namespaces
        # A bad edit leaves a revision before it, which can still wake.
        can_wake = crashed or any(
            d and not entry.problem_of(d)
            for d in (entry.latest, entry.deployment(lineup.history.rolled_out))
        )
        return ServiceState(
            service=service,
            replicas=tuple(sorted(replicas, key=lambda replica: replica.id)),
            size=asked if not worker or worker.size is None else worker.size,
            problem=problem.message if problem else "",
            hopeless=bool(problem and not can_wake and not any(r.starting for r in replicas)),
            bare_name_allowed=not namespaces or service.namespace in namespaces,
            steered=self._election.leading,
            notes=service.warnings,
            lineup=lineup,
            access=access,
        )

    def _reconcile(self, entry: Entry, state: ServiceState | None, sizing: Sizing) -> None:
        if not self._election.leading:
            return
        if not (worker := self._workers.get(_uid(entry))):
            writer = Writer(self._api, self._view, self._election)
            worker = _Worker(Reconciler(self._api, self._view, writer, self.token))
            self._workers[_uid(entry)] = worker
        worker.size = sizing.whole.replicas
        if not worker.task or worker.task.done():
            worker.task = asyncio.create_task(_attempt(worker, entry, state, sizing))


async def _attempt(
    worker: _Worker, entry: Entry, state: ServiceState | None, sizing: Sizing
) -> None:
    try:
        await worker.reconciler.run(entry, state, sizing)
        worker.complaint = ""
    except Exception as error:
        if str(error) != worker.complaint:
            worker.complaint = str(error)
            log.warning("%s: %s", entry.key, error, exc_info=not isinstance(error, KubeError))
        await asyncio.sleep(_RETRY_S)


def _uid(entry: Entry) -> str:
    return str(entry.manifest["metadata"]["uid"])


@asynccontextmanager
async def running_fleet(api: Api, group: str, prober: Prober) -> AsyncIterator[KubeFleet]:
    view, election = View(api, group), Election(api)
    fleet = KubeFleet(api, view, election, prober, await _install_token(api))
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(part.run()) for part in view.mirrors]
        running.append(tasks.create_task(election.run()))
        yield fleet
        for task in running:
            task.cancel()
    await election.resign()


async def _install_token(api: Api) -> str:
    """The first autoscaler of an installation makes it."""
    path = SECRETS.path(SYSTEM_NAMESPACE, TOKEN_SECRET)
    if not (secret := await api.get(path)):
        body = {
            "metadata": {"name": TOKEN_SECRET},
            "stringData": {"token": secrets.token_urlsafe()},
        }
        try:
            secret = await api.request("POST", SECRETS.path(SYSTEM_NAMESPACE), body)
        except KubeError as error:
            if error.status != 409:
                raise
            secret = await api.request("GET", path)
    return base64.b64decode(secret["data"]["token"]).decode()
