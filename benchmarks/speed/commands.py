"""The time that the everyday commands take, from start to exit."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.row import Figure, Target
from manifests.read import EXAMPLE
from tests.testbed.product import HEADRACE, up


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    with up(EXAMPLE, "--engine=synthetic") as system:
        system.wait_for(ready=1)
        for args in (["--help"], ["check", str(EXAMPLE)], ["status", "--url", system.admin_url]):
            _seconds(args)  # compiles the bytecode
            samples = [_seconds(args) for _ in range(runs)]
            yield Figure(f"headrace {args[0]}", "s", samples, target=Target("at most", 0.5))


def _seconds(args: list[str]) -> float:
    began_s = time.monotonic()
    subprocess.run([*HEADRACE, *args], check=True, capture_output=True)
    return time.monotonic() - began_s
