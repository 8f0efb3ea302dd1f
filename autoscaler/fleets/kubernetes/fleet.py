"""The Kubernetes fleet. Every autoscaler surveys and serves routes; only the leader writes.

Events only say where to look: a service is read afresh when something of its own has changed or
its timer has run out, and otherwise keeps the state that it had.
"""

import asyncio
import base64
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Set
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from autoscaler.api_keys import Access
from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.kubernetes.cache import ClusterCache, ServiceSnapshot, owner_key
from autoscaler.fleets.kubernetes.key_secrets import KeySecretPoller
from autoscaler.fleets.kubernetes.reconcile import CREDENTIALS_EVERY_S, Reconciler
from autoscaler.fleets.kubernetes.replicas import (
    pod_url,
)
from autoscaler.fleets.kubernetes.state import read_state
from autoscaler.fleets.kubernetes.worker import Worker
from autoscaler.fleets.kubernetes.writer import Writer
from autoscaler.jitter import next_due_s
from autoscaler.policy.observation import Decision
from autoscaler.probe import Probe, Prober
from autoscaler.revisions import ServiceDecision
from headrace_core.kube.client import SECRETS, KubeClient, KubeError
from headrace_core.kube.leader_election import LeaderElection
from manifests.names import AUTOSCALER, SYSTEM_NAMESPACE, TOKEN_SECRET

log = logging.getLogger(__name__)
_UNSETTLED_EVERY_S = 1  # starts grow longer, and waits for nodes and retries run out, unannounced
# A first pass applies every child. A new leader's thousands of requests must leave some of the
# client's 100 connections free, or the renewal of its Lease waits behind them.
_MOST_FIRST_PASSES = 32
_REFUSED = ServiceDecision(Decision(0, "its manifest is refused"))


@dataclass
class _Tracked:
    entry: ServiceSnapshot
    look_again: Callable[[], None]
    prober: Prober
    writer: Writer  # outlives the worker, so that to lead again it need not apply everything again
    probes: dict[str, Probe] = field(default_factory=dict)
    state: ServiceState | None = None
    worker: Worker | None = None
    timer_s: float = 0

    @property
    def settled(self) -> bool:
        state = self.state
        return bool(state and not state.problem and all(r.ready for r in state.replicas))

    def dismiss_worker(self) -> None:
        if self.worker:
            self.worker.stop()
        self.worker = None


