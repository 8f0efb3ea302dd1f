"""What this machine can give a replica."""

from dataclasses import dataclass
from typing import NamedTuple

from manifests.spec import EngineName, ServiceSpec

_CLUSTER_ONLY = ("image", "volumeMounts", "lifecycle", "initContainers", "containers")


class Fit(NamedTuple):
    engine: EngineName
    gpus: int
    ceiling: int | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Machine:
    engine: EngineName = "auto"  # anything else overrides the manifests
    gpu_ids: tuple[str, ...] = ()
    has_vllm: bool = False
    cpus: int = 1
    spares: int = 0  # the most

    def fit(self, service: ServiceSpec) -> Fit:
        engine = service.engine if self.engine == "auto" else self.engine
        asked, present = service.gpus * service.pods, len(self.gpu_ids)
        # vLLM takes a GPU whether or not the manifest asks for one.
        wanted = asked or int(engine == "vllm" or (engine == "auto" and self.has_vllm))
        gpus = 0 if engine == "synthetic" else min(wanted, present)
        ceiling = present // gpus if gpus else None
        notes = []
        if asked > present:
            using = f"{gpus} GPU(s)" if gpus else "what is here"
            notes.append(
                f"it asks for {asked} GPU(s) and this machine has {present or 'none'}; "
                f"running on {using}"
            )
        if ceiling and ceiling < service.scaling.max_replicas:
            notes.append(f"this machine's {present} GPU(s) allow {ceiling} replica(s)")
        if service.pods > 1:
            notes.append(f"a replica is one process here, not {service.pods} pods")
        written = service.container | service.pod
        if unused := [name for name in _CLUSTER_ONLY if name in written]:
            notes.append(f"{', '.join(unused)}: ignored outside a cluster")
        return Fit(engine, gpus, ceiling, tuple(notes))

    def threads(self, service: ServiceSpec) -> int:
        """Replicas that fight over cores are slower than one alone, so each gets a share."""
        return max(1, self.cpus // service.scaling.max_replicas)
