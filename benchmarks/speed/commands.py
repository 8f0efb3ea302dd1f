"""Times the everyday commands, from start to exit."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.row import Figure
from manifests.read import EXAMPLE
from tests.testbed.product import HEADRACE, up


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    with up(EXAMPLE, "--engine=synthetic") as system:
        system.wait_for(ready=1)
        for args in (["--help"], ["check", str(EXAMPLE)], ["status", "--url", system.admin_url]):
            _run_time_s(args)  # compiles the bytecode
            samples = [_run_time_s(args) for _ in range(runs)]
            yield Figure(f"headrace {args[0]}", "s", samples)


def _run_time_s(args: list[str]) -> float:
    began_s = time.monotonic()
    subprocess.run([*HEADRACE, *args], check=True, capture_output=True)
    return time.monotonic() - began_s
