"""Searches, by simulation, for the fewest GPUs on which every service meets its objective."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

from loadtest.fleet_load import FleetLoad
from loadtest.misses import Explanation, explain_misses
from loadtest.planner import Checks, bisect_smallest
from loadtest.results import Objective
from loadtest.simulator.pool import ServiceRun, as_pool_run, simulate_pool, smallest_possible_pool
from loadtest.simulator.simulation import SimulationSetup
from loadtest.summary import replica_seconds
from loadtest.workload import Workload, shuffled
from manifests.spec import Scaling


class Sizing(NamedTuple):
    """A number of GPUs that suffices, and what it costs. The fields are keys of `plan --json`."""

    gpus: int
    gpu_seconds: float  # on the first seed, like the next
    replica_seconds: float
    slo_attainment: float  # the lowest of any service on any seed
    seeds: int


class PoolTried(NamedTuple):
    """One size of pool that the search ran. The fields are keys of `plan --json`."""

    gpus: int
    seeds: int  # how many it was simulated on
    missed_by: str | None  # the first service to fall short, at which the run was abandoned


@dataclass
class ServicePlan:
    """One service's part of a plan. The fields are keys of `plan --json`."""

    name: str
    namespace: str
    gpus_per_replica: int
    requests: int  # on the first seed
    # These four are from the smallest pool, or else from the runs with GPUs to spare.
    slo_attainment: float  # the lowest of the seeds
    slo_met: bool
    gpu_seconds: float
    peak_gpus: int
    fixed_replicas: int | None  # None if no fixed fleet meets its objective
    problem: str | None  # why it misses its objective even with GPUs to spare


class PoolPlan(NamedTuple):
    """The result of a search. A sizing is None if no number of GPUs suffices in that way."""

    best: Sizing | None  # one pool, shared by the allocator
    alone: Sizing | None  # a cluster on which each service scales alone
    fixed: Sizing | None  # the sum of the smallest fixed fleets
    curve: list[PoolTried]  # the smallest first
    checks: Checks
    services: list[ServicePlan]


class _Figures(NamedTuple):
    """What is kept of one service's run."""

    attainment: float
    replica_seconds: float
    peak_replicas: int


class _Trial(NamedTuple):
    """The result of one run: each service's figures, or else who made it fail."""

    figures: dict[str, _Figures]
    missed_by: str | None = None


def make_pool_plan(
    setups: Sequence[SimulationSetup],
    draw: FleetLoad,
    objectives: Mapping[str, Objective],
    replica_limit: int,
    seeds: range,
    margin: float,
    on_run: Callable[[str], None] = lambda _: None,
) -> PoolPlan:
    """Finds the smallest pool for the manifests as they are, and two sizes to compare it with.

    On each seed a service must go `margin` of the way from its objective to its attainment with
    GPUs to spare. `replica_limit` bounds the fixed fleets. `on_run` is told what is run next.
    """
    search = _Search(setups, draw, objectives, seeds, margin, on_run)
    search.run_with_gpus_to_spare()
    fixed = {s.service.key: search.smallest_fixed_fleet(s, replica_limit) for s in setups}
    best = alone = None
    if not search.problems:
        best, alone = search.smallest_pool(shared=True), search.smallest_pool(shared=False)

    services = []
    trials = best[1] if best else list(search.spare.values())
    for setup in setups:
        service, key = setup.service, setup.service.key
        fleet, why = fixed[key], search.problems.get(key)
        problem = f"{why.cause}; {why.cure}" if why else None
        if why and not fleet:  # then no change to its scaling would help
            problem = (
                f"{why.cause}. Even {replica_limit} fixed replicas miss it; loosen the objective, "
                "shorten the requests, raise --most-replicas, or use faster replicas"
            )
        first, gpus_each = trials[0].figures[key], search.gpus_each[key]
        services.append(
            ServicePlan(
                name=service.name,
                namespace=service.namespace,
                gpus_per_replica=gpus_each,
                requests=len(search.first_workloads[key].requests),
                slo_attainment=min(trial.figures[key].attainment for trial in trials),
                slo_met=not problem,
                gpu_seconds=first.replica_seconds * gpus_each,
                peak_gpus=first.peak_replicas * gpus_each,
                fixed_replicas=fleet[0] if fleet else None,
                problem=problem,
            )
        )
    return PoolPlan(
        best=search.sizing(*best) if best else None,
        alone=search.sizing(*alone) if alone else None,
        fixed=search.fixed_sizing(fixed),
        curve=search.curve(),
        checks=search.checks(),
        services=services,
    )


