"""Simulates prefix-cache hits for the Mooncake trace on 8 replicas of 1,000 blocks."""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles

from benchmarks.speed.row import MOONCAKE_VARIABLE, CannotRun, Figure
from loadtest.results import Run
from loadtest.simulator.simulation import SimulationSetup, simulate
from loadtest.traces import read_trace
from loadtest.workload import BLOCK_TOKENS, Lengths
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    """Runs each routing rule once, since the simulator is deterministic."""
    if not (trace := os.environ.get(MOONCAKE_VARIABLE)):
        raise CannotRun("give --mooncake conversation_trace.jsonl, from kvcache-ai/Mooncake")
    workload = read_trace(Path(trace), Lengths(), seed=0)
    profile = LatencyProfile(memory_tokens=1000 * BLOCK_TOKENS)

    def run(by_prefix: bool) -> Run:
        service = ServiceSpec("demo", "default", "demo", "", Scaling(8, 8), by_prefix=by_prefix)
        return simulate(SimulationSetup(service, profile, start_s=0), workload)

    by_prefix, least_loaded = run(by_prefix=True), run(by_prefix=False)
    for name, unit, value_of in (("hit rate", "%", _hit_percent), ("p99 first token", "s", _p99_s)):
        yield Figure(name, unit, [value_of(by_prefix)], "least-loaded", [value_of(least_loaded)])


def _hit_percent(run: Run) -> float:
    return 100 * (run.prefix_hit_rate or 0)


def _p99_s(run: Run) -> float:
    return quantiles([outcome.first_token_s for outcome in run.outcomes], n=100)[-1]
