"""Samples every service for the dashboard."""

import asyncio
import math
import time
from contextlib import suppress

import aiohttp

from autoscaler.fleets.interface import Fleet, ServiceState
from autoscaler.loop import ControlLoop
from autoscaler.observability.history import SAMPLE_EVERY_S, HistorySample, ServiceHistory
from autoscaler.observability.status import decision_of
from autoscaler.policy.observation import Traffic

_TIMEOUT = aiohttp.ClientTimeout(total=1)
_MOST_AT_ONCE = 250


class Recorder:
    def __init__(
        self, controller: ControlLoop, fleet: Fleet, session: aiohttp.ClientSession
    ) -> None:
        self.histories: dict[str, ServiceHistory] = {}
        self.fleet = fleet
        self._controller, self._session = controller, session

    async def run(self) -> None:
        while True:
            reports = await asyncio.gather(*map(self._first_tokens, self.fleet.gateways()))
            known, self.histories, now_s = self.histories, {}, time.time()
            states = self._controller.states
            for state in states:
                key = state.service.key
                self.histories[key] = known.get(key) or ServiceHistory(now_s)
            # In parts, so that a large cluster's cost falls evenly on the seconds.
            parts = range(0, len(states), _MOST_AT_ONCE)
            for start in parts or [0]:
                for state in states[start : start + _MOST_AT_ONCE]:
                    took_s = sorted(
                        t for report in reports for t in report.get(state.service.key, ())
                    )
                    self._record(state, self.histories[state.service.key], took_s, now_s)
                await asyncio.sleep(SAMPLE_EVERY_S / max(1, len(parts)))

    def _record(
        self, state: ServiceState, history: ServiceHistory, took_s: list[float], now_s: float
    ) -> None:
        sizer = self._controller.sizers.get(state.service.key)
        decision, traffic = decision_of(state, sizer), sizer.whole.traffic if sizer else Traffic()
        sample = _sample(state, traffic, decision.replicas, took_s)
        if sizer and sizer.last_change.replicas == decision.replicas:
            decision = sizer.last_change
        history.add(now_s, sample, decision, state.service.scaling.max_replicas)

    async def _first_tokens(self, gateway: str) -> dict[str, list[float]]:
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.get(
                f"{gateway}/first-tokens", timeout=_TIMEOUT, raise_for_status=True
            ) as response:
                return dict(await response.json())
        return {}


def _sample(
    state: ServiceState, traffic: Traffic, desired: int, took_s: list[float]
) -> HistorySample:
    scaling, ready = state.service.scaling, len(state.ready)
    concurrency = traffic.mean_running + traffic.mean_waiting
    load = traffic.arrivals_per_s if scaling.metric == "rps" else concurrency
    quantiles = [took_s[math.ceil(q * len(took_s)) - 1] for q in (0.5, 0.95)] if took_s else []
    counts = ready, len(state.replicas), desired
    return HistorySample(load, scaling.target * ready, *counts, traffic.mean_waiting, *quantiles)