_Found = tuple[int, list[_Trial]]  # a size, and its trial on each seed


class _Search:
    """Runs the simulations of one plan, and keeps their figures."""

    def __init__(
        self,
        setups: Sequence[SimulationSetup],
        draw: FleetLoad,
        objectives: Mapping[str, Objective],
        seeds: range,
        margin: float,
        on_run: Callable[[str], None],
    ) -> None:
        self.gpus_each = {s.service.key: s.service.gpus * s.service.pods for s in setups}
        self.first_workloads = draw(seeds[0])
        self.spare: dict[int, _Trial] = {}  # by seed; no other seed is used afterwards
        self.problems: dict[str, Explanation] = {}  # of those that miss with GPUs to spare
        self._setups, self._draw, self._objectives = setups, draw, objectives
        self._seeds, self._margin, self._on_run = seeds, margin, on_run
        self._peak_gpus = 0  # with GPUs to spare, on any seed
        self._shuffled = False
        self._shared_trials: dict[int, list[_Trial]] = {}  # by the pool's size
        # All seeds' requests may not fit memory.
        self._workloads = lru_cache(maxsize=2)(self._draw_workloads)

    def run_with_gpus_to_spare(self) -> None:
        """Runs each seed without a limit, up to the first on which some service misses."""
        for seed in self._seeds:
            self._on_run(f"GPUs to spare on seed {seed}")
            runs = simulate_pool(self._setups, self._workloads(seed), None)
            self.spare[seed] = trial = self._completed(runs)
            peak_gpus = as_pool_run("", None, self._setups, runs).peak_gpus()
            self._peak_gpus = max(self._peak_gpus, peak_gpus)
            for setup in self._setups:
                key = setup.service.key
                if trial.figures[key].attainment < self._objectives[key].attainment:
                    why = explain_misses(setup, runs[key].run, self._objectives[key])
                    self.problems[key] = why._replace(cause=f"on seed {seed}, {why.cause}")
            if self.problems:
                return

    def smallest_pool(self, *, shared: bool) -> _Found | None:
        """Returns the fewest GPUs that hold on every seed."""

        def run(gpus: int, seed: int) -> _Trial:
            self._on_run(f"{gpus} GPUs, {'shared' if shared else 'scaling alone'}, on seed {seed}")
            trial = self._trial(self._setups, seed, gpus, shared=shared)
            if shared:
                self._shared_trials.setdefault(gpus, []).append(trial)
            return trial

        least = smallest_possible_pool(self._setups)
        # At the peak of the unlimited runs hardly a replica waits, and at twice that none does.
        enough = max(least, self._peak_gpus)
        return _smallest_on_all_seeds(run, list(self.spare), least, enough, 2 * enough)

    def smallest_fixed_fleet(self, setup: SimulationSetup, replica_limit: int) -> _Found | None:
        """Returns the fewest replicas, at least one, that hold on every seed for one service."""
        service = setup.service
        target = min(16, service.container_concurrency or setup.profile.max_sequences)

        def run(size: int, seed: int) -> _Trial:
            self._on_run(f"{size} fixed replicas of {service.key} on seed {seed}")
            fixed = replace(service, scaling=Scaling(size, size, "concurrency", target))
            return self._trial([replace(setup, service=fixed)], seed, None)

        return _smallest_on_all_seeds(run, list(self.spare), 1, 1, replica_limit)

    def sizing(self, gpus: int, trials: Sequence[_Trial]) -> Sizing:
        """Returns the figures of a size from its trials, the first seed's first."""
        first = trials[0].figures
        return Sizing(
            gpus=gpus,
            gpu_seconds=sum(first[key].replica_seconds * self.gpus_each[key] for key in first),
            replica_seconds=sum(figures.replica_seconds for figures in first.values()),
            slo_attainment=min(f.attainment for trial in trials for f in trial.figures.values()),
            seeds=len(trials),
        )

    def fixed_sizing(self, fleets: Mapping[str, _Found | None]) -> Sizing | None:
        """Returns the sum of the services' fixed fleets, if each has one."""
        found = {key: fleet for key, fleet in fleets.items() if fleet}
        if len(found) < len(fleets):
            return None
        trials = [
            _Trial({key: own[index].figures[key] for key, (_, own) in found.items()})
            for index in range(len(self.spare))
        ]
        gpus = sum(size * self.gpus_each[key] for key, (size, _) in found.items())
        return self.sizing(gpus, trials)

    def curve(self) -> list[PoolTried]:
        return [
            PoolTried(gpus, len(trials), next((t.missed_by for t in trials if t.missed_by), None))
            for gpus, trials in sorted(self._shared_trials.items())
        ]

    def checks(self) -> Checks:
        first, *others = self.spare
        required = min(self._required(key, seed) for key in self._objectives for seed in self.spare)
        return Checks([first], others, required, self._shuffled)

    def _required(self, key: str, seed: int) -> float:
        # Some requests miss on any pool, as in a cold start. No margin is asked of those.
        aim = self._objectives[key].attainment
        attainable = max(aim, self.spare[seed].figures[key].attainment)
        return min(attainable, aim + self._margin * (attainable - aim))

    def _trial(
        self, setups: Sequence[SimulationSetup], seed: int, gpus: int | None, *, shared: bool = True
    ) -> _Trial:
        """Runs one seed, and abandons it as soon as a service has missed too many requests."""
        keys = [setup.service.key for setup in setups]
        workloads = {key: self._workloads(seed)[key] for key in keys}
        judged, misses = Counter[str](), Counter[str]()
        missed_by = None

        def should_stop(runs: Mapping[str, ServiceRun]) -> bool:
            nonlocal missed_by
            for key, result in runs.items():
                if new := result.run.outcomes[judged[key] :]:
                    judged[key] += len(new)
                    misses[key] += len(new) - sum(map(self._objectives[key].met_by, new))
                    count = len(workloads[key].requests)
                    if (count - misses[key]) / count < self._required(key, seed):
                        missed_by = key
                        return True
            return False

        runs = simulate_pool(setups, workloads, gpus, shared=shared, should_stop=should_stop)
        return _Trial({}, missed_by) if missed_by else self._completed(runs)

    def _completed(self, runs: Mapping[str, ServiceRun]) -> _Trial:
        figures = {}
        for key, result in runs.items():
            outcomes, samples = result.run.outcomes, result.run.samples
            met = sum(map(self._objectives[key].met_by, outcomes))
            figures[key] = _Figures(
                attainment=met / len(outcomes) if outcomes else 1.0,
                replica_seconds=replica_seconds(samples),
                peak_replicas=max(sample.replicas for sample in samples),
            )
        return _Trial(figures)

    def _draw_workloads(self, seed: int) -> dict[str, Workload]:
        """Returns a seed's workloads, all as long as the longest, so that costs are comparable."""
        workloads = self.first_workloads
        if seed != self._seeds[0]:
            workloads = self._draw(seed)
            if workloads == self.first_workloads:
                self._shuffled = True
                workloads = {key: shuffled(workload, seed) for key, workload in workloads.items()}
        duration_s = max(workload.duration_s for workload in workloads.values())
        return {key: Workload(some.requests, duration_s) for key, some in workloads.items()}


def _smallest_on_all_seeds(
    run: Callable[[int, int], _Trial], seeds: Sequence[int], least: int, guess: int, limit: int
) -> _Found | None:
    """Returns a size that holds on every seed while the one below does not, up to `limit`.

    A larger size can miss where a smaller one held, so each new size is run on every seed again.
    """
    trial = cache(run)

    def holds(seed: int, size: int) -> bool:
        return not trial(size, seed).missed_by

    size = _smallest_from(partial(holds, seeds[0]), least, guess, limit)
    while size is not None:
        missed = next((seed for seed in seeds if not holds(seed, size)), None)
        if missed is None:
            return size, [trial(size, seed) for seed in seeds]
        size = _smallest_from(partial(holds, missed), size + 1, size + 1, limit)
    return None


def _smallest_from(holds: Callable[[int], bool], least: int, guess: int, limit: int) -> int | None:
    """Goes up from `guess` in doubling steps until a size holds, and then bisects under that."""
    if least > limit:
        return None
    failed, size, step = least - 1, guess, 1
    while not holds(size):
        if size == limit:
            return None
        failed, size, step = size, min(limit, size + step), 2 * step
    above = bisect_smallest(lambda more: holds(failed + more), size - failed)
    return above and failed + above
