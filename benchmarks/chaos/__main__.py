"""Runs the chaos test, and exits with 1 if an answer was wrong or a process's memory grew.

python -m benchmarks.chaos [--requests N] [--seed N]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.chaos.run import run_chaos
from tests.testbed import isolate

MAX_MEMORY_GROWTH = 1.05


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks every answer while faults are injected.")
    parser.add_argument("--requests", type=int, default=100_000, help="at least this many")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as scratch:
        result = run_chaos(Path(scratch), options.seed, options.requests)
    print(f"{result.requests} requests, {len(result.failures)} lost or wrong")
    print(f"{result.resumed} resumed, {result.retried} started again")
    print(f"{result.faults.total()} faults, {result.overlapping} before the last was made good")
    print(", ".join(f"{name} {count}" for name, count in sorted(result.faults.items())))
    for process, sizes in result.resident_mib.items():
        print(
            f"{process}, MiB after each round since its last restart:", *(f"{s:.1f}" for s in sizes)
        )
    for failure in result.failures[:20]:
        print(failure)
    grew = any(sizes[-1] > MAX_MEMORY_GROWTH * sizes[0] for sizes in result.resident_mib.values())
    return 1 if result.failures or grew else 0


if __name__ == "__main__":
    sys.exit(main())
