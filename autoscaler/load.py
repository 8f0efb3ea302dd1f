"""Reads every gateway's counters and turns them into each service's traffic."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from autoscaler.policy.observation import Traffic
from serve.protocol import LOAD_COUNTERS, KnownLoads, LoadCounters, LoadReport

_TIMEOUT = aiohttp.ClientTimeout(total=0.8)  # within one tick, so a hung gateway delays nothing


class Reading(NamedTuple):
    traffic: dict[str, Traffic]  # of the services that have any
    canaries: dict[str, Traffic]  # the part of it that was meant for a canary
    metrics_complete: bool


class LoadReader:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._previous: dict[str, LoadReport] = {}
        self._known: dict[str, KnownLoads] = {}

    async def read(self, urls: Sequence[str]) -> Reading:
        self._known = {url: self._known.get(url, {}) for url in urls}
        reports = await asyncio.gather(*map(self._fetch, urls))
        previous, self._previous = self._previous, {}
        reading = Reading({}, {}, metrics_complete=bool(reports) and all(reports))
        for url, report in zip(urls, reports, strict=True):
            before = previous.get(url)
            if latest := report or before:
                self._previous[url] = latest
            if report:
                _add(reading.traffic, _busy_between(before, report))
                _add(
                    reading.canaries, _busy_between(before and _canaries(before), _canaries(report))
                )
        return reading

    async def _fetch(self, url: str) -> LoadReport | None:
        try:
            async with self._session.get(f"{url}/metrics?only=load", timeout=_TIMEOUT) as response:
                return LoadReport.from_text(await response.text(), self._known[url])
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None


def _canaries(report: LoadReport) -> LoadReport:
    return report._replace(services=report.canaries)


def _busy_between(before: LoadReport | None, after: LoadReport) -> dict[str, Traffic]:
    known = before.services if before else {}
    moved = {
        key: load
        for key, load in after.services.items()
        if load.running or load.waiting or load != known.get(key)
    }
    traffic = traffic_between(before, after._replace(services=moved))
    return {key: its for key, its in traffic.items() if any(its)}


def _add(totals: dict[str, Traffic], more: dict[str, Traffic]) -> None:
    for key, traffic in more.items():
        totals[key] = Traffic(*map(sum, zip(totals.get(key, Traffic()), traffic, strict=True)))


def traffic_between(before: LoadReport | None, after: LoadReport) -> dict[str, Traffic]:
    """Rates by the gateway's own clock, so a late or missed reading distorts nothing."""
    if not before or before.boot_id != after.boot_id or before.uptime_s >= after.uptime_s:
        return {
            key: Traffic(0, 0, 0, 0, load.running, load.waiting, load.running, load.waiting)
            for key, load in after.services.items()
        }
    elapsed_s = after.uptime_s - before.uptime_s
    traffic = {}
    for key, load in after.services.items():
        base = before.services.get(key, LoadCounters())
        changes = [now - then for now, then in zip(load[:LOAD_COUNTERS], base, strict=False)]
        if min(changes) < 0:  # the service was deleted and made again
            changes = list(load[:LOAD_COUNTERS])
        traffic[key] = Traffic(*[change / elapsed_s for change in changes], *load[LOAD_COUNTERS:])
    return traffic


def fill_in(traffic: Traffic, running_on_replicas: int) -> Traffic:
    """Adds what the replicas run for gateways that cannot be read, taken to be like the rest."""
    if running_on_replicas <= traffic.running:
        return traffic
    if traffic.running:
        return Traffic(*(value * running_on_replicas / traffic.running for value in traffic))
    return traffic._replace(mean_running=running_on_replicas, running=running_on_replicas)
