"""Runs one case under its objective, and searches for its cheapest fixed target."""

from functools import cache
from typing import NamedTuple

from loadtest.results import Objective
from loadtest.simulator.simulation import SimulationSetup, simulate
from loadtest.summary import replica_seconds
from manifests.spec import Scaling, ServiceSpec

MAX_REPLICAS = 40
TARGETS = [1.05**power for power in range(114)]  # up to 248, fractions included
# Attainment falls only roughly as the target rises, so the search goes on to this many failures in
# a row above the highest target that was found to meet the objective.
FAILURES_TO_STOP = 3


class Score(NamedTuple):
    replica_seconds: float
    attainment: float
    met: bool


def score(case, workload, scaling):
    """Simulates a whole run, with no warm-up. One at a fixed target ends once it cannot pass."""
    stated = case.objective
    objective = Objective(stated.ttft_s, stated.tpot_s, attainment=stated.percent / 100)
    allowed_misses = (1 - objective.attainment) * len(workload.requests)
    judged = misses = 0

    def count_misses(run):
        nonlocal judged, misses
        misses += sum(not objective.met_by(outcome) for outcome in run.outcomes[judged:])
        judged = len(run.outcomes)
        return misses > allowed_misses and not scaling.objective

    service = ServiceSpec("bench", "default", "bench", "", scaling, by_prefix=False)
    setup = SimulationSetup(service, case.profile, case.start_s, case.initial_replicas)
    run = simulate(setup, workload, should_stop=count_misses)
    return Score(replica_seconds(run.samples), 1 - misses / judged, misses <= allowed_misses)


def learnt(case, workload):
    return score(case, workload, Scaling(1, MAX_REPLICAS, objective=case.objective))


def best_fixed(case, workload):
    """Returns the cheapest target that meets the objective with its score, or None if none does."""
    tried = {}

    @cache
    def meets(index):
        tried[index] = score(case, workload, Scaling(1, MAX_REPLICAS, target=TARGETS[index]))
        return tried[index].met

    low, high = 0, len(TARGETS)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if meets(middle) else (low, middle)
    index = low
    while (index := index + 1) <= min(low + FAILURES_TO_STOP, len(TARGETS) - 1):
        if meets(index):
            low = index
    meets(max(0, low - 1))
    passing = [(TARGETS[index], result) for index, result in tried.items() if result.met]
    return min(passing, key=lambda pair: pair[1].replica_seconds, default=None)
