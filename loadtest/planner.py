"""Searches, by simulation, for the cheapest replica bounds and target that meet an objective."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from loadtest.results import Objective
from loadtest.simulator.simulation import SimulationSetup, simulate
from loadtest.summary import replica_seconds
from loadtest.workload import Workload, shuffled
from manifests.spec import Scaling

_TARGETS = (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
# The values of minReplicas to try, as shares of the smallest fixed fleet that meets the objective.
_MIN_REPLICAS_SHARES = (0.25, 0.5, 0.75)
_SEARCH_SEEDS = 3  # each costs a run for most settings tried, and a later one only for a few


class Settings(NamedTuple):
    """The fields of a manifest that a plan sets."""

    min_replicas: int
    max_replicas: int
    scale_target: int

    def applied_to(self, scaling: Scaling) -> Scaling:
        """Returns how a manifest scales once it states these fields, and keeps all else."""
        return replace(
            scaling,
            min_replicas=self.min_replicas,
            max_replicas=self.max_replicas,
            metric="concurrency",
            target=self.scale_target,
            objective=scaling.objective and replace(scaling.objective, target_is_ceiling=True),
        )


class Candidate(NamedTuple):
    """Scaling settings and their simulated result. The fields are the keys of `plan --json`."""

    min_replicas: int
    max_replicas: int
    scale_target: int
    replica_seconds: float  # on the first seed, so that all candidates are compared on one load
    slo_attainment: float  # the lowest of its seeds
    seeds: int  # how many it was simulated on


class Checks(NamedTuple):
    """What a plan's answer had to pass. The fields are keys of `plan --json`."""

    search_seeds: list[int]
    confirm_seeds: list[int]
    required_attainment: float  # on each of them: the objective's, and the margin
    shuffled: bool  # the load does not depend on the seed, so later seeds shuffled its requests

    def describe(self, attained: str) -> str:
        """Says which seeds an answer was tried on. `attained` is a sentence on how it did there."""

        def span(seeds: list[int]) -> str:
            return f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"

        confirmed = f"confirmed on {span(self.confirm_seeds)}" if self.confirm_seeds else ""
        text = f"It was found on {span(self.search_seeds)} and {confirmed or 'tried on no other'}. "
        text += attained
        if self.shuffled:
            text += (
                " This load's arrival times are the same on every seed, which only shuffled "
                "neighbouring requests. To allow for a busier day, add --rate-scale 1.2."
            )
        return text


class CapacityPlan(NamedTuple):
    """The result of a search."""

    best: Candidate | None  # None when nothing meets the objective
    fixed: Candidate  # the smallest fixed fleet that meets it, or else the largest tried
    curve: list[Candidate]  # the Pareto frontier of cost and attainment, cheapest first
    checks: Checks


class _Trials:
    """Simulates settings on a series of seeds, and keeps the results.

    Each run begins with minReplicas ready, as a service does that has been idle.
    """

    def __init__(
        self,
        setup: SimulationSetup,
        draw: Callable[[int], Workload],
        first_seed: int,
        objective: Objective,
        on_run: Callable[[Candidate], None],
    ) -> None:
        self.shuffled = False
        self.results: dict[Settings, Candidate] = {}
        self._setup, self._draw, self._objective, self._on_run = setup, draw, objective, on_run
        self._first_seed, self._first_workload = first_seed, draw(first_seed)

    def reach(self, settings: Settings, attainment: float, seeds: int) -> bool:
        """Returns whether settings reach an attainment on so many seeds. It stops at a miss."""
        result = self.results.get(settings) or self._run_next_seed(settings)
        while result.slo_attainment >= attainment and result.seeds < seeds:
            result = self._run_next_seed(settings)
        return result.slo_attainment >= attainment

    def _run_next_seed(self, settings: Settings) -> Candidate:
        before = self.results.get(settings)
        scaling = settings.applied_to(self._setup.service.scaling)
        setup = replace(self._setup, service=replace(self._setup.service, scaling=scaling))
        run = simulate(setup, self._workload(before.seeds if before else 0))
        # A light load may have no request on some seed, and then none was missed.
        met = sum(map(self._objective.met_by, run.outcomes))
        attainment = met / len(run.outcomes) if run.outcomes else 1.0
        if before:
            lowest = min(before.slo_attainment, attainment)
            result = before._replace(slo_attainment=lowest, seeds=before.seeds + 1)
        else:
            result = Candidate(*settings, replica_seconds(run.samples), attainment, seeds=1)
        self.results[settings] = result
        self._on_run(result)
        return result

    def _workload(self, index: int) -> Workload:
        if not index:
            return self._first_workload
        seed = self._first_seed + index
        workload = self._draw(seed)  # drawn anew for each run, since all seeds' may not fit memory
        if workload != self._first_workload:
            return workload
        self.shuffled = True
        return shuffled(workload, seed)


