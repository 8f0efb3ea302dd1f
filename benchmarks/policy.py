"""Finds the fewest replica-seconds at which each policy meets the objective, in the simulator.

python -m benchmarks.policy --azure-conv FILE --azure-code FILE --servegen FILE
"""

import argparse
import itertools
import math
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autoscaler.policy.observation import Decision
from loadtest.baselines import POLICIES
from loadtest.baselines.hpa import Behavior, Hpa
from loadtest.baselines.kpa import Kpa
from loadtest.planner import bisect_smallest
from loadtest.results import Objective
from loadtest.simulator.simulation import SimulationSetup, simulate
from loadtest.traces import read_trace
from loadtest.workload import Lengths, Workload, from_steps, parse_steps
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile

# These are the rules of the comparison. They were fixed before any tuning against them.
# A replica runs 8 requests at once, so that traces of a few requests a second need a fleet.
PROFILE = LatencyProfile(step_s=0.025, step_per_sequence_s=0.0005, max_sequences=8)
OBJECTIVE = Objective(first_token_s=5, attainment=0.99)
SEED = 1
STARTS_S = (30, 120, 600)
WARM_UP_S = 900  # neither misses nor replicas count in it; every run begins at the peak need
TARGETS = (8, 7.5, 7, 6.5, 6, 5.5, 5, 4.5, 4, 3.5, 3, 2.5, 2, 1.5, 1, 0.7, 0.5, 0.35, 0.25)
KPA_DELAYS_S = (0, 120, 300, 900)
# Values of maxReplicas, as multiples of the peak need.
MAX_FACTORS = (4,)
HINDSIGHT_MAX_FACTORS = (1, 1.25, 1.5, 2)
BURSTS = "150s@2,150s@15,150s@2,150s@10,150s@15,150s@5"
BURST_CYCLES = 5
BURST_LENGTHS = Lengths(500, 200, spread=0.5)
SERVEGEN_LENGTHS = Lengths(1000, 800, spread=0.5)  # the series has only rates
SERVEGEN_SCALE = 0.015
BASELINES = ("kpa", "hpa", "ray")
# Cost rises only roughly as the target falls, so a sweep goes on to this multiple of its best cost.
SWEEP_CUT_OFF = 1.25


class Case(NamedTuple):
    """One row of the table: a load, and a replica's start time."""

    name: str
    path: Path | None  # of the trace; None for the synthetic bursts
    start_s: int

    def workload(self) -> Workload:
        if not self.path:
            return from_steps(parse_steps(BURSTS) * BURST_CYCLES, BURST_LENGTHS, SEED)
        if self.name != "servegen":
            return read_trace(self.path, Lengths(), SEED)
        requests, _ = read_trace(self.path, SERVEGEN_LENGTHS, SEED, SERVEGEN_SCALE)
        return Workload([request for request in requests if request.at_s < 86_400], 86_400)


class Score:
    """Counts one run's misses and cost as it goes."""

    def __init__(self, workload: Workload, cost_to_beat: float) -> None:
        counted = sum(request.at_s >= WARM_UP_S for request in workload.requests)
        self.cost = self.counted_s = 0
        self._misses_left = (1 - OBJECTIVE.attainment) * counted
        self._outcomes_counted = 0
        self._cost_to_beat, self._end_s = cost_to_beat, workload.duration_s

    @property
    def meets_objective(self) -> bool:
        return self._misses_left >= 0

    def update(self, run) -> bool:
        """Counts the run's last second, and returns whether the run can no longer win."""
        new = run.outcomes[self._outcomes_counted :]
        self._outcomes_counted = len(run.outcomes)
        self._misses_left -= sum(o.at_s >= WARM_UP_S and not OBJECTIVE.met_by(o) for o in new)
        if WARM_UP_S < run.samples[-1].at_s <= self._end_s:
            self.cost += run.samples[-1].replicas
            self.counted_s += 1
        return not self.meets_objective or self.cost >= self._cost_to_beat


