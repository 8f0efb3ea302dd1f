"""Defines the benchmark's loads: one half to tune on, and one half to publish.

They were committed before the policy was tuned. Do not tune on `PUBLISHED`, and do not change a
load because of its result.
"""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loadtest.traces import read_trace
from loadtest.workload import Lengths, LoadStep, ScheduledRequest, Workload, from_steps, parse_steps

LENGTHS = Lengths(prompt_tokens=600, output_tokens=300, spread=0.5)
_DAY_S = 86_400


class Demand(NamedTuple):
    """One seed's draw of a load: open-loop requests, or closed-loop clients."""

    workload: Workload
    clients: tuple[tuple[int, int], ...] = ()  # (from which second, how many), in order of time


class Load(NamedTuple):
    """A named load. `draw` is given a seed, and first the trace's path if the load has one."""

    name: str
    kind: str
    draw: Callable[..., Demand]
    min_replicas: int = 1
    trace: str = ""  # the option that gives the path


def _steps(text: str, seed: int) -> Demand:
    return Demand(from_steps(parse_steps(text), LENGTHS, seed))


def _bursts(
    seed: int,
    *,
    quiet_rate: float,
    burst_rate: tuple[float, float],
    burst_s: tuple[float, float],
    gap_s: tuple[float, float],
    duration_s: float,
) -> Demand:
    """Alternates gaps and bursts. Each pair of numbers is the range of a uniform draw."""
    rng = random.Random(f"bursts {seed}")
    steps: list[LoadStep] = []
    while sum(step.seconds for step in steps) < duration_s:
        rate = rng.uniform(*burst_rate)
        steps.append(LoadStep(rng.uniform(*gap_s), quiet_rate, quiet_rate))
        steps.append(LoadStep(rng.uniform(*burst_s), rate, rate))
    steps.append(LoadStep(gap_s[0], quiet_rate, quiet_rate))
    return Demand(from_steps(steps, LENGTHS, seed))


def _clients(counts: tuple[int, ...], each_s: int, seed: int) -> Demand:
    schedule = tuple((index * each_s, count) for index, count in enumerate(counts))
    return Demand(Workload([], len(counts) * each_s), schedule)


def _trace(path: Path, seed: int, *, share: float) -> Demand:
    """Keeps a random share of a trace's requests, without their prefix blocks."""
    requests, duration_s = read_trace(path, LENGTHS, seed, rate_scale=share)
    return Demand(Workload([ScheduledRequest(*request[:3]) for request in requests], duration_s))


def _day(path: Path, seed: int, *, day: int) -> Demand:
    """Plays one day of a series of rates in two hours, at 0.8% of its rate."""
    time_scale = 7200 / _DAY_S
    requests, _ = read_trace(path, LENGTHS, seed, rate_scale=0.008, time_scale=time_scale)
    begin_s = (day - 1) * 7200
    within = [r._replace(at_s=r.at_s - begin_s) for r in requests if 0 <= r.at_s - begin_s < 7200]
    return Demand(Workload(within, 7200))


TUNING = (
    Load("step x1.5", "small step", partial(_steps, "1500s@2,1200s@3,900s@2")),
    Load("step x15", "large step", partial(_steps, "1500s@0.3,1500s@4.5,900s@0.3")),
    Load("ramp", "ramp", partial(_steps, "900s@0.6,1200s@0.6-5,300s@5,1200s@5-0.6")),
    Load(
        "irregular bursts",
        "irregular bursts",
        partial(
            _bursts,
            quiet_rate=0.6,
            burst_rate=(3, 5),
            burst_s=(100, 200),
            gap_s=(100, 600),
            duration_s=4500,
        ),
    ),
    Load(
        "bursts every 10 min",
        "recurring bursts",
        partial(
            _bursts,
            quiet_rate=0.3,
            burst_rate=(4.5, 4.5),
            burst_s=(120, 120),
            gap_s=(480, 480),
            duration_s=7200,
        ),
    ),
    Load(
        "on and off",
        "from zero",
        partial(
            _bursts,
            quiet_rate=0,
            burst_rate=(1.5, 2.5),
            burst_s=(600, 1200),
            gap_s=(300, 1500),
            duration_s=5400,
        ),
        min_replicas=0,
    ),
    Load("closed loop", "closed loop", partial(_clients, (10, 45, 20, 60), 900)),
    Load("azure-conv", "trace", partial(_trace, share=0.5), trace="azure_conv"),
    Load("servegen, day 1", "trace", partial(_day, day=1), trace="servegen"),
)

PUBLISHED = (
    Load("step x2", "small step", partial(_steps, "1300s@1.6,1300s@3.2,1000s@1.6")),
    Load("step x10", "large step", partial(_steps, "1300s@0.5,1300s@5,1000s@0.5")),
    Load("ramp", "ramp", partial(_steps, "900s@1,1500s@1-4.5,600s@4.5-0.8,600s@0.8")),
    Load(
        "irregular bursts",
        "irregular bursts",
        partial(
            _bursts,
            quiet_rate=0.8,
            burst_rate=(2.5, 5.5),
            burst_s=(60, 240),
            gap_s=(60, 500),
            duration_s=4200,
        ),
    ),
    Load(
        "bursts every 11 to 13 min",
        "recurring bursts",
        partial(
            _bursts,
            quiet_rate=0.4,
            burst_rate=(3.8, 4.2),
            burst_s=(140, 160),
            gap_s=(520, 620),
            duration_s=7200,
        ),
    ),
    Load(
        "on and off",
        "from zero",
        partial(
            _bursts,
            quiet_rate=0,
            burst_rate=(1, 3),
            burst_s=(400, 1000),
            gap_s=(200, 1800),
            duration_s=5000,
        ),
        min_replicas=0,
    ),
    Load("closed loop", "closed loop", partial(_clients, (24, 8, 56, 32), 900)),
    Load("azure-code", "trace", partial(_trace, share=0.9), trace="azure_code"),
    Load("mooncake", "trace", partial(_trace, share=0.5), trace="mooncake"),
    Load("servegen, day 9", "trace", partial(_day, day=9), trace="servegen"),
)