def make_plan(
    setup: SimulationSetup,
    draw: Callable[[int], Workload],
    objective: Objective,
    replica_limit: int,
    seeds: range,
    margin: float,
    on_run: Callable[[Candidate], None] = lambda _: None,
) -> CapacityPlan:
    """Finds the smallest fixed fleet that meets the objective, then cheaper settings around it.

    The first seeds guide the search, and an answer must then hold on all the others. `margin` is
    the share of the way from the objective to the largest fleet's attainment that it must go.
    """
    max_target = setup.service.container_concurrency or setup.profile.max_sequences
    targets = [target for target in _TARGETS if target <= max_target]
    trials = _Trials(setup, draw, seeds[0], objective, on_run)
    search_seeds = min(_SEARCH_SEEDS, len(seeds))

    def fixed_fleet(size: int) -> Settings:
        return Settings(size, size, min(16, max_target))

    largest = fixed_fleet(replica_limit)

    def required() -> float:
        # Some requests may miss on any fleet, as long prompts do. No margin is asked of those.
        attainable = max(objective.attainment, trials.results[largest].slo_attainment)
        return min(attainable, objective.attainment + margin * (attainable - objective.attainment))

    def holds(settings: Settings, seed_count: int = search_seeds) -> bool:
        return trials.reach(settings, required(), seed_count)

    def smallest_fixed_size() -> int | None:
        if not trials.reach(largest, objective.attainment, search_seeds):
            return None
        size = bisect_smallest(lambda size: holds(fixed_fleet(size)), replica_limit)
        while size and not holds(fixed_fleet(size), len(seeds)):
            missed = trials.results[fixed_fleet(size)]
            if not trials.reach(largest, objective.attainment, missed.seeds):
                return None
            if missed.slo_attainment < required():
                size += 1
        return size

    def cheapest() -> Settings:
        results = trials.results
        unbeaten = (s for s, result in results.items() if result.slo_attainment >= required())
        return min(unbeaten, key=lambda s: (results[s].replica_seconds, s.max_replicas))

    def promising(settings: Settings) -> bool:
        # Settings that are not the cheapest get further seeds only if the cheaper ones fail.
        return holds(settings, 1) and (settings != cheapest() or holds(settings))

    def search_targets(min_replicas: int, max_replicas: int) -> None:
        # A lower target costs more and misses less, so bisect for the highest that suffices.
        bisect_smallest(
            lambda n: promising(Settings(min_replicas, max_replicas, targets[n - 1])), len(targets)
        )

    def plan(best: Settings | None, fixed: Settings) -> CapacityPlan:
        checks = Checks(
            search_seeds=list(seeds[:search_seeds]),
            confirm_seeds=list(seeds[search_seeds:]),
            required_attainment=required(),
            shuffled=trials.shuffled,
        )
        curve = _frontier(trials.results.values())
        best_result = trials.results[best] if best else None
        return CapacityPlan(best_result, trials.results[fixed], curve, checks)

    size = smallest_fixed_size()
    if size is None:
        return plan(None, largest)
    minimums = {0, 1, *(math.ceil(size * share) for share in _MIN_REPLICAS_SHARES)} - {size}
    for min_replicas in sorted(minimums):
        for max_replicas in sorted({size, min(replica_limit, 2 * size)}):
            search_targets(min_replicas, max_replicas)
    # This ends at the latest with the fixed fleet, which holds on every seed.
    while not holds(best := cheapest(), len(seeds)):
        for target in targets:
            if target < best.scale_target and promising(best._replace(scale_target=target)):
                break
    return plan(best, fixed_fleet(size))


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
    for candidate in sorted(
        candidates, key=lambda c: (c.replica_seconds, -c.seeds, -c.slo_attainment)
    ):
        if not frontier or candidate.slo_attainment > frontier[-1].slo_attainment:
            frontier.append(candidate)
    return frontier
