"""What a run recorded, live or simulated. Every figure is derived from this afterwards."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace_core.errors import BadInput

FORMAT_VERSION = 1


class Outcome(NamedTuple):
    """Latencies count from `at_s`, when the request was due, however late it was sent."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    first_token_s: float | None
    total_s: float
    failure: str = ""
    lag_s: float = 0.0

    @property
    def per_token_s(self) -> float:
        if self.first_token_s is None or self.output_tokens < 2:
            return 0.0
        return (self.total_s - self.first_token_s) / (self.output_tokens - 1)


class FleetSample(NamedTuple):
    at_s: float
    ready: int
    replicas: int  # starting and draining ones too: all are paid for
    desired: int
    running: int
    queued: int
    reason: str = ""


class Objective(NamedTuple):
    first_token_s: float | None = 2.0
    per_token_s: float | None = None
    total_s: float | None = None
    attainment: float = 0.99

    def met_by(self, outcome: Outcome) -> bool:
        return not (
            outcome.failure
            or (self.first_token_s and (outcome.first_token_s or 0) > self.first_token_s)
            or (self.per_token_s and outcome.per_token_s > self.per_token_s)
            or (self.total_s and outcome.total_s > self.total_s)
        )

    def __str__(self) -> str:
        limits = zip(("first token", "each later token", "the whole answer"), self, strict=False)
        parts = [f"{what} within {limit_s:g} s" for what, limit_s in limits if limit_s]
        return f"{self.attainment * 100:g}% of requests get {' and '.join(parts) or 'an answer'}"


@dataclass
class Run:
    label: str
    duration_s: float = 0.0
    target: float | None = None  # the concurrency that the service aims at, where known
    interrupted: bool = False
    outcomes: list[Outcome] = field(default_factory=list)
    samples: list[FleetSample] = field(default_factory=list)
    prefix_hit_rate: float | None = None  # simulated, for a trace that has blocks


def save_run(run: Run, path: Path) -> None:
    """JSON Lines: a head, then one line for each request and each sample."""
    head = {name: value for name, value in vars(run).items() if not isinstance(value, list)}
    with path.open("w") as file:
        print(json.dumps({"type": "run", "version": FORMAT_VERSION, **head}), file=file)
        for kind, rows in (("request", sorted(run.outcomes, key=_due)), ("sample", run.samples)):
            file.writelines(json.dumps({"type": kind, **row._asdict()}) + "\n" for row in rows)


def load_run(path: Path) -> Run:
    line = 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = json.loads(file.readline())
            if (head.pop("type"), head.pop("version")) != ("run", FORMAT_VERSION):
                raise BadInput(f"{path}: was written by a later release of Headrace")
            run = Run(**head)
            for text in file:
                line += 1
                if (fields := json.loads(text)).pop("type") == "request":
                    run.outcomes.append(Outcome(**fields))
                else:
                    run.samples.append(FleetSample(**fields))
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(f"{path}:{line}: not a record written by --records") from None
    return run


def _due(outcome: Outcome) -> float:
    return outcome.at_s
