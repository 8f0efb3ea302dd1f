"""Measures one autoscaler with 1,000 services on a real API server, beside the same with 100."""

import asyncio
import re
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import psutil

from benchmarks.speed.api_writes import autoscaler_writes
from benchmarks.speed.cluster import BenchmarkCluster, running_headrace
from benchmarks.speed.row import CannotRun, Figure
from tests.testbed import kube

FEW, MANY = 100, 1000
RUN_S = 60  # long enough for a resync of every service, however idle it is
_QUIET_S, _MAX_SETTLING_S = 5, 300
_ANY_WRITES = re.compile(
    r'^apiserver_request_total{.*,resource="(?!leases")\w+".*'
    r'verb="(?:APPLY|DELETE|PATCH|POST|PUT)".* (\S+)$',
    re.M,
)


class AutoscalerUsage(NamedTuple):
    """What the autoscaler used during one run."""

    cpu_s: float  # in each second
    busiest_cpu_s: float
    writes: float
    resident_mb: float


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    if not kube.has_tools():
        raise CannotRun(kube.NEEDS)
    with kube.running(scratch / "cluster", []) as cluster, running_headrace(cluster) as services:
        few, many = (_runs_at(count, runs, services) for count in (FEW, MANY))
    cpu_s = [run.cpu_s for run in many]
    yield Figure("CPU each second", "s", cpu_s, f"at {FEW}", [run.cpu_s for run in few])
    yield Figure("in the busiest second", "s", [run.busiest_cpu_s for run in many])
    writes = sum(run.writes for run in few + many)
    yield Figure("its API writes, other than of the Lease", "", [writes])
    yield Figure("resident", "MB", [run.resident_mb for run in many])


def _runs_at(count: int, runs: int, services: BenchmarkCluster) -> list[AutoscalerUsage]:
    asyncio.run(services.grow(count))
    with services.traffic():
        _wait_for_writes_to_stop(services.cluster)
        return [_run(services) for _ in range(runs)]


def _run(services: BenchmarkCluster) -> AutoscalerUsage:
    process = psutil.Process(services.autoscaler.process.pid)
    writes, readings = autoscaler_writes(services.cluster), []
    for _ in range(RUN_S + 1):
        readings.append((time.monotonic(), sum(process.cpu_times()[:2])))
        time.sleep(1)
    cpu_s = [
        (used_s - used_before_s) / (at_s - before_s)
        for (before_s, used_before_s), (at_s, used_s) in pairwise(readings)
    ]
    writes = autoscaler_writes(services.cluster) - writes
    services.check()
    return AutoscalerUsage(
        cpu_s=mean(cpu_s),
        busiest_cpu_s=max(cpu_s),
        writes=writes,
        resident_mb=process.memory_info().rss / 1e6,
    )


def _wait_for_writes_to_stop(cluster: kube.Cluster) -> None:
    """Waits until Kubernetes' own controllers have finished with the new objects.

    If writes never stop, the run goes ahead and counts those that are the autoscaler's.
    """
    deadline_s, before = time.monotonic() + _MAX_SETTLING_S, 0.0
    while time.monotonic() < deadline_s:
        writes = _total_writes(cluster)
        if writes == before:
            return
        before = writes
        time.sleep(_QUIET_S)


def _total_writes(cluster: kube.Cluster) -> float:
    return sum(map(float, _ANY_WRITES.findall(cluster.kubectl("get", "--raw", "/metrics").stdout)))
