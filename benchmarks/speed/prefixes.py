"""Prefix-cache hits on the Mooncake trace, simulated on 8 replicas of 1,000 blocks."""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles

from autoscaler.policy.policy import Policy
from benchmarks.speed.row import MOONCAKE_VARIABLE, CannotRun, Figure, Target
from loadtest.results import Run
from loadtest.simulator.simulation import Setup, simulate
from loadtest.traces import read_trace
from loadtest.workload import BLOCK_TOKENS, Lengths
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    """It is deterministic, so it runs once."""
    if not (trace := os.environ.get(MOONCAKE_VARIABLE)):
        raise CannotRun("give --mooncake conversation_trace.jsonl, from kvcache-ai/Mooncake")
    workload = read_trace(Path(trace), Lengths(), seed=0)
    profile = LatencyProfile(memory_tokens=1000 * BLOCK_TOKENS)

    def run(by_prefix: bool) -> Run:
        service = ServiceSpec("demo", "default", "demo", "", Scaling(8, 8), by_prefix=by_prefix)
        return simulate(Setup(service, profile, start_s=0), workload, Policy())

    both = run(by_prefix=True), run(by_prefix=False)
    ours, theirs = ([100 * (r.prefix_hit_rate or 0)] for r in both)
    yield Figure("hit rate", "%", ours, "least-loaded", theirs, Target("at least", 2))
    ours, theirs = (quantiles([o.first_token_s for o in r.outcomes], n=100)[-1:] for r in both)
    yield Figure("p99 first token", "s", ours, "least-loaded", theirs, Target("at most", 1))
