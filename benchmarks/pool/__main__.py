"""Finds the GPUs that a fleet needs with the pool and without; docs/sharing-gpus.md has the rules.

python -m benchmarks.pool --servegen m-large_clients_10min.csv
"""

import argparse
import gc
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.policy.loads import Demand
from benchmarks.policy.report import print_table
from benchmarks.policy.runs import OBJECTIVE, PROFILE, clairvoyant
from benchmarks.pool.fleets import SEEDS, Fleet, long_tail, servegen
from loadtest.baselines.kpa import Kpa
from loadtest.planner import bisect_smallest
from loadtest.simulator.pool import ServiceRun, simulate_pool
from loadtest.simulator.simulation import Baseline, SimulationSetup
from manifests.spec import ServiceSpec

# A size is enough if its attainment is within this of Headrace's with GPUs to spare: over all
# requests, and as the mean over services, in which a small model counts as much as a large one.
_OVERALL_SLACK, _BY_SERVICE_SLACK = 0.01, 0.02
_SHORTAGE = 0.8
_HIGH_PRIORITY = ("m02", "m07", "m12")
_MIN_REQUESTS = 100  # with fewer, a service's attainment is mostly chance


class Result(NamedTuple):
    """One simulation of a fleet."""

    overall: float
    by_service: dict[str, float]  # by name
    peak_gpus: int
    starting_gpu_seconds: int
    duration_s: float

    @property
    def mean(self) -> float:
        return statistics.mean(self.by_service.values())


def run(
    fleet: Fleet,
    gpus: int | None,
    *,
    shared: bool = True,
    baseline: Callable[[ServiceSpec], Baseline | None] = lambda _: None,
    max_misses: float = float("inf"),
) -> Result | None:
    """Simulates a fleet, and gives up once more than `max_misses` requests have missed."""
    counted, misses = dict.fromkeys(fleet.workloads, 0), 0

    def is_lost(runs: Mapping[str, ServiceRun]) -> bool:
        nonlocal misses
        for key, service in runs.items():
            if new := service.run.outcomes[counted[key] :]:
                misses += len(new) - sum(map(OBJECTIVE.met_by, new))
                counted[key] += len(new)
        return misses > max_misses

    setups = [SimulationSetup(service, PROFILE, fleet.start_s) for service in fleet.services]
    runs = simulate_pool(
        setups, fleet.workloads, gpus, baseline=baseline, shared=shared, should_stop=is_lost
    )
    if misses > max_misses:
        return None
    held = [[s.replicas * each.gpus_each for s in each.run.samples] for each in runs.values()]
    return Result(
        overall=1 - misses / sum(counted.values()),
        by_service={
            key.partition("/")[2]: statistics.mean(map(OBJECTIVE.met_by, each.run.outcomes))
            for key, each in runs.items()
            if counted[key] >= _MIN_REQUESTS
        },
        peak_gpus=max(map(sum, zip(*held, strict=True))),
        starting_gpu_seconds=sum(each.starting_gpu_seconds for each in runs.values()),
        duration_s=len(held[0]),
    )


def smallest_size(
    fleet: Fleet, goal: Result, simulate: Callable[..., Result | None], limit: int
) -> tuple[int, Result] | None:
    """Returns the fewest GPUs, up to `limit`, with which a way of scaling reaches the goal."""
    requests = sum(len(workload.requests) for workload in fleet.workloads.values())
    max_misses = (1 - goal.overall + _OVERALL_SLACK) * requests
    largest_replica = max(service.gpus for service in fleet.services)
    results: dict[int, Result] = {}

    def is_enough(gpus: int) -> bool:
        result = simulate(fleet, gpus, max_misses=max_misses) if gpus >= largest_replica else None
        if result and result.mean >= goal.mean - _BY_SERVICE_SLACK:
            results[gpus] = result
        return gpus in results

    gpus = bisect_smallest(is_enough, limit)
    return (gpus, results[gpus]) if gpus else None


def measure(name: str, draw: Callable[[int], Fleet], seed: int, cautious: bool) -> list[str]:
    """Returns one row of the report: a fleet, with default or cautious manifests."""
    fleet = draw(seed)
    if cautious:
        fleet = fleet.with_cautious_manifests()
    gc.freeze()  # or every collection would walk the workloads
    spare = run(fleet, None)
    assert spare

    def foresight(service: ServiceSpec) -> Baseline:
        return clairvoyant(Demand(fleet.workloads[service.key]), fleet.start_s)

    ways: dict[str, Callable[..., Result | None]] = {
        "pool": run,
        "alone": partial(run, shared=False),
        "kpa": partial(run, shared=False, baseline=lambda _: Kpa()),
        "clairvoyant": partial(run, baseline=foresight),
    }
    found = {
        way: smallest_size(fleet, spare, simulate, spare.peak_gpus * (2 if way == "kpa" else 1))
        for way, simulate in ways.items()
    }
    assert found["pool"]
    assert found["alone"]
    (gpus, pooled), (alone_gpus, _) = found["pool"], found["alone"]

    services = [replace(s, priority=int(s.name in _HIGH_PRIORITY)) for s in fleet.services]
    short_gpus = round(_SHORTAGE * gpus)
    short = run(fleet._replace(services=services), short_gpus)
    assert short
    high = [name for name in _HIGH_PRIORITY if name in spare.by_service]
    return [
        name,
        "cautious" if cautious else "default",
        str(seed),
        f"{spare.overall:.1%}, {spare.mean:.1%}",
        *(str(size[0]) if size else "misses" for size in found.values()),
        f"{gpus / alone_gpus:.2f}",
        _points(spare, pooled, list(spare.by_service)),
        _points(spare, short, high),
        f"{short.overall:.1%}, {short.mean:.1%}",
        f"{short.starting_gpu_seconds / (short_gpus * short.duration_s):.1%}",
    ]


def _points(spare: Result, result: Result, names: list[str]) -> str:
    """Returns the most that one of some services has lost, in points of attainment."""
    return f"{100 * max(spare.by_service[name] - result.by_service[name] for name in names):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servegen", type=Path, metavar="FILE", help="left out without it")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    args = parser.parse_args()
    fleets: dict[str, Callable[[int], Fleet]] = {"long tail": long_tail}
    if args.servegen:
        fleets["ServeGen"] = partial(servegen, args.servegen)
    jobs = [
        (name, draw, seed, cautious)
        for name, draw in fleets.items()
        for cautious in (False, True)
        for seed in args.seeds
    ]
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(measure, *zip(*jobs, strict=True)))
    header = ["Fleet", "Manifests", "Seed", "With GPUs to spare", "Pool", "Alone", "KPA"]
    header += ["Clairvoyant", "Pool / alone", "Worst service loses"]
    header += ["20% short: a high priority loses", "All", "Starting"]
    print_table(header, rows)
    ratios = defaultdict(list)
    for row in rows:
        ratios[row[0], row[1]].append(float(row[header.index("Pool / alone")]))
    for (name, manifests), values in ratios.items():
        print(f"{name}, {manifests} manifests: {statistics.geometric_mean(values):.2f}")


if __name__ == "__main__":
    main()
