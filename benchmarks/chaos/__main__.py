"""python -m benchmarks.chaos [--streams N] [--seed N]"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.chaos.run import run_chaos
from tests.testbed import isolate

FLAT_WITHIN = 1.05


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks every answer while faults are injected.")
    parser.add_argument("--streams", type=int, default=10_000, help="at least this many")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as scratch:
        outcome = run_chaos(Path(scratch), options.seed, options.streams)
    print(f"{outcome.streams} streams, {outcome.resumed} resumed, {len(outcome.failures)} wrong")
    print(", ".join(f"{name} {count}" for name, count in sorted(outcome.faults.items())))
    for part, sizes in outcome.resident_mib.items():
        print(f"{part}, MiB after each round since its last restart:", *(f"{s:.1f}" for s in sizes))
    for failure in outcome.failures[:20]:
        print(failure)
    grew = any(sizes[-1] > FLAT_WITHIN * sizes[0] for sizes in outcome.resident_mib.values())
    return 1 if outcome.failures or grew else 0


sys.exit(main())
