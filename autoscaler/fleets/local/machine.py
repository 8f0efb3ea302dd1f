"""Fits a service, whose manifest was written for a cluster, to this machine's GPUs and cores."""

from dataclasses import dataclass
from typing import NamedTuple

from autoscaler.pool.machine import never_fits
from manifests.spec import EngineName, ServiceSpec

_CLUSTER_ONLY_FIELDS = ("image", "volumeMounts", "lifecycle", "initContainers", "containers")


class Fit(NamedTuple):
    """How a service's replicas run on this machine."""

    engine: EngineName
    gpus: int  # for each replica
    max_replicas: int | None  # that the GPUs allow; None if it uses none
    notes: tuple[str, ...]  # where this differs from what the manifest asks for
    problem: str = ""  # why it can never start


@dataclass(frozen=True)
class Machine:
    """This machine's resources, and the options of `up` that say how to use them."""

    engine: EngineName = "auto"  # anything else overrides the manifests
    gpu_ids: tuple[str, ...] = ()
    has_vllm: bool = False
    cpus: int = 1
    max_spares: int = 0
    pool_size: int | None = None  # of `--gpus`; more than the machine has makes them all pretend

    @property
    def is_pretend(self) -> bool:
        return (self.pool_size or 0) > len(self.gpu_ids)

    @property
    def pool_ids(self) -> tuple[str, ...]:
        """Returns the GPUs that the replicas share."""
        if self.is_pretend:
            return tuple(map(str, range(self.pool_size or 0)))
        return self.gpu_ids[: self.pool_size]

    def fit(self, service: ServiceSpec) -> Fit:
        engine = service.engine if self.engine == "auto" else self.engine
        requested = service.gpus * service.pods
        present = 0 if self.is_pretend and engine != "synthetic" else len(self.pool_ids)
        # vLLM takes a GPU whether or not the manifest asks for one.
        uses_vllm = engine == "vllm" or (engine == "auto" and self.has_vllm)
        gpus = max(1, requested) if uses_vllm else requested
        if not present or (engine == "synthetic" and self.pool_size is None):
            gpus = 0
        elif self.pool_size is None:  # a pool of a stated size is as strict as a cluster
            gpus = min(gpus, present)
        max_replicas = present // gpus if 0 < gpus <= present else None
        notes = [service.priority_warning] if gpus and service.priority_warning else []
        if self.pool_size and present and not gpus:
            notes.append("it asks for no GPU, and so is outside the pool")
        if requested > max(present, gpus):
            using = f"{gpus} GPU(s)" if gpus else "what is here"
            notes.append(
                f"it asks for {requested} GPU(s) and this machine has {present or 'none'}; "
                f"running on {using}"
            )
        if max_replicas and max_replicas < service.scaling.max_replicas:
            notes.append(f"this machine's {present} GPU(s) allow {max_replicas} replica(s)")
        if service.pods > 1:
            notes.append(f"a replica is one process here, not {service.pods} pods")
        fields = service.container | service.pod
        if ignored := [name for name in _CLUSTER_ONLY_FIELDS if name in fields]:
            notes.append(f"{', '.join(ignored)}: ignored outside a cluster")
        return Fit(engine, gpus, max_replicas, tuple(notes), never_fits(gpus, present))

    def threads(self, service: ServiceSpec) -> int:
        """Returns each replica's share of the cores. Replicas that compete for them are slower."""
        return max(1, self.cpus // service.scaling.max_replicas)
