"""Fits a service, whose manifest was written for a cluster, to this machine's GPUs and cores."""

from dataclasses import dataclass
from typing import NamedTuple

from manifests.spec import EngineName, ServiceSpec

_CLUSTER_ONLY_FIELDS = ("image", "volumeMounts", "lifecycle", "initContainers", "containers")


class Fit(NamedTuple):
    """How a service's replicas run on this machine."""

    engine: EngineName
    gpus: int  # for each replica
    max_replicas: int | None  # that the GPUs allow; None if it uses none
    notes: tuple[str, ...]  # where this differs from what the manifest asks for


@dataclass(frozen=True)
class Machine:
    """This machine's resources, and the options of `up` that say how to use them."""

    engine: EngineName = "auto"  # anything else overrides the manifests
    gpu_ids: tuple[str, ...] = ()
    has_vllm: bool = False
    cpus: int = 1
    max_spares: int = 0

    def fit(self, service: ServiceSpec) -> Fit:
        engine = service.engine if self.engine == "auto" else self.engine
        requested, present = service.gpus * service.pods, len(self.gpu_ids)
        uses_vllm = engine == "vllm" or (engine == "auto" and self.has_vllm)
        if engine == "synthetic":
            gpus = 0
        elif uses_vllm:  # which takes a GPU whether or not the manifest asks for one
            gpus = min(max(1, requested), present)
        else:
            gpus = min(requested, present)
        max_replicas = present // gpus if gpus else None
        notes = []
        if requested > present:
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
        return Fit(engine, gpus, max_replicas, tuple(notes))

    def threads(self, service: ServiceSpec) -> int:
        """Returns each replica's share of the cores. Replicas that compete for them are slower."""
        return max(1, self.cpus // service.scaling.max_replicas)
