"""Connects the control loop to a cluster, in the usual shape of a Kubernetes controller.

Informers (cache.py) mark the key of a service as dirty. `observe` then reads that service's state
again (state.py) and puts the key on a work queue, whose workers run its reconciler (reconcile.py).
Each service is also resynced on a timer. Every autoscaler observes and serves routes, but only the
one that has won the leader election has a work queue, and so only that one writes.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus

import aiohttp

from autoscaler.canary.progress import Progress
from autoscaler.fleets.interface import Access, FleetState, RefusedEdit, ServiceState
from autoscaler.fleets.kubernetes.cache import ClusterCache, owner_key
from autoscaler.fleets.kubernetes.gateways import GatewayScaler
from autoscaler.fleets.kubernetes.gpus.shapes import ClusterGpus
from autoscaler.fleets.kubernetes.reconcile import RESYNC_EVERY_S, ProgressUpdate, Reconciler
from autoscaler.fleets.kubernetes.references import ReferencePoller
from autoscaler.fleets.kubernetes.replicas import pod_url
from autoscaler.fleets.kubernetes.siblings import SiblingDirectory
from autoscaler.fleets.kubernetes.snapshot import ServiceSnapshot
from autoscaler.fleets.kubernetes.stand_ins import stop_orders
from autoscaler.fleets.kubernetes.state import read_state
from autoscaler.fleets.kubernetes.status import read_blocking_problem
from autoscaler.fleets.kubernetes.writer import Writer
from autoscaler.jitter import next_due_s
from autoscaler.policy.decision import Decision
from autoscaler.policy.objective.learnt import Learnt
from autoscaler.pool.service_grant import NO_LIMIT, ServiceGrant
from autoscaler.probe import Prober
from autoscaler.revisions import ServiceDecision
from autoscaler.routes import replica_token
from autoscaler.service_errors import ServiceErrors
from headrace_core.backoff import Backoff
from headrace_core.kube.client import SECRETS, KubeClient, ignore_status
from headrace_core.kube.leader_election import LeaderElection
from headrace_core.kube.objects import decode_secret
from headrace_core.kube.workqueue import WorkQueue
from manifests.names import AUTOSCALER, SYSTEM_NAMESPACE, TOKEN_SECRET

log = logging.getLogger(__name__)
# No event says that a start has grown longer, or that a wait for a node or a retry has run out.
_UNSETTLED_RESYNC_S = 1
# A worker makes one request at a time, as do 8 more for slow services. A new leader's thousands of
# requests must leave some of the client's 100 connections free for the renewal of its Lease.
_WORKERS = 32
_RETRY = Backoff(first_s=1, max_s=2)  # short, since a scale-up waits for it too
_REJECTED = ServiceDecision(Decision(0, "its manifest is refused"))
_READ, _COUNT_GPUS = "read its objects", "count the GPUs"
_CLUSTER = "the cluster"  # in the place of a service's key, for an error that is no service's


@dataclass
class _TrackedService:
    """What the fleet keeps for one service between observations."""

    snapshot: ServiceSnapshot
    prober: Prober
    writer: Writer  # outlives a term as leader, so that the next need not apply everything again
    state: ServiceState | None = None  # None until one of its manifests has been accepted
    access: Access | None = None  # None if the last attempt to read the service did not get so far
    resync_at_s: float = 0
    # These are set only on the leader.
    decision: ServiceDecision | None = None
    learnt: Learnt | None = None  # to be written to the status
    progress_update: ProgressUpdate | None = None  # likewise
    grant: ServiceGrant = NO_LIMIT
    reconciler: Reconciler | None = None

    @property
    def settled(self) -> bool:
        """Whether all its replicas are ready and nothing is wrong."""
        if not self.state or self.state.problem or self.grant.waiting:
            return False
        if self.snapshot.listing_checks.deployments:
            return False
        return all(replica.ready and not replica.draining for replica in self.state.replicas)


class KubeFleet:
    """Implements `Fleet` for a cluster. Inside it, services go by their `owner_key`."""

    first_start_s = 60.0

    def __init__(
        self,
        api: KubeClient,
        cache: ClusterCache,
        election: LeaderElection,
        session: aiohttp.ClientSession,
        token: str,
    ) -> None:
        self.token = token
        self.gateways = GatewayScaler(api, cache, election)
        self._api, self._cache, self._election, self._session = api, cache, election, session
        self._references = ReferencePoller(api, on_change=cache.dirty.add)
        self._services: dict[str, _TrackedService] = {}
        self._siblings = SiblingDirectory(token)
        self._errors = ServiceErrors()
        clock = asyncio.get_running_loop().time
        self._gpus = ClusterGpus(cache.inventory, lambda s: self._tracked(s).snapshot, clock)
        self._gpus_warning = ""
        self._states: dict[str, ServiceState] = {}  # by service key, the oldest first
        self._changed: set[str] = set()  # the service keys that `observe` has yet to report
        self._stale: set[str] = set()  # to be read again; unlike a dirty key, not to be reconciled
        self._idle: Set[str] = frozenset()
        self._has_synced = False
        self._queue: WorkQueue | None = None  # None on a standby
        self._workers: asyncio.Task[None] | None = None

    @property
    def is_leader(self) -> bool:
        return self._election.is_leader

    @property
    def gpus(self) -> ClusterGpus | None:
        return None if self._gpus_warning else self._gpus

    @property
    def refused_manifests(self) -> list[RefusedEdit]:
        refused = []
        for tracked in self._services.values():
            snapshot = tracked.snapshot
            problems = list(map(read_blocking_problem, snapshot.namesakes))
            if not snapshot.service:
                problems.append(snapshot.rejection)
            refused += [RefusedEdit(p.message, service=snapshot.key) for p in problems if p]
        return refused

    def gateway_urls(self) -> list[str]:
        return self._cache.gateway_urls()

    def peer_urls(self) -> list[str]:
        return self._cache.ready_autoscaler_urls()

    async def observe(self, idle: Set[str]) -> FleetState | None:
        self._has_synced = self._has_synced or await self._initial_sync()
        if not self._has_synced:
            return None
        # Nothing below awaits, so a worker never finds a service half updated.
        self._follow_leadership()
        with self._errors.catch(_CLUSTER, _COUNT_GPUS):  # the last count stays in use
            self._follow_gpus()
        now_s = asyncio.get_running_loop().time()
        dirty = self._cache.dirty
        dirty.update(key for key, tracked in self._services.items() if tracked.resync_at_s <= now_s)
        keys = dirty | self._stale
        self._stale.clear()
        for key in keys:
            with self._errors.catch(key, _READ):
                self._refresh(key, now_s)
        for key in self._errors.failing(_READ):
            self._keep_last_state(key)
        self._slow_idle_probes(idle, refreshed=keys)
        changed, self._changed = self._changed, set()
        if changed:
            oldest_first = sorted(self._services.values(), key=lambda t: t.snapshot.creation_order)
            self._states = {t.snapshot.key: t.state for t in oldest_first if t.state}
        return FleetState(self._states, changed)

    def reconcile(
        self, state: ServiceState, decision: ServiceDecision, grant: ServiceGrant | None
    ) -> None:
        """Stores the decision, and queues the service if a count or its grant has changed."""
        if not self._queue:
            return
        key = owner_key(state.service.namespace, state.service.name)
        tracked = self._services[key]
        # A decision's reason changes every second, and is only written along with its count.
        grant = grant or NO_LIMIT
        if _replica_counts(decision) != _replica_counts(tracked.decision) or grant != tracked.grant:
            self._queue.add(key)
        tracked.decision, tracked.grant = decision, grant
        if state.size != decision.unsplit.replicas:
            self._stale.add(key)

    def store_progress(self, state: ServiceState, progress: Progress) -> None:
        """Queues the service, whose reconcile writes it to the status."""
        key = owner_key(state.service.namespace, state.service.name)
        if self._queue and (tracked := self._services.get(key)):
            tracked.progress_update = ProgressUpdate(state.traffic_split.history.progress, progress)
            self._queue.add(key)

    def store_learnt(self, state: ServiceState, learnt: Learnt) -> None:
        """Queues the service, whose reconcile writes it to the status."""
        key = owner_key(state.service.namespace, state.service.name)
        tracked = self._services.get(key)
        if self._queue and tracked and tracked.learnt != learnt:
            tracked.learnt = learnt
            self._queue.add(key)

    def close(self) -> None:
        """Stops the workers, the probes and the polling of Secrets."""
        self.gateways.close()
        self._stop_workers()
        for key in list(self._services):
            self._untrack(key)

    async def _initial_sync(self) -> bool:
        """Returns whether enough is known for a first route table.

        One that came sooner would lack replicas that are serving, or close services whose keys have
        merely not been read yet.
        """
        if not self._cache.has_synced:
            return False
        for key in self._cache.dirty:
            with self._errors.catch(key, _READ):
                self._track(key)
        for tracked in self._services.values():
            await tracked.prober.wait_for_first_attempts()
        return self._references.has_synced

    def _follow_leadership(self) -> None:
        """Starts the workers on becoming the leader, and cancels them on ceasing to be."""
        if self._election.is_leader == (self._queue is not None):
            return
        if self._queue:
            self._stop_workers()
        else:
            self._queue = WorkQueue(_RETRY)
            self._workers = asyncio.create_task(self._queue.run(self._run_reconciler, _WORKERS))
        for tracked in self._services.values():
            tracked.decision = tracked.learnt = tracked.progress_update = tracked.reconciler = None
            tracked.grant = NO_LIMIT
        self._cache.mark_all_dirty()

    def _follow_gpus(self) -> None:
        """Reads the services with GPUs again when the nodes, or the right to see them, change."""
        has_changed, warning = self._gpus.refresh(), self._gpus.warning
        if warning and warning != self._gpus_warning:
            log.warning("%s", warning)
        if has_changed or warning != self._gpus_warning:
            specs = {key: tracked.snapshot.service for key, tracked in self._services.items()}
            self._cache.dirty.update(key for key, spec in specs.items() if spec and spec.gpus)
        self._gpus_warning = warning

    def _tracked(self, state: ServiceState) -> _TrackedService:
        return self._services[owner_key(state.service.namespace, state.service.name)]

    def _stop_workers(self) -> None:
        if self._workers:
            self._workers.cancel()
        self._queue = self._workers = None

    def _refresh(self, key: str, now_s: float) -> None:
        """Reads one service's state again, and queues it if that may call for a write."""
        if key in self._services:
            self._services[key].access = None
        tracked = self._track(key)
        if tracked and self._references.is_loading(key):
            self._cache.dirty.add(key)  # try again at the next observation
            return
        was_dirty = key in self._cache.dirty
        self._cache.dirty.discard(key)
        if not tracked:
            return
        previous, tracked.state = tracked.state, self._read_state(key, tracked)
        self._changed.add(tracked.snapshot.key)
        if not tracked.state:
            tracked.decision = None
        if was_dirty or _replica_health(tracked.state) != _replica_health(previous):
            if tracked.settled:
                tracked.resync_at_s = next_due_s(tracked.snapshot.key, RESYNC_EVERY_S, now_s)
            else:
                tracked.resync_at_s = now_s + _UNSETTLED_RESYNC_S
            if self._queue:
                self._queue.add(key)

    def _keep_last_state(self, key: str) -> None:
        """Has a service that cannot be read serve on as it was, and hold its GPUs and its name.

        It stays dirty, so it is read again and is not reconciled. Unknown keys close it.
        """
        self._cache.dirty.add(key)
        tracked, problem = self._services.get(key), self._errors.problem(key)
        if tracked and tracked.state:
            access, is_leader = tracked.access or Access((), problem), self._queue is not None
            state = replace(tracked.state, problem=problem, access=access, is_leader=is_leader)
            if state != tracked.state:
                tracked.state = state
                self._changed.add(tracked.snapshot.key)

    def _track(self, key: str) -> _TrackedService | None:
        """Takes a new snapshot of a service, and polls its pods and its Secrets from now on."""
        snapshot = self._cache.snapshot(key, self._references.read)
        tracked = self._services.get(key)
        if tracked and (not snapshot or snapshot.uid != tracked.snapshot.uid):
            self._untrack(key)
        if not snapshot:
            return None
        if key not in self._services:
            introduce = partial(self._siblings.introduce, snapshot.key)
            prober = Prober(self._session, partial(self._stale.add, key), introduce)
            writer = Writer(self._api, self._cache, self._election)
            self._services[key] = _TrackedService(snapshot, prober, writer)
        tracked = self._services[key]
        tracked.snapshot = snapshot
        self._references.track(key, snapshot)
        pods = [*snapshot.pods, *snapshot.prefetch.pods]
        urls = {pod["metadata"]["uid"]: url for pod in pods if (url := pod_url(pod))}
        tracked.prober.wants_timings = bool(snapshot.service and snapshot.service.scaling.objective)
        tracked.prober.set_targets(urls)
        self._siblings.update(snapshot.key, pods, tracked.prober.probes)
        return tracked

    def _untrack(self, key: str) -> None:
        tracked = self._services.pop(key)
        self._changed.add(tracked.snapshot.key)
        tracked.prober.close()
        self._siblings.update(tracked.snapshot.key, [], {})
        self._gpus.forget(tracked.snapshot.key)
        self._references.untrack(key)

    def _read_state(self, key: str, tracked: _TrackedService) -> ServiceState | None:
        snapshot, probes = tracked.snapshot, tracked.prober.probes
        if not snapshot.service:
            return None
        access, settings = self._references.access(key, snapshot), self._cache.settings
        tracked.access = access
        state = read_state(snapshot, snapshot.service, probes, access, settings, time.time())
        orders = stop_orders(snapshot, state.replicas, probes, state.traffic_split.history.canary)
        tracked.prober.set_stop_orders(orders, replica_token(self.token, snapshot.key))
        # The leader goes by its own last decision, so that a hand edit of the count is undone.
        size = tracked.decision.unsplit.replicas if tracked.decision else state.size
        misfit, warnings = self._gpus.diagnose(snapshot, snapshot.latest)
        return replace(
            state,
            size=size,
            is_leader=self._queue is not None,
            problem="; ".join(filter(None, (misfit and misfit.message, state.problem))),
            notes=state.notes + warnings,
        )

    def _slow_idle_probes(self, idle: Set[str], refreshed: Set[str]) -> None:
        """Has the replicas of settled services without traffic polled less often."""
        flipped = {owner_key(*service_key.split("/")) for service_key in idle ^ self._idle}
        self._idle = idle
        for key in flipped | refreshed:
            if tracked := self._services.get(key):
                tracked.prober.set_idle(tracked.settled and tracked.snapshot.key in idle)

    async def _run_reconciler(self, key: str) -> None:
        """Reconciles one service. The work queue calls it, and retries it if it raises."""
        tracked = self._services.get(key)
        # A dirty service's snapshot is out of date, often by our own writes. `observe` requeues it.
        if not tracked or key in self._cache.dirty:
            return
        decision = tracked.decision if tracked.snapshot.service else _REJECTED
        if not decision:
            return  # `reconcile` queues it when the first decision comes
        if not tracked.reconciler:
            tracked.reconciler = Reconciler(
                self._api, self._cache, self._gpus, tracked.writer, self.token
            )
        state = tracked.state
        if state and tracked.learnt and state.service.scaling.objective:
            state = replace(state, learnt=tracked.learnt)
        update, tracked.progress_update = tracked.progress_update, None  # the loop repeats it
        await tracked.reconciler.reconcile(tracked.snapshot, state, decision, tracked.grant, update)


