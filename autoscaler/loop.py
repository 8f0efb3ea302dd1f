"""Runs the autoscaler's control loop: observe, recommend, allocate, reconcile.

- Observe asks the fleet which services have changed, and publishes their routes to the gateways.
- Recommend reads the gateways' load, and has each service's scaler decide its replica count.
- Allocate shares the GPUs that exist among the services.
- Reconcile hands the fleet each service whose state, decision or grant has changed.

Recommend runs once a second in a task of its own, so that a gateway that is slow to answer does not
keep a new replica out of the routes.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field

from autoscaler.fleets.interface import Fleet, ServiceState
from autoscaler.load import LoadReader, LoadReading
from autoscaler.policy.observation import Traffic
from autoscaler.pool.model import Cause, Preemption
from autoscaler.pool.pool import GpuPool
from autoscaler.pool.reasons import explain_preemption
from autoscaler.routes import RoutePublisher, assign_bare_names, build_route
from autoscaler.scaler import ServiceScaler
from serve.protocol import Route

log = logging.getLogger(__name__)
_RECOMMEND_EVERY_S = 1.0
_OBSERVE_EVERY_S = 0.2
_OBSERVATIONS_PER_START = 100
_NO_TRAFFIC = Traffic()


@dataclass
class PreemptionLog:
    """The replicas of one service that have given way since this autoscaler started."""

    last: Preemption
    last_s: float  # on the event loop's clock
    counts: Counter[Cause] = field(default_factory=Counter)


class ControlLoop:
    """Holds each service's state, route and scaler by its key, `namespace/name`."""

    def __init__(self, fleet: Fleet, load_reader: LoadReader) -> None:
        self.fleet = fleet
        self.publisher = RoutePublisher()
        self.states: Mapping[str, ServiceState] = {}  # the oldest service first
        self.scalers: dict[str, ServiceScaler] = {}
        self.pool = GpuPool()
        self.preemptions: dict[str, PreemptionLog] = {}
        self._load_reader = load_reader
        self._routes: dict[str, Route] = {}
        self._dirty: set[str] = set()  # the state, decision or grant changed since its reconcile
        self._idle: Set[str] = frozenset()  # no gateway shows any traffic
        self._resized = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._observe_and_reconcile_forever())
            tasks.create_task(self._recommend_forever())

    async def _observe_and_reconcile_forever(self) -> None:
        while True:
            changed = await self._observe()
            if changed is not None:
                self._publish_routes(changed | self._allocate())
                self._reconcile()
            await self._sleep_until_next_observation()

    async def _recommend_forever(self) -> None:
        clock = asyncio.get_running_loop()
        while True:
            began_s = clock.time()
            reading = await self._load_reader.read(self.fleet.gateway_urls())
            self._recommend(reading, began_s)
            await asyncio.sleep(began_s + _RECOMMEND_EVERY_S - clock.time())

    async def _observe(self) -> Set[str] | None:
        """Takes the fleet's states, and returns the keys of those that changed, once it has all."""
        observed = await self.fleet.observe(self._idle)
        if observed is None:
            return None
        self.states = observed.states
        self._dirty |= observed.changed
        return observed.changed

    def _publish_routes(self, changed: Set[str]) -> None:
        for key in changed:
            if key in self.states:
                grant = self.pool.grants.get(key)
                lacks_gpus = grant.waiting if grant else 0
                self._routes[key] = build_route(self.states[key], self.fleet.token, lacks_gpus)
            else:
                self._routes.pop(key, None)
        # Gateways wait for a first table, even that of a fleet without services.
        if changed or not self.publisher.table:
            self.publisher.publish(assign_bare_names(self._routes[key] for key in self.states))

    def _recommend(self, reading: LoadReading, now_s: float) -> None:
        """Decides every service's replica count, and marks those whose decision changed."""
        self.scalers = {
            key: self.scalers.get(key) or ServiceScaler(self.fleet.first_start_s)
            for key in self.states
        }
        for key, state in self.states.items():
            scaler = self.scalers[key]
            previous = scaler.decision
            decision = scaler.decide(
                state,
                reading.traffic.get(key, _NO_TRAFFIC),
                reading.canary_traffic.get(key, _NO_TRAFFIC),
                reading.metrics_complete,
                now_s,
            )
            target = scaler.learnt_target
            if target and target.stored and target.stored != state.learnt and state.is_leader:
                self.fleet.store_learnt(state, target.stored)
            if decision != previous:
                self._dirty.add(key)
            old_count = previous.total.replicas if previous else state.size
            new_count, reason = decision.total.replicas, decision.total.reason
            if new_count != old_count and state.is_leader:
                log.info("%s: %d -> %d replicas: %s", key, old_count, new_count, reason)
                self._resized.set()
        self._idle = self.states.keys() - reading.traffic.keys()

    def _allocate(self) -> Set[str]:
        """Shares the GPUs, and returns the keys of the services whose grant changed."""
        now_s = asyncio.get_running_loop().time()
        for key in self._dirty:
            state, scaler = self.states.get(key), self.scalers.get(key)
            if not state:
                self.pool.remove(key)
                self.preemptions.pop(key, None)
            elif scaler:
                self.pool.update(state, scaler.decision, scaler.start_s)
            else:
                self.pool.update(state, None, self.fleet.first_start_s)
        changed = self.pool.allocate(self.fleet.gpus, now_s)
        self._dirty |= changed
        for key, preemption in self.pool.new_preemptions:
            log.info("%s: %s", key, explain_preemption(preemption))
            entry = self.preemptions.setdefault(key, PreemptionLog(preemption, now_s))
            entry.last, entry.last_s = preemption, now_s
            entry.counts[preemption.cause] += 1
        return changed

    def _reconcile(self) -> None:
        """Hands each dirty service to the fleet. A new one waits for its first decision."""
        dirty, self._dirty = self._dirty, set()
        for key in dirty:
            state, scaler, grant = (
                self.states.get(key),
                self.scalers.get(key),
                self.pool.grants.get(key),
            )
            if state and scaler and scaler.decision:
                decision = grant.limit(scaler.decision) if grant else scaler.decision
                self.fleet.reconcile(state, decision, grant)

    async def _sleep_until_next_observation(self) -> None:
        """Sleeps for one period, or until a replica count changes.

        It polls faster while a local replica starts, so that polling does not add to a cold start
        of a second or two.
        """
        sleep_s = _OBSERVE_EVERY_S
        if any(state.starting for state in self.states.values()):
            sleep_s = min(sleep_s, self.fleet.first_start_s / _OBSERVATIONS_PER_START)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._resized.wait(), sleep_s)
        self._resized.clear()
