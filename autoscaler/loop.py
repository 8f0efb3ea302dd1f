"""The two loops: a decision each second, and the fleet steered towards it more often."""

import asyncio
import logging
import operator
import time
from collections.abc import Set
from contextlib import suppress

from autoscaler.fleets.interface import Fleet, ServiceState
from autoscaler.load import LoadReader
from autoscaler.policy.observation import Traffic
from autoscaler.routes import RouteCache, RoutePublisher
from autoscaler.scaler import ServiceScaler

log = logging.getLogger(__name__)
DECIDE_EVERY_S = 1.0
_STEER_EVERY_S = 0.2
_NO_TRAFFIC = Traffic()


class ControlLoop:
    def __init__(self, fleet: Fleet, reader: LoadReader) -> None:
        self.token = fleet.token
        self.board = RoutePublisher()
        self.states: list[ServiceState] = []
        self.sizers: dict[str, ServiceScaler] = {}
        self._fleet, self._reader = fleet, reader
        self._routes = RouteCache(fleet.token)
        self._resized = asyncio.Event()
        self._idle: Set[str] = frozenset()
        self._redecided: set[str] = set()  # since the fleet was last steered

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._keep_steering())
            loops.create_task(self._keep_deciding())

    async def _keep_steering(self) -> None:
        while True:
            if (states := await self._fleet.observe(self._idle)) is not None:
                await self._steer(states)
            await self._pause()

    async def _steer(self, states: list[ServiceState]) -> None:
        """Most services of a large cluster are as they were, and so is what was decided."""
        before, self.states = self.states, states
        redecided, self._redecided = self._redecided, set()
        same = len(states) == len(before) and all(map(operator.is_, states, before))
        if not same or not self.board.table:
            self.board.publish(self._routes.build(states))
        elif not redecided:
            return
        unchanged = set(map(id, before))
        for state in states:
            key = state.service.key
            due = key in redecided or id(state) not in unchanged
            if due and (sizer := self.sizers.get(key)) and sizer.sizing:
                await self._fleet.apply(state, sizer.sizing)

    async def _pause(self) -> None:
        """Where a start takes a second or two, a whole pause before and after it would show."""
        pause_s = self._fleet.first_start_s / 100
        if pause_s > _STEER_EVERY_S or not any(state.starting for state in self.states):
            pause_s = _STEER_EVERY_S
        with suppress(TimeoutError):
            await asyncio.wait_for(self._resized.wait(), pause_s)
        self._resized.clear()

    async def _keep_deciding(self) -> None:
        while True:
            began_s = time.monotonic()
            reading = await self._reader.read(self._fleet.gateways())
            known, self.sizers = self.sizers, {}
            for state in self.states:
                key = state.service.key
                sizer = self.sizers[key] = known.get(key) or ServiceScaler(
                    self._fleet.first_start_s
                )
                last = sizer.sizing
                before = last.total.replicas if last else state.size
                traffic = reading.traffic.get(key, _NO_TRAFFIC)
                canary = reading.canaries.get(key, _NO_TRAFFIC)
                replicas, reason = sizer.decide(
                    state, traffic, canary, reading.metrics_complete, began_s
                ).total
                if sizer.sizing != last:
                    self._redecided.add(key)
                if replicas != before and state.is_leader:
                    log.info("%s: %d -> %d replicas: %s", key, before, replicas, reason)
                    self._resized.set()
            self._idle = self.sizers.keys() - reading.traffic.keys()
            await asyncio.sleep(began_s + DECIDE_EVERY_S - time.monotonic())