def _replica_counts(decision: ServiceDecision | None) -> list[int]:
    return [part.replicas for part in decision if part] if decision else []


def _replica_health(state: ServiceState | None) -> list[tuple[str, bool]]:
    """Returns the part of the replicas' reports that calls for a reconcile, unlike their load."""
    return [(r.status.phase, r.status.stalled) for r in state.replicas] if state else []


@asynccontextmanager
async def running_fleet(
    api: KubeClient, group: str, session: aiohttp.ClientSession
) -> AsyncIterator[KubeFleet]:
    """Runs the informers and the leader election, and releases the Lease afterwards."""
    cache, election = ClusterCache(api, group), LeaderElection(api, SYSTEM_NAMESPACE, AUTOSCALER)
    token = await _ensure_install_token(api)
    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(informer.run()) for informer in cache.informers]
        background.append(tasks.create_task(election.run()))
        with closing(KubeFleet(api, cache, election, session, token)) as fleet:
            yield fleet
        for task in background:
            task.cancel()
    await election.resign()


async def _ensure_install_token(api: KubeClient) -> str:
    """Reads the install token from its Secret, which an installation's first autoscaler creates."""
    path = SECRETS.path(SYSTEM_NAMESPACE, TOKEN_SECRET)
    secret = await api.get(path)
    if not secret:
        data = {"token": secrets.token_urlsafe()}
        body = {"metadata": {"name": TOKEN_SECRET}, "stringData": data}
        with ignore_status(HTTPStatus.CONFLICT):  # another autoscaler has just created it
            await api.request("POST", SECRETS.path(SYSTEM_NAMESPACE), body)
        secret = await api.request("GET", path)
    return decode_secret(secret)["token"].decode()
