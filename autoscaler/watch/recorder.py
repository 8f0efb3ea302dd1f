"""Samples every service for the dashboard."""

import asyncio
import math
import time
from contextlib import suppress

import aiohttp

from autoscaler.control import Controller
from autoscaler.fleet import Fleet, ServiceState
from autoscaler.policy.observation import Traffic
from autoscaler.watch.describe import decision_of
from autoscaler.watch.history import SAMPLE_EVERY_S, History, Sample

_TIMEOUT = aiohttp.ClientTimeout(total=1)


class Recorder:
    def __init__(
        self, controller: Controller, fleet: Fleet, session: aiohttp.ClientSession
    ) -> None:
        self.histories: dict[str, History] = {}
        self.fleet = fleet
        self._controller, self._session = controller, session

    async def run(self) -> None:
        while True:
            reports = await asyncio.gather(*map(self._first_tokens, self.fleet.gateways()))
            known, self.histories, now_s = self.histories, {}, time.time()
            for state in self._controller.states:
                key = state.service.key
                history = self.histories[key] = known.get(key) or History(now_s)
                sizer = self._controller.sizers.get(key)
                decision, traffic = (
                    decision_of(state, sizer),
                    sizer.whole.traffic if sizer else Traffic(),
                )
                took_s = sorted(took for report in reports for took in report.get(key, ()))
                sample = _sample(state, traffic, decision.replicas, took_s)
                if sizer and sizer.last_change.replicas == decision.replicas:
                    decision = sizer.last_change
                history.add(now_s, sample, decision, state.service.scaling.max_replicas)
            await asyncio.sleep(SAMPLE_EVERY_S)

    async def _first_tokens(self, gateway: str) -> dict[str, list[float]]:
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.get(
                f"{gateway}/first-tokens", timeout=_TIMEOUT, raise_for_status=True
            ) as response:
                return dict(await response.json())
        return {}


def _sample(state: ServiceState, traffic: Traffic, desired: int, took_s: list[float]) -> Sample:
    scaling, ready = state.service.scaling, len(state.ready)
    concurrency = traffic.mean_running + traffic.mean_waiting
    load = traffic.arrivals_per_s if scaling.metric == "rps" else concurrency
    quantiles = [took_s[math.ceil(q * len(took_s)) - 1] for q in (0.5, 0.95)] if took_s else []
    counts = ready, len(state.replicas), desired
    return Sample(load, scaling.target * ready, *counts, traffic.mean_waiting, *quantiles)
