"""What a row of the benchmark is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal, TypeVar

from tests.testbed import TESTBED

MOONCAKE_VARIABLE = "HEADRACE_MOONCAKE_TRACE"
Sample = TypeVar("Sample")


class CannotRun(Exception):
    """This machine lacks something that the row needs."""


@dataclass(frozen=True)
class Target:
    side: Literal["at least", "at most"]
    bound: float

    def met_by(self, value: float) -> bool:
        return value >= self.bound if self.side == "at least" else value <= self.bound


@dataclass(frozen=True)
class Figure:
    """One sample for each run. With a peer, the target is for the ratio of ours to the peer's."""

    name: str
    unit: str
    ours: Sequence[float]
    peer: str = ""
    theirs: Sequence[float] = ()
    target: Target | None = None

    @property
    def result(self) -> float:
        return median(self.ours) / (median(self.theirs) if self.peer else 1)

    @property
    def missed(self) -> bool:
        return self.target is not None and not self.target.met_by(self.result)


def in_turns(runs: int, contenders: Mapping[str, Callable[[], Sample]]) -> dict[str, list[Sample]]:
    """Alternates the contenders, so that a slow minute of the machine hits them all alike."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return samples


def installed(part: str, program: str, script: str = "benchmarks/speed/install.sh") -> Path:
    """A program that `script` installs as `part`."""
    path = TESTBED / part / "bin" / program
    if not path.exists():
        raise CannotRun(f"{program} is missing; install it with: {script} {part}")
    return path
