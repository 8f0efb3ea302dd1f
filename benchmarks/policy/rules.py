"""Measures what each rule of the policy is worth, by running the tuning loads without it.

python -m benchmarks.policy.rules
"""

import itertools
import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.policy import Policy
from benchmarks.policy.compare import wins
from benchmarks.policy.loads import TUNING, Load
from benchmarks.policy.report import print_table
from benchmarks.policy.runs import CONCURRENCY_LIMITS, SEEDS, STARTS_S, Result, Runs

_TARGET = 5  # the README's
_FULL = PolicyConfig()
_WITHOUT = {
    "the fitted slowdown": replace(_FULL, assumed_slowdown_requests=1e12),
    "the backlog": replace(_FULL, max_backlog_requests=0),
    "the hold after a sudden drop": replace(_FULL, hold_starts=0),
    "the hold between bursts": replace(_FULL, hold_gaps=0),
    "holding only what absorbs a burst": replace(_FULL, burst_targets=1),
    "the forecast": replace(_FULL, forecast_margin_s=math.inf),
}


def measure(load: Load, seed: int, limit: int | None) -> list[list[Result]]:
    """Returns, for each start time, the run of the whole policy and one without each rule."""
    runs = Runs(load.draw(seed), load.min_replicas, limit, seed)
    return [
        [runs.at_target(Policy(config), _TARGET, start_s) for config in (_FULL, *_WITHOUT.values())]
        for start_s in STARTS_S
    ]


def main() -> None:
    jobs = itertools.product([load for load in TUNING if not load.trace], SEEDS, CONCURRENCY_LIMITS)
    with ProcessPoolExecutor() as pool:
        cases = list(itertools.chain(*pool.map(measure, *zip(*jobs, strict=True))))
    rows = []
    for index, rule in enumerate(_WITHOUT, 1):
        pairs = [(case[0], case[index]) for case in cases]
        cost = statistics.geometric_mean(without.cost / full.cost for full, without in pairs)
        points = statistics.mean(without.attainment - full.attainment for full, without in pairs)
        worse = sum(wins(full, without) for full, without in pairs)
        better = sum(wins(without, full) for full, without in pairs)
        rows.append([rule, f"{cost:.3f}", f"{100 * points:+.1f}", str(worse), str(better)])
    print_table(["Without", "Cost", "Attainment, points", "Runs worse", "Runs better"], rows)
    print(f"Of {len(cases)} runs.")


if __name__ == "__main__":
    main()
