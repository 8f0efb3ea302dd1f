"""Simulates every policy on one case, at each target that may be its best.

The constants are the rules of the comparison. They were fixed along with the loads.
"""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from autoscaler.policy.decision import Decision
from autoscaler.policy.observation import Observation
from benchmarks.policy.loads import LENGTHS, Demand
from loadtest.baselines import POLICIES
from loadtest.results import Objective
from loadtest.simulator.simulation import Baseline, Simulation, SimulationSetup
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile

# A slow replica, so that a few requests a second need a fleet. It misses the objective's time per
# token from about 35 requests at once.
PROFILE = LatencyProfile(step_s=0.025, step_per_sequence_s=0.002, max_sequences=64)
OBJECTIVE = Objective(first_token_s=5, per_token_s=0.1)
SEEDS = (1, 2, 3)
STARTS_S = (30, 120, 600)
CONCURRENCY_LIMITS = (8, None)  # containerConcurrency
LEVELS = (0.9, 0.95, 0.99)  # the attainments at which costs are compared
NEARLY = 0.005  # an attainment within this of the best counts as reaching it
WARM_UP_S = 900  # neither misses nor replicas count in it
MAX_FACTOR = 4  # maxReplicas, as a multiple of the right fixed fleet
ASSUMED_START_S = 60  # as on a cluster, until a replica has reported its start
# Targets by containerConcurrency, highest first. KPA aims at 70% of its target, hence the 11.
TARGETS = {8: (11, 8, 6.5, 5, 3.8, 2.8, 1.8, 1, 0.4), None: (32, 23, 16, 11, 8, 5, 2.8, 1.4, 0.4)}
# The targets of the same manifest: the README's, and the default, lowered to containerConcurrency.
UNTUNED_TARGETS = {8: (5, 8), None: (5, 16)}
_CLAIRVOYANT_BIN_S = 30


class Result(NamedTuple):
    """One run's replica-seconds, and the share of its requests that met the objective."""

    cost: float
    attainment: float


Sweep = dict[float, Result]  # by target, or by size for the fixed fleet


class Runs:
    """Simulates one draw of a load on a service with one containerConcurrency."""

    def __init__(self, demand: Demand, min_replicas: int, limit: int | None, seed: int) -> None:
        self._demand, self._min_replicas, self._limit, self._seed = (
            demand,
            min_replicas,
            limit,
            seed,
        )
        self.fixed: Sweep = {}
        self._right_size = self._sweep_fixed_fleet()
        self.max_cost = MAX_FACTOR * self._right_size * (demand.workload.duration_s - WARM_UP_S)

    def sweep(self, name: str, start_s: float) -> Sweep:
        """Lowers a policy's target until it reaches the highest level or stays at maxReplicas."""
        make: Callable[[], Baseline | None]
        make = (
            partial(clairvoyant, self._demand, start_s) if name == "clairvoyant" else POLICIES[name]
        )
        required = () if name == "clairvoyant" else UNTUNED_TARGETS[self._limit]
        sweep: Sweep = {}
        for target in TARGETS[self._limit]:
            if self._limit and target > self._limit and name != "kpa":
                continue
            done = any(
                r.attainment >= LEVELS[-1] or r.cost > 0.97 * self.max_cost for r in sweep.values()
            )
            if target in required or not done:
                sweep[target] = self.at_target(make(), target, start_s)
        return sweep

    def at_target(self, baseline: Baseline | None, target: float, start_s: float) -> Result:
        """Runs one policy, or else Headrace's whole scaler, from the right fixed fleet."""
        scaling = Scaling(self._min_replicas, MAX_FACTOR * self._right_size, target=target)
        return self._run(baseline, scaling, start_s, self._right_size)

    def _sweep_fixed_fleet(self) -> int:
        """Returns the smallest fixed fleet that reaches the highest level, or nearly its best."""

        def run(size: int) -> Result:
            if size not in self.fixed:
                scaling = Scaling(size, size)
                self.fixed[size] = self._run(lambda *_: Decision(size, ""), scaling, 0, size)
            return self.fixed[size]

        # Some requests of a trace are too long to meet the objective on any fleet.
        enough = min(LEVELS[-1], run(64).attainment - NEARLY)
        low, high = 0, 64
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if run(middle).attainment >= enough else (middle, high)
        size = high
        while size > 1 and run(size).attainment >= LEVELS[0]:
            size -= 1
        return high

    def _run(
        self, baseline: Baseline | None, scaling: Scaling, start_s: float, size: int
    ) -> Result:
        service = ServiceSpec("b", "default", "b", "", scaling, container_concurrency=self._limit)
        setup = SimulationSetup(service, PROFILE, start_s, size, assumed_start_s=ASSUMED_START_S)
        simulation = Simulation(setup, baseline)
        workload, clients = self._demand.workload, dict(self._demand.clients)
        simulation.schedule(workload.requests)
        next_request = partial(LENGTHS.draw, rng=random.Random(self._seed))
        cost = 0
        for second in range(math.ceil(workload.duration_s)):
            if second in clients:
                simulation.set_clients(clients[second], next_request)
            replicas = simulation.step().replicas
            if second >= WARM_UP_S:
                cost += replicas
        simulation.set_clients(0, next_request)
        while not simulation.idle:
            simulation.step()
        counted = [outcome for outcome in simulation.run.outcomes if outcome.at_s >= WARM_UP_S]
        return Result(cost, sum(map(OBJECTIVE.met_by, counted)) / len(counted))


def clairvoyant(demand: Demand, start_s: float) -> Baseline:
    """Returns a policy that knows each half minute's load, and starts replicas just in time."""
    bin_s, (requests, duration_s) = _CLAIRVOYANT_BIN_S, demand.workload
    bins = math.ceil(duration_s / bin_s) + 1
    prompt_rates, output_rates, clients = [0.0] * bins, [0.0] * bins, [0] * bins
    for request in requests:
        index = min(int(request.at_s / bin_s), bins - 1)
        prompt_rates[index] += request.prompt_tokens / bin_s
        output_rates[index] += request.output_tokens / bin_s
    for from_s, count in demand.clients:
        clients[from_s // bin_s :] = [count] * (bins - from_s // bin_s)
    sizes: list[int] = []

    def decide(observation: Observation, now_s: float) -> Decision:
        scaling = observation.scaling
        if not sizes:
            target = scaling.target
            token_s = PROFILE.step_s / target + PROFILE.step_per_sequence_s
            sizes.extend(
                math.ceil(prompt * PROFILE.prompt_token_s + output * token_s + count / target)
                for prompt, output, count in zip(prompt_rates, output_rates, clients, strict=True)
            )
        ahead = sizes[int(now_s / bin_s) : int((now_s + start_s) / bin_s) + 1]
        size = max(*ahead, scaling.min_replicas, min(1, int(observation.traffic.waiting)))
        return Decision(min(size, scaling.max_replicas), "")

    return decide
