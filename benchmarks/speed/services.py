"""One autoscaler with 1,000 services on a real API server, beside the same with 100."""

import asyncio
import re
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import psutil

from benchmarks.speed.crowd import Crowd, crowd
from benchmarks.speed.row import CannotRun, Figure, Target
from benchmarks.speed.writes import autoscaler_writes
from tests.testbed import kube

FEW, MANY = 100, 1000
RUN_S = 60  # every service is looked at once in this time, however quiet it is
_QUIET_S, _MOST_SETTLING_S = 5, 300
_ANY_WRITES = re.compile(
    r'^apiserver_request_total{.*,resource="(?!leases")\w+".*'
    r'verb="(?:APPLY|DELETE|PATCH|POST|PUT)".* (\S+)$',
    re.M,
)


class Run(NamedTuple):
    cpu_s: float  # in each second
    busiest_cpu_s: float
    writes: float
    resident_mb: float


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    if not kube.has_tools():
        raise CannotRun(kube.NEEDS)
    with kube.running(scratch / "cluster", []) as cluster, crowd(cluster) as services:
        few, many = (_runs_at(count, runs, services) for count in (FEW, MANY))
    cpu_s, budget = [run.cpu_s for run in many], Target("at most", 0.25)
    yield Figure("CPU each second", "s", cpu_s, target=budget)
    yield Figure("in the busiest second", "s", [run.busiest_cpu_s for run in many], target=budget)
    linear = Target("at most", MANY / FEW)
    yield Figure("CPU each second", "s", cpu_s, f"at {FEW}", [run.cpu_s for run in few], linear)
    writes = sum(run.writes for run in few + many)
    yield Figure("its API writes, the Lease apart", "", [writes], target=Target("at most", 0))
    yield Figure("resident", "MB", [run.resident_mb for run in many])


def _runs_at(count: int, runs: int, services: Crowd) -> list[Run]:
    asyncio.run(services.grow(count))
    with services.traffic():
        _let_writes_end(services.cluster)
        return [_run(services) for _ in range(runs)]


def _run(services: Crowd) -> Run:
    process = psutil.Process(services.autoscaler.process.pid)
    writes, readings = autoscaler_writes(services.cluster), []
    for _ in range(RUN_S + 1):
        readings.append((time.monotonic(), sum(process.cpu_times()[:2])))
        time.sleep(1)
    cpu_s = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(readings)]
    writes = autoscaler_writes(services.cluster) - writes
    services.check()
    return Run(mean(cpu_s), max(cpu_s), writes, process.memory_info().rss / 1e6)


def _let_writes_end(cluster: kube.Cluster) -> None:
    """Kubernetes' own controllers take a while over new objects. Writes that go on are counted."""
    deadline_s, before = time.monotonic() + _MOST_SETTLING_S, 0.0
    while (now := _any_writes(cluster)) != before and time.monotonic() < deadline_s:
        before = now
        time.sleep(_QUIET_S)


def _any_writes(cluster: kube.Cluster) -> float:
    return sum(map(float, _ANY_WRITES.findall(cluster.kubectl("get", "--raw", "/metrics").stdout)))