class KubeFleet:
    first_start_s = 60.0

    def __init__(
        self, api: KubeClient, view: ClusterCache, election: LeaderElection, token: str
    ) -> None:
        self.token = token
        self._api, self._view, self._election = api, view, election
        self._keyring = KeySecretPoller(api, view.touched.add)
        self._first_passes = asyncio.Semaphore(_MOST_FIRST_PASSES)
        self._tracked: dict[str, _Tracked] = {}  # by owner key, the oldest first
        self._stale: set[str] = set()  # to be read afresh, which alone calls for no pass
        self._idle: Set[str] = frozenset()
        self._leading = self._begun = False

    @property
    def leading(self) -> bool:
        return self._election.leading

    def gateways(self) -> list[str]:
        return self._view.gateway_urls()

    async def observe(self, idle: Set[str]) -> list[ServiceState] | None:
        if not all(mirror.listed for mirror in self._view.mirrors):
            return None
        self._follow_election()
        touched = self._take_touched(time.monotonic())
        entries = {owner: self._view.entry(owner) for owner in touched | self._stale}
        self._stale.clear()
        if (access := await self._keyring.follow(entries)) is None:
            self._view.touched.update(touched)
            return None
        self._track(entries)
        if not self._begun:  # or the first route table would lack replicas that serve
            await asyncio.gather(*(one.prober.first_round() for one in self._tracked.values()))
            self._begun = True
        for owner, its in access.items():
            self._read(self._tracked[owner], its, touched=owner in touched)
        self._pace_probes(idle, access.keys())
        for tracked in self._tracked.values():
            if not tracked.entry.service:
                self._steer(tracked, _REFUSED)
        return [tracked.state for tracked in self._tracked.values() if tracked.state]

    async def apply(self, state: ServiceState, sizing: ServiceDecision) -> None:
        owner = owner_key(state.service.namespace, state.service.name)
        self._steer(self._tracked[owner], sizing)
        if self._leading and state.size != sizing.whole.replicas:
            self._stale.add(owner)

    def _follow_election(self) -> None:
        if self._leading != self._election.leading:
            self._leading = not self._leading
            self._view.touch_all()
            for tracked in self._tracked.values():
                tracked.dismiss_worker()

    def _take_touched(self, now_s: float) -> set[str]:
        touched = {owner for owner, one in self._tracked.items() if one.timer_s <= now_s}
        touched |= self._view.touched
        self._view.touched.clear()
        return touched

    def _track(self, entries: dict[str, ServiceSnapshot | None]) -> None:
        for owner, entry in entries.items():
            if (old := self._tracked.get(owner)) and (not entry or entry.uid != old.entry.uid):
                del self._tracked[owner]
                old.prober.follow({})
                old.dismiss_worker()
        count = len(self._tracked)
        for owner, entry in entries.items():
            if entry:
                tracked = self._tracked.get(owner) or self._begin_tracking(owner, entry)
                urls = {p["metadata"]["uid"]: url for p in entry.pods if (url := pod_url(p))}
                tracked.entry, tracked.probes = entry, tracked.prober.follow(urls)
        if len(self._tracked) > count:
            self._tracked = dict(
                sorted(self._tracked.items(), key=lambda pair: pair[1].entry.birth)
            )

    def _begin_tracking(self, owner: str, entry: ServiceSnapshot) -> _Tracked:
        look_again = partial(self._stale.add, owner)
        prober = Prober(look_again)
        writer = Writer(self._api, self._view, self._election)
        tracked = self._tracked[owner] = _Tracked(entry, look_again, prober, writer)
        return tracked

    def _read(self, tracked: _Tracked, access: Access, touched: bool) -> None:
        before, tracked.state = tracked.state, self._state(tracked, access)
        if touched or _health(tracked.state) != _health(before):
            now_s = time.monotonic()
            turn_s = next_due_s(tracked.entry.key, CREDENTIALS_EVERY_S, now_s)
            tracked.timer_s = turn_s if tracked.settled else now_s + _UNSETTLED_EVERY_S
            if tracked.worker:
                tracked.worker.due = True

    def _state(self, tracked: _Tracked, access: Access) -> ServiceState | None:
        entry, worker, settings = tracked.entry, tracked.worker, self._view.settings
        if not entry.service:
            return None
        try:
            state = read_state(entry, entry.service, tracked.probes, access, settings, time.time())
        except Exception:  # whatever one service's objects hold, the others must go on
            log.exception("%s: its pods cannot be read", entry.key)
            return None
        # The leader goes by its own last decision, so that a hand edit of the count is undone.
        size = worker.size if worker and worker.size is not None else state.size
        return replace(state, size=size, is_leader=self._leading)

    def _pace_probes(self, idle: Set[str], read: Set[str]) -> None:
        flipped = {owner_key(*key.split("/")) for key in idle ^ self._idle}
        self._idle = idle
        for owner in flipped | read:
            if tracked := self._tracked.get(owner):
                tracked.prober.rest(tracked.settled and tracked.entry.key in idle)

    def _steer(self, tracked: _Tracked, sizing: ServiceDecision) -> None:
        if not self._leading:
            return
        if not tracked.worker:
            reconciler = Reconciler(self._api, self._view, tracked.writer, self.token)
            tracked.worker = Worker(reconciler, self._first_passes, tracked.look_again)
        tracked.worker.steer(tracked.entry, tracked.state, sizing)


def _health(state: ServiceState | None) -> list[tuple[str, bool]]:
    """What a replica can report that calls for a pass. Its load changes all the time."""
    return [(r.status.phase, r.status.stalled) for r in state.replicas] if state else []


@asynccontextmanager
async def running_fleet(api: KubeClient, group: str) -> AsyncIterator[KubeFleet]:
    view, election = ClusterCache(api, group), LeaderElection(api, SYSTEM_NAMESPACE, AUTOSCALER)
    fleet = KubeFleet(api, view, election, await _install_token(api))
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(part.run()) for part in view.mirrors]
        running.append(tasks.create_task(election.run()))
        yield fleet
        for task in running:
            task.cancel()
    await election.resign()


async def _install_token(api: KubeClient) -> str:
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
