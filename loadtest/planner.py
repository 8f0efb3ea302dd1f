"""Searches the simulator for the cheapest bounds and target that meet an objective."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from autoscaler.policy.policy import Policy
from loadtest.results import Objective
from loadtest.simulator.simulation import Setup, simulate
from loadtest.summary import replica_seconds
from loadtest.workload import Workload
from manifests.spec import Scaling

_TARGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MINIMUM_SHARES = (0.25, 0.5, 0.75)  # of the smallest fixed fleet that meets the objective


class Candidate(NamedTuple):
    min_replicas: int
    max_replicas: int
    scale_target: int
    replica_seconds: float
    slo_attainment: float


class CapacityPlan(NamedTuple):
    best: Candidate | None  # None when nothing meets the objective
    fixed: Candidate  # the smallest fixed fleet that meets it, or else the largest tried
    curve: list[Candidate]  # those that no cheaper one beats, cheapest first


def make_plan(
    setup: Setup,
    workload: Workload,
    objective: Objective,
    most_replicas: int,
    tried: Callable[[Candidate], None] = lambda _: None,
) -> CapacityPlan:
    """Each run begins with its minimum ready, as a service does that has been idle."""
    service = setup.service
    limit = service.container_concurrency or setup.profile.max_sequences
    results: dict[tuple[int, int, int], Candidate] = {}

    def run(low: int, high: int, target: int) -> Candidate:
        if (key := (low, high, target)) not in results:
            scaled = replace(service, scaling=Scaling(low, high, "concurrency", target))
            done = simulate(replace(setup, service=scaled), workload, Policy())
            attainment = sum(map(objective.met_by, done.outcomes)) / len(done.outcomes)
            results[key] = Candidate(*key, replica_seconds(done.samples), attainment)
            tried(results[key])
        return results[key]

    def meets(candidate: Candidate) -> bool:
        return candidate.slo_attainment >= objective.attainment

    def fixed(size: int) -> Candidate:
        return run(size, size, min(16, limit))

    size = smallest(lambda size: meets(fixed(size)), most_replicas)
    if size is None:
        return CapacityPlan(None, fixed(most_replicas), _frontier(results.values()))
    targets = [target for target in _TARGETS if target <= limit]
    for low in sorted({0, 1, *(math.ceil(size * share) for share in _MINIMUM_SHARES)} - {size}):
        for high in sorted({size, min(most_replicas, 2 * size)}):
            # A lower target costs more and misses less, so bisect for the highest that meets.
            descending = targets[::-1]
            smallest(lambda n: meets(run(low, high, descending[n - 1])), len(targets))  # noqa: B023
    best = min(filter(meets, results.values()), key=lambda c: (c.replica_seconds, c.max_replicas))
    return CapacityPlan(best, fixed(size), _frontier(results.values()))


def smallest(holds: Callable[[int], bool], most: int) -> int | None:
    """The least of 1 to `most` for which `holds`, which must hold for all above it too."""
    if not holds(most):
        return None
    low, high = 0, most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _frontier(candidates: Iterable[Candidate]) -> list[Candidate]:
    curve: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (c.replica_seconds, -c.slo_attainment)):
        if not curve or candidate.slo_attainment > curve[-1].slo_attainment:
            curve.append(candidate)
    return curve
