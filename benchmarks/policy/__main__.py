"""Compares the scaling policy with its peers; docs/benchmarks.md has the rules.

python -m benchmarks.policy --azure-code FILE --mooncake FILE --servegen FILE
"""

import argparse
import gc
import itertools
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.policy.compare import PEERS, Case
from benchmarks.policy.loads import PUBLISHED, TUNING, Load
from benchmarks.policy.report import print_report, save_runs
from benchmarks.policy.runs import CONCURRENCY_LIMITS, SEEDS, STARTS_S, Runs


def measure(load: Load, trace: Path | None, seed: int, limit: int | None) -> list[Case]:
    """Runs every policy on one draw of a load, at each start time."""
    demand = load.draw(trace, seed) if load.trace else load.draw(seed)
    gc.freeze()  # or every collection would walk the workload
    runs = Runs(demand, load.min_replicas, limit, seed)
    cases = []
    for start_s in STARTS_S:
        sweeps = {name: runs.sweep(name, start_s) for name in ("headrace", *PEERS, "clairvoyant")}
        sweeps["fixed"] = runs.fixed
        cases.append(Case(load.name, load.kind, start_s, limit, seed, sweeps, runs.max_cost))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="run the half that is for tuning")
    parser.add_argument("--runs", type=Path, metavar="FILE", help="save every run's result here")
    for trace in sorted({load.trace for load in TUNING + PUBLISHED} - {""}):
        option = f"--{trace.replace('_', '-')}"
        parser.add_argument(option, type=Path, metavar="FILE", help="left out without it")
    args = parser.parse_args()
    jobs = []
    for load in TUNING if args.tuning else PUBLISHED:
        trace = vars(args).get(load.trace)
        if load.trace and not trace:
            print(f"{load.name} is left out, since its trace was not given.\n")
            continue
        jobs += itertools.product([load], [trace], SEEDS, CONCURRENCY_LIMITS)
    began_s, cases = time.monotonic(), []
    with ProcessPoolExecutor() as pool:
        for done, more in enumerate(pool.map(measure, *zip(*jobs, strict=True)), 1):
            cases += more
            print(f"{done} of {len(jobs)}, {time.monotonic() - began_s:.0f} s", file=sys.stderr)
    if args.runs:
        save_runs(cases, args.runs)
    print_report(cases)


if __name__ == "__main__":
    main()
