import argparse
import logging
import sys

from tests import simulation
from tests.simulation.world import simulate

parser = argparse.ArgumentParser(description=simulation.__doc__)
parser.add_argument("--seed", type=int, nargs="+", default=[1])
parser.add_argument("--requests", type=int, default=20_000, help="for each seed")
parser.add_argument("--log", action="store_true", help="print the faults and the product's log")
options = parser.parse_args()
logging.basicConfig(level=logging.INFO if options.log else logging.CRITICAL)
failed = False
for seed in options.seed:
    report = simulate(seed, options.requests)
    print(f"seed {seed}", report, sep="\n")
    failed |= bool(report.violations)
sys.exit(failed)
