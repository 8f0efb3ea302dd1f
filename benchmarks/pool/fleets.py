"""Defines the fleets on which the pool is measured. Tune only on seeds that are not in `SEEDS`."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.policy.loads import LENGTHS
from loadtest.fleet_load import independent_draws
from loadtest.traces import TraceOptions, open_fleet_trace
from loadtest.workload import LoadStep, Workload, from_steps
from manifests.accelerators import NVIDIA_GPU
from manifests.spec import Scaling, ServiceSpec

SEEDS = (1, 2, 3)
_DURATION_S = 5400  # a run costs the same for every second and service, however idle
_TEAMS = 4


class Fleet(NamedTuple):
    """Services that scale from zero at the default target, and one draw of their load."""

    services: list[ServiceSpec]
    workloads: dict[str, Workload]
    start_s: float
    retention_s: float  # the retention period of manifests that have one

    def with_cautious_manifests(self) -> "Fleet":
        """Returns the same with the README's target of 5, and a retention period."""
        scaling = replace(
            self.services[0].scaling, target=5, scale_to_zero_delay_s=self.retention_s
        )
        return self._replace(services=[replace(s, scaling=scaling) for s in self.services])


def servegen(trace: Path, seed: int) -> Fleet:
    """Returns ServeGen's 20 clients as models of one GPU, with their day shortened to 90 minutes.

    A start of five minutes and a retention period of thirty are shortened alike.
    """
    services = _services([1] * 20)
    time_scale = _DURATION_S / 86_400
    draws, _ = open_fleet_trace(trace, LENGTHS, 0.15, time_scale, TraceOptions(), services)
    return Fleet(services, independent_draws(draws)(seed), 300 * time_scale, 1800 * time_scale)


def long_tail(seed: int) -> Fleet:
    """Returns 16 models with replicas of 1, 2 and 4 GPUs, whose popularity follows Zipf's law.

    The first is always in use. Each other has sessions of about five minutes, the rarer the less
    popular it is, at a rate that differs from one session to the next.
    """
    rng = random.Random(f"fleet {seed}")
    services = _services([rng.choices([1, 2, 4], [5, 3, 2])[0] for _ in range(16)])
    workloads = {}
    for rank, service in enumerate(services, 1):
        steps: list[LoadStep] = []
        left_s: float = _DURATION_S
        while left_s > 0:
            gap_s = min(left_s, rng.expovariate(1) * 150 * (rank - 1))
            session_s = min(left_s - gap_s, rng.uniform(60, 540))
            rate = 1.5 / rank**0.5 * rng.lognormvariate(-0.25, 0.7)
            steps += [LoadStep(gap_s, 0, 0), LoadStep(session_s, rate, rate)]
            left_s -= gap_s + session_s
        workloads[service.key] = from_steps(steps, LENGTHS, rng.randrange(1 << 30))
    return Fleet(services, workloads, start_s=30, retention_s=900)


def _services(gpus_each: Sequence[int]) -> list[ServiceSpec]:
    return [
        ServiceSpec(
            name=f"m{number:02}",
            namespace=f"team-{number % _TEAMS}",
            served_name=f"m{number:02}",
            storage_uri="",
            scaling=Scaling(min_replicas=0, max_replicas=16),
            container={"resources": {"limits": {NVIDIA_GPU: gpus}}},
        )
        for number, gpus in enumerate(gpus_each, 1)
    ]
