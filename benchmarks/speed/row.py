"""Holds what every row of the speed benchmark uses: its figures, its errors and its runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

from tests.testbed import TESTBED

MOONCAKE_VARIABLE = "HEADRACE_MOONCAKE_TRACE"
T = TypeVar("T")


class CannotRun(Exception):
    """This machine lacks something that the row needs."""


class RequestsFailed(Exception):
    """Some of the row's requests failed, so its figures would mislead."""


@dataclass(frozen=True)
class Figure:
    """One measure, with a sample from each run, and optionally the same of a peer."""

    name: str
    unit: str
    samples: Sequence[float]
    peer: str = ""
    peer_samples: Sequence[float] = ()

    @property
    def ratio(self) -> float:
        """Returns the median over the peer's median."""
        return median(self.samples) / median(self.peer_samples)


def interleave(runs: int, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Runs the contenders alternately, so that a slow minute of the machine hits them all alike."""
    samples: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return samples


def installed(part: str, program: str, script: str = "benchmarks/speed/install.sh") -> Path:
    """Returns the path of a program that `script` installs as `part`. Raises `CannotRun`."""
    path = TESTBED / part / "bin" / program
    if not path.exists():
        raise CannotRun(f"{program} is missing; install it with: {script} {part}")
    return path
