"""Searches, by simulation, for the cheapest replica bounds and target that meet an objective."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from loadtest.results import Objective
from loadtest.simulator.simulation import SimulationSetup, simulate
from loadtest.summary import replica_seconds
from loadtest.workload import Workload
from manifests.spec import Scaling

_TARGETS = (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
# The values of minReplicas to try, as shares of the smallest fixed fleet that meets the objective.
_MIN_REPLICAS_SHARES = (0.25, 0.5, 0.75)


class Candidate(NamedTuple):
    """Scaling settings and their simulated result. The fields are the keys of `plan --json`."""

    min_replicas: int
    max_replicas: int
    scale_target: int
    replica_seconds: float
    slo_attainment: float


class CapacityPlan(NamedTuple):
    """The result of a search."""

    best: Candidate | None  # None when nothing meets the objective
    fixed: Candidate  # the smallest fixed fleet that meets it, or else the largest tried
    curve: list[Candidate]  # the Pareto frontier of cost and attainment, cheapest first


def make_plan(
    setup: SimulationSetup,
    workload: Workload,
    objective: Objective,
    replica_limit: int,
    on_candidate: Callable[[Candidate], None] = lambda _: None,
) -> CapacityPlan:
    """Finds the smallest fixed fleet that meets the objective, then cheaper settings around it.

    Each run begins with minReplicas ready, as a service does that has been idle.
    """
    max_target = setup.service.container_concurrency or setup.profile.max_sequences
    targets = [target for target in _TARGETS if target <= max_target]
    candidates: dict[tuple[int, int, int], Candidate] = {}

    def evaluate(min_replicas: int, max_replicas: int, target: int) -> Candidate:
        settings = (min_replicas, max_replicas, target)
        if settings not in candidates:
            scaling = Scaling(min_replicas, max_replicas, "concurrency", target)
            service = replace(setup.service, scaling=scaling)
            run = simulate(replace(setup, service=service), workload)
            candidates[settings] = Candidate(
                min_replicas=min_replicas,
                max_replicas=max_replicas,
                scale_target=target,
                replica_seconds=replica_seconds(run.samples),
                slo_attainment=sum(map(objective.met_by, run.outcomes)) / len(run.outcomes),
            )
            on_candidate(candidates[settings])
        return candidates[settings]

    def meets_objective(candidate: Candidate) -> bool:
        return candidate.slo_attainment >= objective.attainment

    def fixed_fleet(size: int) -> Candidate:
        return evaluate(size, size, min(16, max_target))

    def search_targets(min_replicas: int, max_replicas: int) -> None:
        # A lower target costs more and misses less, so bisect for the highest that suffices.
        bisect_smallest(
            lambda n: meets_objective(evaluate(min_replicas, max_replicas, targets[n - 1])),
            len(targets),
        )

    size = bisect_smallest(lambda size: meets_objective(fixed_fleet(size)), replica_limit)
    if size is None:
        return CapacityPlan(None, fixed_fleet(replica_limit), _frontier(candidates.values()))
    minimums = {0, 1, *(math.ceil(size * share) for share in _MIN_REPLICAS_SHARES)} - {size}
    for min_replicas in sorted(minimums):
        for max_replicas in sorted({size, min(replica_limit, 2 * size)}):
            search_targets(min_replicas, max_replicas)
    sufficient = filter(meets_objective, candidates.values())
    best = min(sufficient, key=lambda c: (c.replica_seconds, c.max_replicas))
    return CapacityPlan(best, fixed_fleet(size), _frontier(candidates.values()))


def bisect_smallest(predicate: Callable[[int], bool], limit: int) -> int | None:
    """Returns the smallest number from 1 to `limit` that satisfies `predicate`, if any does.

    Every number above that one must satisfy it too.
    """
    if not predicate(limit):
        return None
    low, high = 0, limit
    while high - low > 1:
        middle = (low + high) // 2
        if predicate(middle):
            high = middle
        else:
            low = middle
    return high


def _frontier(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns the candidates whose attainment no cheaper one reaches, cheapest first."""
    frontier: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (c.replica_seconds, -c.slo_attainment)):
        if not frontier or candidate.slo_attainment > frontier[-1].slo_attainment:
            frontier.append(candidate)
    return frontier
