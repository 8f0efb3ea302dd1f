"""The fewest replica-seconds at which each policy meets the objective, in the simulator.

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
from autoscaler.policy.policy import Policy
from loadtest.baselines import POLICIES
from loadtest.baselines.hpa import Behavior, Hpa
from loadtest.baselines.kpa import Kpa
from loadtest.planner import smallest
from loadtest.results import Objective
from loadtest.simulator.simulation import Setup, simulate
from loadtest.traces import read_trace
from loadtest.workload import Lengths, Workload, from_steps, parse_steps
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile

# The rules of the comparison. They were fixed before any tuning against them.
# A replica runs 8 requests at once, so that traces of a few requests a second need a fleet.
PROFILE = LatencyProfile(step_s=0.025, step_per_sequence_s=0.0005, max_sequences=8)
OBJECTIVE = Objective(first_token_s=5, attainment=0.99)
SEED = 1
STARTS_S = (30, 120, 600)
WARM_UP_S = 900  # neither misses nor replicas count in it; every run begins at the peak need
TARGETS = (8, 7.5, 7, 6.5, 6, 5.5, 5, 4.5, 4, 3.5, 3, 2.5, 2, 1.5, 1, 0.7, 0.5, 0.35, 0.25)
KPA_DELAYS_S = (0, 120, 300, 900)
HINDSIGHT_MAXIMA = (1, 1.25, 1.5, 2)  # times the peak need
BURSTS = "150s@2,150s@15,150s@2,150s@10,150s@15,150s@5"
BURST_CYCLES = 5
BURST_LENGTHS = Lengths(500, 200, spread=0.5)
SERVEGEN_LENGTHS = Lengths(1000, 800, spread=0.5)  # the series has rates alone
SERVEGEN_SCALE = 0.015
PEERS = ("kpa", "hpa", "ray")
# Cost only roughly rises as the target falls, so a sweep goes on to this factor of its best.
HOPELESS = 1.25


class Row(NamedTuple):
    name: str
    path: Path | None
    start_s: int

    def workload(self) -> Workload:
        if not self.path:
            return from_steps(parse_steps(BURSTS) * BURST_CYCLES, BURST_LENGTHS, SEED)
        if self.name != "servegen":
            return read_trace(self.path, Lengths(), SEED)
        requests, _ = read_trace(self.path, SERVEGEN_LENGTHS, SEED, SERVEGEN_SCALE)
        return Workload([request for request in requests if request.at_s < 86_400], 86_400)


class Judge:
    """Counts one run's misses and cost as it goes, and drops it once it cannot win."""

    def __init__(self, workload: Workload, best: float) -> None:
        counted = sum(request.at_s >= WARM_UP_S for request in workload.requests)
        self.misses_left = (1 - OBJECTIVE.attainment) * counted
        self.cost = self.counted_s = self._seen = 0
        self._best, self._end_s = best, workload.duration_s

    def __call__(self, run) -> bool:
        fresh, self._seen = run.outcomes[self._seen :], len(run.outcomes)
        self.misses_left -= sum(o.at_s >= WARM_UP_S and not OBJECTIVE.met_by(o) for o in fresh)
        if WARM_UP_S < run.samples[-1].at_s <= self._end_s:
            self.cost += run.samples[-1].replicas
            self.counted_s += 1
        return self.misses_left < 0 or self.cost >= self._best


class Arena:
    def __init__(self, row: Row) -> None:
        self.start_s, self.workload = row.start_s, row.workload()
        # The peak need is the smallest fixed fleet that meets the objective.
        self.need = smallest(lambda n: self.play(Policy, n, n, 8, initial=n).misses_left >= 0, 128)
        self.fixed = self.need * math.floor(self.workload.duration_s - WARM_UP_S)

    def play(self, policy, low, high, target, best=math.inf, initial=None) -> Judge:
        service = ServiceSpec("bench", "default", "bench", "", Scaling(low, high, target=target))
        judge = Judge(self.workload, best)
        setup = Setup(service, PROFILE, self.start_s, initial or self.need)
        simulate(setup, self.workload, policy(), give_up=judge)
        return judge

    def cheapest(self, policies, maxima=(4,), best=math.inf) -> float:
        span_s = self.workload.duration_s - WARM_UP_S
        for policy, factor in itertools.product(policies, maxima):
            high = math.ceil(factor * self.need)
            for target in TARGETS:
                judge = self.play(policy, 1, high, target, best)
                if judge.cost < best:
                    best = judge.cost if judge.misses_left >= 0 else best
                elif judge.counted_s * HOPELESS < span_s or judge.cost >= high * judge.counted_s:
                    break  # lower targets cost more still, or stay at the maximum as this one did
        return best

    def clairvoyant(self):
        """Knows the work of each half minute, and starts its replicas just in time."""
        bin_s = 30
        work = [0.0] * (math.ceil(self.workload.duration_s / bin_s) + 1)
        for at_s, prompt, output, _ in self.workload.requests:
            run_s = output * PROFILE.step_time_s(8, 0) + 8 * prompt * PROFILE.prompt_token_s
            work[min(int(at_s / bin_s), len(work) - 1)] += run_s / bin_s

        def decide(seen, now_s):
            ahead = work[int(now_s / bin_s) : int((now_s + self.start_s) / bin_s) + 1]
            size = math.ceil(max(ahead, default=0) / seen.scaling.target)
            return Decision(min(max(1, size), seen.scaling.max_replicas), "")

        return decide


def variants(name):
    if name == "kpa":
        return [partial(Kpa, scale_down_delay_s=delay_s) for delay_s in reversed(KPA_DELAYS_S)]
    if name == "hpa":
        return [partial(Hpa, Behavior()), Hpa]
    return [POLICIES[name]]


def measure(row: Row) -> dict[str, float]:
    arena = Arena(row)
    costs = {name: arena.cheapest(variants(name)) for name in ("headrace", *PEERS)}
    everyone = [policy for name in PEERS for policy in variants(name)]
    best_peer = min(costs[name] for name in PEERS)
    return costs | {
        "fixed": arena.fixed,
        "clairvoyant": arena.cheapest([arena.clairvoyant]),
        "peers, hindsight max": arena.cheapest(everyone, HINDSIGHT_MAXIMA, best_peer),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("azure-conv", "azure-code", "servegen"):
        parser.add_argument(
            f"--{name}", type=Path, dest=name, help="its rows are left out without it"
        )
    traces = {name: path for name, path in vars(parser.parse_args()).items() if path}
    rows = [Row(*trace, s) for trace in {"bursts": None, **traces}.items() for s in STARTS_S]
    ratios = []
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        for row, costs in zip(rows, pool.map(measure, rows), strict=True):
            if row is rows[0]:
                print("| load | start |", " | ".join(costs), "| ours / best peer |")
                print("|---" * (len(costs) + 3) + "|")
            ours, best_peer = costs["headrace"], min(costs[name] for name in PEERS)
            if math.isfinite(ours) and math.isfinite(best_peer):
                ratios.append(ours / best_peer)
                verdict = f"{ratios[-1]:.2f}"
            elif ours == best_peer:
                verdict = "nobody meets it"
            else:
                verdict = "only we meet it" if math.isfinite(ours) else "we miss it"
            cells = (f"{cost:,.0f}" if math.isfinite(cost) else "misses" for cost in costs.values())
            print(
                f"| {row.name} | {row.start_s} s |", " | ".join(cells), f"| {verdict} |", flush=True
            )
    if ratios:
        print(
            f"\nGeometric mean of the {len(ratios)} ratios: {statistics.geometric_mean(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
