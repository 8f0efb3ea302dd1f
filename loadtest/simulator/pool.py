"""Simulates several services side by side, on one pool of GPUs that are all alike."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from autoscaler.policy.decision import Decision
from autoscaler.pool.machine import MachineGpus, never_fits
from autoscaler.pool.model import Cause
from autoscaler.pool.pool import GpuPool
from autoscaler.pool.service_grant import NO_LIMIT, ServiceGrant
from autoscaler.revisions import ServiceDecision
from headrace_core.errors import BadInput
from loadtest.pool_results import PoolRun, ServiceResult
from loadtest.results import Run
from loadtest.simulator.first_come import FirstComeFirstServed
from loadtest.simulator.simulation import Baseline, Simulation, SimulationSetup
from loadtest.workload import Workload
from manifests.spec import ServiceSpec


@dataclass
class ServiceRun:
    """One service's part of a pool's run."""

    run: Run
    gpus_each: int  # of a replica
    starting_gpu_seconds: int = 0
    waiting_seconds: int = 0  # for which a replica that it needed had no GPUs
    preemptions: Counter[Cause] = field(default_factory=Counter)  # of its replicas


def simulate_pool(
    setups: Sequence[SimulationSetup],
    workloads: Mapping[str, Workload],
    gpus: int | None,
    *,
    baseline: Callable[[ServiceSpec], Baseline | None] = lambda _: None,
    shared: bool = True,
    should_stop: Callable[[Mapping[str, ServiceRun]], bool] | None = None,
) -> dict[str, ServiceRun]:
    """Runs each service's workload to the end of all. Both go by the services' keys.

    Unless the GPUs are `shared` by Headrace's allocator, each service scales alone and they go to
    whoever asked first. With `gpus` of None there are GPUs to spare. `should_stop` is called each
    second, for a search to abandon a run.
    """
    simulation = PoolSimulation(setups, gpus, baseline, shared=shared)
    for key, workload in workloads.items():
        simulation.services[key].schedule(workload.requests)
    duration_s = max(workload.duration_s for workload in workloads.values())
    while True:
        simulation.step()
        interrupted = should_stop is not None and should_stop(simulation.runs)
        if interrupted or (simulation.now_s >= duration_s and simulation.idle):
            for service in simulation.services.values():
                service.finish().interrupted = interrupted
            return simulation.runs


def as_pool_run(
    label: str, gpus: int | None, setups: Sequence[SimulationSetup], runs: Mapping[str, ServiceRun]
) -> PoolRun:
    """Returns what `simulate_pool` gave in the form that is summarized and saved."""
    services = [
        ServiceResult(
            namespace=setup.service.namespace,
            name=setup.service.name,
            objective=setup.service.scaling.objective,
            gpus_per_replica=result.gpus_each,
            starting_gpu_seconds=result.starting_gpu_seconds,
            gpu_wait_s=result.waiting_seconds,
            preemptions={cause.name.lower(): n for cause, n in sorted(result.preemptions.items())},
            run=result.run,
        )
        for setup in setups
        for result in [runs[setup.service.key]]
    ]
    return PoolRun(label, gpus, services)


def smallest_possible_pool(setups: Sequence[SimulationSetup]) -> int:
    """Returns the GPUs that hold every service's first replicas, and the largest replica."""
    return max(_initial_gpus(setups), *(_gpus_each(setup.service) for setup in setups))


class PoolSimulation:
    """Steps the services' simulations together, with an allocation after each decision."""

    def __init__(
        self,
        setups: Sequence[SimulationSetup],
        gpus: int | None,
        baseline: Callable[[ServiceSpec], Baseline | None] = lambda _: None,
        *,
        shared: bool = True,
    ) -> None:
        """Raises `BadInput` if the pool is too small for a replica, or for the minimums."""
        if gpus is not None:
            _require_room(setups, gpus)
        self.now_s = 0.0
        self.services = {
            setup.service.key: Simulation(setup, baseline(setup.service), setup.service.key)
            for setup in setups
        }
        self.runs = {
            key: ServiceRun(service.run, service.fleet.gpus_each)
            for key, service in self.services.items()
        }
        self._gpus = MachineGpus(gpus, lambda state, _: _gpus_each(state.service)) if gpus else None
        self._pool = GpuPool()
        self._first_come = FirstComeFirstServed(gpus) if gpus and not shared else None
        self._last_counts: list[tuple[int, ...]] = []

    @property
    def idle(self) -> bool:
        return all(service.idle for service in self.services.values())

    def step(self) -> None:
        """Simulates the next second."""
        self.now_s += 1
        decisions = {key: service.advance() for key, service in self.services.items()}
        if self._first_come:
            fleets = {key: service.fleet for key, service in self.services.items()}
            grants = self._first_come.allocate(fleets, decisions)
        else:
            grants = self._allocate(decisions) if self._gpus else {}
        for key, service in self.services.items():
            decision, grant, result = decisions[key], grants.get(key, NO_LIMIT), self.runs[key]
            if decision.only_kept and grant.revisions and not self._first_come:
                decision = grant.limit(ServiceDecision(decision)).unsplit
            service.reconcile(decision, grant)
            result.starting_gpu_seconds += service.fleet.starting_count * result.gpus_each
            result.waiting_seconds += grant.waiting > 0

    def _allocate(self, decisions: Mapping[str, Decision]) -> Mapping[str, ServiceGrant]:
        counts: list[tuple[int, ...]] = [
            (decision.replicas, decision.needed, len(fleet.replicas), fleet.live_count)
            for key, decision in decisions.items()
            for fleet in [self.services[key].fleet]
        ]
        # Most seconds change nothing, and describing every replica is most of a second's work.
        if counts != self._last_counts or not self._pool.is_settled:
            self._last_counts = counts
            for key, service in self.services.items():
                state = service.fleet.state(self.now_s)
                self._pool.update(state, ServiceDecision(decisions[key]), service.start_s)
            self._pool.allocate(self._gpus, self.now_s)
            for key, preemption in self._pool.new_preemptions:
                self.runs[key].preemptions[preemption.cause] += 1
        return self._pool.grants


def _require_room(setups: Sequence[SimulationSetup], gpus: int) -> None:
    for setup in setups:
        if problem := never_fits(_gpus_each(setup.service), gpus):
            raise BadInput(f"{setup.service.key}: {problem}")
    if (initial := _initial_gpus(setups)) > gpus:
        is_stated = any(setup.initial_replicas is not None for setup in setups)
        source, cure = "their minReplicas", "set minReplicas: 0"
        if is_stated:
            source, cure = "--initial-replicas", "lower that"
        raise BadInput(
            f"the services begin with {initial} GPUs, by {source}, and the pool has {gpus}; "
            f"raise --gpus, or {cure}"
        )


def _gpus_each(service: ServiceSpec) -> int:
    return service.gpus * service.pods


def _initial_gpus(setups: Sequence[SimulationSetup]) -> int:
    return sum(setup.initial_size * _gpus_each(setup.service) for setup in setups)