class Comparison:
    """Simulates policies on one case. A policy is given as a factory, like those of `POLICIES`."""

    def __init__(self, case: Case) -> None:
        self.start_s, self.workload = case.start_s, case.workload()
        # The peak need is the smallest fixed fleet that meets the objective.
        self.peak_need = bisect_smallest(self._fixed_fleet_suffices, 128)
        self.fixed_cost = self.peak_need * math.floor(self.workload.duration_s - WARM_UP_S)

    def cheapest(self, policies, max_factors=MAX_FACTORS, best=math.inf) -> float:
        """Sweeps the target, and returns the lowest cost under `best` that meets the objective."""
        span_s = self.workload.duration_s - WARM_UP_S
        for policy, factor in itertools.product(policies, max_factors):
            max_replicas = math.ceil(factor * self.peak_need)
            for target in TARGETS:
                scaling = Scaling(1, max_replicas, target=target)
                score = self._score(policy, scaling, self.peak_need, best)
                if score.cost < best:
                    if score.meets_objective:
                        best = score.cost
                    continue
                far_dearer = score.counted_s * SWEEP_CUT_OFF < span_s
                always_at_maximum = score.cost >= max_replicas * score.counted_s
                if far_dearer or always_at_maximum:
                    break  # lower targets cannot be cheaper
        return best

    def clairvoyant(self):
        """Returns a policy that knows each half minute's work, and starts replicas just in time."""
        bin_s = 30
        work = [0.0] * (math.ceil(self.workload.duration_s / bin_s) + 1)
        for at_s, prompt, output, _ in self.workload.requests:
            run_s = output * PROFILE.step_time_s(8, 0) + 8 * prompt * PROFILE.prompt_token_s
            work[min(int(at_s / bin_s), len(work) - 1)] += run_s / bin_s

        def decide(observation, now_s):
            ahead = work[int(now_s / bin_s) : int((now_s + self.start_s) / bin_s) + 1]
            size = math.ceil(max(ahead, default=0) / observation.scaling.target)
            return Decision(min(max(1, size), observation.scaling.max_replicas), "")

        return decide

    def _fixed_fleet_suffices(self, size) -> bool:
        scaling = Scaling(size, size, target=8)
        return self._score(POLICIES["headrace"], scaling, size, math.inf).meets_objective

    def _score(self, policy, scaling, initial_replicas, cost_to_beat) -> Score:
        service = ServiceSpec("bench", "default", "bench", "", scaling)
        score = Score(self.workload, cost_to_beat)
        setup = SimulationSetup(service, PROFILE, self.start_s, initial_replicas)
        simulate(setup, self.workload, policy(), should_stop=score.update)
        return score


def variants(name):
    """Returns a factory for each configuration of a policy that is tried."""
    if name == "kpa":
        return [partial(Kpa, scale_down_delay_s=delay_s) for delay_s in reversed(KPA_DELAYS_S)]
    if name == "hpa":
        return [partial(Hpa, Behavior()), Hpa]
    return [POLICIES[name]]


def measure(case: Case) -> dict[str, float]:
    """Returns each column's cost, which is infinite where the objective is never met."""
    comparison = Comparison(case)
    costs = {name: comparison.cheapest(variants(name)) for name in ("headrace", *BASELINES)}
    baselines = [policy for name in BASELINES for policy in variants(name)]
    best_cost = min(costs[name] for name in BASELINES)
    costs["fixed"] = comparison.fixed_cost
    costs["clairvoyant"] = comparison.cheapest([comparison.clairvoyant])
    costs["baselines, hindsight max"] = comparison.cheapest(
        baselines, HINDSIGHT_MAX_FACTORS, best_cost
    )
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("azure-conv", "azure-code", "servegen"):
        parser.add_argument(
            f"--{name}", type=Path, dest=name, help="its rows are left out without it"
        )
    traces = {name: path for name, path in vars(parser.parse_args()).items() if path}
    loads = {"bursts": None, **traces}
    cases = [Case(name, path, start_s) for name, path in loads.items() for start_s in STARTS_S]
    ratios = []
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        for case, costs in zip(cases, pool.map(measure, cases), strict=True):
            if case is cases[0]:
                print("| load | start |", " | ".join(costs), "| headrace / best baseline |")
                print("|---" * (len(costs) + 3) + "|")
            headrace, baseline = costs["headrace"], min(costs[name] for name in BASELINES)
            if math.isfinite(headrace) and math.isfinite(baseline):
                ratios.append(headrace / baseline)
                verdict = f"{ratios[-1]:.2f}"
            elif math.isfinite(headrace):
                verdict = "only headrace meets it"
            elif math.isfinite(baseline):
                verdict = "headrace misses it"
            else:
                verdict = "nobody meets it"
            cells = [f"{cost:,.0f}" if math.isfinite(cost) else "misses" for cost in costs.values()]
            row = " | ".join([case.name, f"{case.start_s} s", *cells, verdict])
            print(f"| {row} |", flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean of the {len(ratios)} ratios: {mean:.2f}")


if __name__ == "__main__":
    main()
