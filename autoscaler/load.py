"""Reads every gateway's load counters, and turns them into each service's traffic."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from autoscaler.policy.gateways import GatewayLoad
from autoscaler.policy.observation import Traffic
from serve.protocol import LoadCounters, LoadReport

_TIMEOUT_S = 0.8  # under the second between two readings, so a hung gateway delays nothing
_COUNTERS = (
    "arrivals",
    "refusals",
    "failures",
    "completions",
    "service_seconds",
    "running_seconds",
    "waiting_seconds",
)


class LoadReading(NamedTuple):
    """The traffic since the previous reading, summed over the gateways that answered."""

    traffic: dict[str, Traffic]  # by service key; idle services are left out
    canary_traffic: dict[str, Traffic]  # the part of `traffic` that was meant for a canary
    metrics_complete: bool  # there are gateways, and every one answered
    gateways: dict[str, GatewayLoad]  # the own load of each that answered, by its URL


class LoadReader:
    """Polls the gateways, and keeps the last report of each to compute rates from."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._last_reports: dict[str, LoadReport] = {}  # by the gateway's URL

    async def read(self, urls: Sequence[str]) -> LoadReading:
        reports = await asyncio.gather(*map(self._fetch, urls))
        reading = LoadReading({}, {}, metrics_complete=bool(reports) and all(reports), gateways={})
        self._last_reports = {url: r for url, r in self._last_reports.items() if url in urls}
        for url, report in zip(urls, reports, strict=True):
            if not report:
                continue
            before = self._last_reports.get(url)
            self._last_reports[url] = report
            reading.gateways[url] = _gateway_load(before, report)
            _add_traffic(reading.traffic, _active_traffic(before, report))
            canaries_before = _canary_report(before) if before else None
            canary_traffic = _active_traffic(canaries_before, _canary_report(report))
            _add_traffic(reading.canary_traffic, canary_traffic)
        return reading

    async def _fetch(self, url: str) -> LoadReport | None:
        """Returns a gateway's report, or None if it does not give one in time."""
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                async with self._session.get(f"{url}/load") as response:
                    if response.status != HTTPStatus.NOT_FOUND:
                        response.raise_for_status()
                        return LoadReport.from_json(await response.read())
                # During an upgrade, the gateways of the first release have no /load.
                async with self._session.get(f"{url}/metrics?only=load") as response:
                    return _report_from_metrics(await response.text())
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None


def traffic_between(before: LoadReport | None, after: LoadReport) -> dict[str, Traffic]:
    """Turns two reports of one gateway into each service's rates.

    The elapsed time is the gateway's own, so a late or missed reading distorts nothing. Without an
    earlier report from the same process, only the gauges are known.
    """
    if not before or before.boot_id != after.boot_id or before.uptime_s >= after.uptime_s:
        return {key: _gauges_only(load) for key, load in after.services.items()}
    elapsed_s = after.uptime_s - before.uptime_s
    return {
        key: _rates(before.services.get(key, LoadCounters()), load, elapsed_s)
        for key, load in after.services.items()
    }


def extrapolate_traffic(traffic: Traffic, running_on_replicas: int) -> Traffic:
    """Scales partial traffic up to the number of requests that the replicas say they run.

    The difference came through gateways that cannot be read, and is assumed to be like the rest.
    """
    if running_on_replicas <= traffic.running:
        return traffic
    if traffic.running:
        return Traffic._make(value * running_on_replicas / traffic.running for value in traffic)
    return traffic._replace(mean_running=running_on_replicas, running=running_on_replicas)


def _gateway_load(before: LoadReport | None, after: LoadReport) -> GatewayLoad:
    cpu_share = None
    if (
        before
        and before.boot_id == after.boot_id
        and before.uptime_s < after.uptime_s
        and before.cpu_seconds is not None
        and after.cpu_seconds is not None
    ):
        cpu_share = (after.cpu_seconds - before.cpu_seconds) / (after.uptime_s - before.uptime_s)
    requests = sum(load.running + load.waiting for load in after.services.values())
    return GatewayLoad(cpu_share, after.memory_share, requests)


def _gauges_only(load: LoadCounters) -> Traffic:
    return Traffic(
        mean_running=load.running,
        mean_waiting=load.waiting,
        running=load.running,
        waiting=load.waiting,
    )


def _rates(before: LoadCounters, after: LoadCounters, elapsed_s: float) -> Traffic:
    if any(getattr(after, counter) < getattr(before, counter) for counter in _COUNTERS):
        before = LoadCounters()  # a counter reset: the service was deleted and created again
    return Traffic(
        arrivals_per_s=(after.arrivals - before.arrivals) / elapsed_s,
        refusals_per_s=(after.refusals - before.refusals) / elapsed_s,
        failures_per_s=(after.failures - before.failures) / elapsed_s,
        completions_per_s=(after.completions - before.completions) / elapsed_s,
        service_s_per_s=(after.service_seconds - before.service_seconds) / elapsed_s,
        mean_running=(after.running_seconds - before.running_seconds) / elapsed_s,
        mean_waiting=(after.waiting_seconds - before.waiting_seconds) / elapsed_s,
        running=after.running,
        waiting=after.waiting,
    )


def _active_traffic(before: LoadReport | None, after: LoadReport) -> dict[str, Traffic]:
    """Returns `traffic_between` for only the services that have any traffic."""
    previous = before.services if before else {}
    active = {
        key: load
        for key, load in after.services.items()
        if load.running or load.waiting or load != previous.get(key)
    }
    by_service = traffic_between(before, after._replace(services=active))
    return {key: traffic for key, traffic in by_service.items() if any(traffic)}


def _canary_report(report: LoadReport) -> LoadReport:
    return report._replace(services=report.canaries)


def _add_traffic(totals: dict[str, Traffic], more: dict[str, Traffic]) -> None:
    for key, traffic in more.items():
        total = totals.get(key, Traffic())
        totals[key] = Traffic._make(a + b for a, b in zip(total, traffic, strict=True))


def _report_from_metrics(text: str) -> LoadReport:
    """Builds a load report from a gateway's Prometheus metrics. Raises `ValueError`."""
    uptime = None
    values: dict[str, dict[str, float]] = defaultdict(dict)  # by service key, then by metric
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name, labels = sample.name.removeprefix("headrace_gateway_"), sample.labels
            if name == "uptime_seconds" and "boot_id" in labels:
                uptime = sample
            elif "namespace" in labels and "service" in labels:
                key = f"{labels['namespace']}/{labels['service']}"
                values[key][name.removesuffix("_total")] = sample.value
    if not uptime:
        raise ValueError("these are not a gateway's metrics")

    def counters(prefix: str) -> dict[str, LoadCounters]:
        return {
            key: LoadCounters._make(metrics.get(prefix + f, 0) for f in LoadCounters._fields)
            for key, metrics in values.items()
            if f"{prefix}arrivals" in metrics
        }

    return LoadReport(uptime.labels["boot_id"], uptime.value, counters(""), counters("canary_"))
