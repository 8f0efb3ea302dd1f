"""Defines what a live or simulated run records, and saves and loads those records.

Every figure is derived from them afterwards. The field names are the keys of the records file.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace_core.errors import BadInput
from loadtest.workload import ScheduledRequest

FORMAT_VERSION = 1


class Outcome(NamedTuple):
    """One request's result. Latencies count from `at_s`, its due time, even if it left late."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    first_token_s: float | None
    total_s: float
    failure: str = ""
    lag_s: float = 0.0  # how late the generator sent it

    @classmethod
    def failed(cls, request: ScheduledRequest, failure: str, total_s: float = 0) -> "Outcome":
        """Returns the outcome of a request that got no token."""
        return cls(
            at_s=request.at_s,
            prompt_tokens=request.prompt_tokens,
            output_tokens=0,
            first_token_s=None,
            total_s=total_s,
            failure=failure,
        )

    @property
    def per_token_s(self) -> float:
        """Returns the mean time per output token after the first (TPOT)."""
        if self.first_token_s is None or self.output_tokens < 2:
            return 0.0
        return (self.total_s - self.first_token_s) / (self.output_tokens - 1)


class FleetSample(NamedTuple):
    """The service's replicas and requests at one moment."""

    at_s: float
    ready: int
    replicas: int  # starting and draining ones too: all are paid for
    desired: int
    running: int
    queued: int
    reason: str = ""


class Objective(NamedTuple):
    """A latency SLO: limits for each request, and the share of requests that must meet them."""

    first_token_s: float | None = 2.0
    per_token_s: float | None = None
    total_s: float | None = None
    attainment: float = 0.99

    def met_by(self, outcome: Outcome) -> bool:
        if outcome.failure:
            return False
        if self.first_token_s and (outcome.first_token_s or 0) > self.first_token_s:
            return False
        if self.per_token_s and outcome.per_token_s > self.per_token_s:
            return False
        return not self.total_s or outcome.total_s <= self.total_s

    def __str__(self) -> str:
        limits_s = {
            "first token": self.first_token_s,
            "each later token": self.per_token_s,
            "the whole answer": self.total_s,
        }
        parts = [f"{what} within {limit_s:g} s" for what, limit_s in limits_s.items() if limit_s]
        return f"{self.attainment * 100:g}% of requests get {' and '.join(parts) or 'an answer'}"


@dataclass
class Run:
    """Everything that one load test or simulation recorded."""

    label: str
    duration_s: float = 0.0
    target: float | None = None  # the concurrency that the service aims at, where known
    interrupted: bool = False
    outcomes: list[Outcome] = field(default_factory=list)
    samples: list[FleetSample] = field(default_factory=list)
    prefix_hit_rate: float | None = None  # only in a simulation of a trace with prefix blocks
    warnings: list[str] = field(default_factory=list)  # of a simulated autoscaler; not saved
    latencies_made_up: bool | None = None  # only from `simulate`: its profile lacked a latency


def save_run(run: Run, path: Path) -> None:
    """Writes a run as JSON Lines: a header, then one line for each request and each sample."""
    header = {name: value for name, value in vars(run).items() if not isinstance(value, list)}
    outcomes = sorted(run.outcomes, key=lambda outcome: outcome.at_s)
    with path.open("w") as file:
        print(json.dumps({"type": "run", "version": FORMAT_VERSION, **header}), file=file)
        for kind, rows in (("request", outcomes), ("sample", run.samples)):
            file.writelines(json.dumps({"type": kind, **row._asdict()}) + "\n" for row in rows)


def load_run(path: Path) -> Run:
    """Reads a file that `save_run` wrote. Raises `BadInput`."""
    line = 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            header = json.loads(file.readline())
            if (header.pop("type"), header.pop("version")) != ("run", FORMAT_VERSION):
                raise BadInput(f"{path}: was written by a later release of Headrace")
            run = Run(**header)
            for text in file:
                line += 1
                fields = json.loads(text)
                if fields.pop("type") == "request":
                    run.outcomes.append(Outcome(**fields))
                else:
                    run.samples.append(FleetSample(**fields))
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(f"{path}:{line}: not a record written by --records") from None
    return run
