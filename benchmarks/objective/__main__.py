"""Prints the cost and the attainment of scaling to an objective, beside the best fixed target's.

python -m benchmarks.objective [--tuning] [--seeds N] [--processes N] [NAME ...]
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor

from benchmarks.objective import compare
from benchmarks.objective.cases import PUBLISHED, TUNING

MAX_COST_RATIO = 1.10
MAX_COST_RATIO_WITH_SHIFT = 1.0


def run(case, seed):
    workload = case.workload(seed)
    return compare.learnt(case, workload), compare.best_fixed(case, workload)


def spread(values, digits):
    low, mean, high = (f"{f(values):.{digits}f}" for f in (min, statistics.mean, max))
    return f"{mean} ({low} to {high})"


def row(case, results):
    """Returns a case's cells. If no fixed target meets the objective, meeting it is enough."""
    bound = MAX_COST_RATIO_WITH_SHIFT if case.shift else MAX_COST_RATIO
    targets, ratios, reached = [], [], 0
    for ours, best in results:
        if best:
            target, fixed = best
            targets.append(target)
            ratios.append(ours.replica_seconds / fixed.replica_seconds)
        reached += ours.met and (not best or ratios[-1] <= bound)
    return [
        case.name,
        f"{case.objective.percent:g}",
        spread([100 * ours.attainment for ours, _ in results], 2),
        spread(targets, 1) if targets else "none",
        spread(ratios, 2) if ratios else "",
        f"{reached} of {len(results)}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--tuning", action="store_true", help="the cases that may be tuned on")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    cases = TUNING if args.tuning else PUBLISHED
    cases = [case for case in cases if any(name in case.name for name in args.names or [""])]
    print("| Case | Goal, % | Attainment, % | Best fixed target | Cost over that | Reached |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(args.processes) as pool:
        runs = [[pool.submit(run, case, seed) for seed in range(args.seeds)] for case in cases]
        for case, futures in zip(cases, runs, strict=True):
            cells = row(case, [future.result() for future in futures])
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
