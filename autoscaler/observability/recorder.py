"""Samples every service into its history, for the dashboard."""

import asyncio
import math
import time
from contextlib import suppress

import aiohttp

from autoscaler.fleets.interface import ServiceState
from autoscaler.loop import ControlLoop
from autoscaler.observability.history import SAMPLE_EVERY_S, HistorySample, ServiceHistory
from autoscaler.observability.status import current_decision, current_scaling
from autoscaler.policy.observation import Traffic

_TIMEOUT = aiohttp.ClientTimeout(total=1)
_BATCH_SIZE = 250


class HistoryRecorder:
    """Adds a sample to each service's history every `SAMPLE_EVERY_S`."""

    def __init__(self, loop: ControlLoop, session: aiohttp.ClientSession) -> None:
        self.histories: dict[str, ServiceHistory] = {}  # by service key
        self._loop, self._session = loop, session

    async def run(self) -> None:
        while True:
            gateway_urls = self._loop.fleet.gateway_urls()
            reports = await asyncio.gather(*map(self._fetch_first_token_times, gateway_urls))
            now_s = time.time()
            self.histories = {
                key: self.histories.get(key) or ServiceHistory(now_s) for key in self._loop.states
            }
            states = list(self._loop.states.values())
            # In batches, so that a large cluster's cost is spread over the period.
            batch_count = max(1, math.ceil(len(states) / _BATCH_SIZE))
            for batch in range(batch_count):
                for state in states[batch::batch_count]:
                    key = state.service.key
                    with self._loop.errors.catch(key, "record its history"):
                        first_token_times_s = [t for report in reports for t in report.get(key, ())]
                        self._record(state, first_token_times_s, now_s)
                await asyncio.sleep(SAMPLE_EVERY_S / batch_count)

    def _record(self, state: ServiceState, first_token_times_s: list[float], now_s: float) -> None:
        key = state.service.key
        scaler = self._loop.scalers.get(key)
        decision, scaling = current_decision(state, scaler), current_scaling(state, scaler)
        # The reason moves on every second, and the history is to show the one that resized it.
        if scaler and scaler.last_resize and scaler.last_resize.replicas == decision.replicas:
            decision = scaler.last_resize
        traffic = scaler.traffic if scaler else Traffic()
        concurrency = traffic.mean_running + traffic.mean_waiting
        sample = HistorySample(
            load=traffic.arrivals_per_s if scaling.metric == "rps" else concurrency,
            capacity=scaling.target * len(state.ready),
            ready=len(state.ready),
            paid=sum(replica.placed for replica in state.replicas),
            desired=decision.replicas,
            waiting=traffic.mean_waiting,
            first_token_p50_s=_quantile(first_token_times_s, 0.5),
            first_token_p95_s=_quantile(first_token_times_s, 0.95),
        )
        self.histories[key].add(
            now_s, sample, decision, state.service.scaling.max_replicas, state.gpus
        )

    async def _fetch_first_token_times(self, gateway_url: str) -> dict[str, list[float]]:
        """Returns a gateway's recent times to first token, in seconds, by service key."""
        with suppress(aiohttp.ClientError, TimeoutError, TypeError, ValueError):
            async with self._session.get(
                f"{gateway_url}/first-tokens", timeout=_TIMEOUT, raise_for_status=True
            ) as response:
                return dict(await response.json())
        return {}


def _quantile(values: list[float], fraction: float) -> float:
    if not values:
        return math.nan
    return sorted(values)[math.ceil(fraction * len(values)) - 1]
