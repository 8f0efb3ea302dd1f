"""A training manifest with every default filled in."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace_core.kube.objects import Object
from manifests.accelerators import count_accelerators

Restart = Literal["Never", "OnFailure", "ExitCode"]
Clean = Literal["None", "Running", "All"]
# The job succeeds once its leads have. A peer should end with them; a helper runs until stopped.
Part = Literal["lead", "peer", "helper"]


class Role(NamedTuple):
    name: str  # as in `worker-3`
    part: Part
    restart: Restart


class Rank(NamedTuple):
    role: Role
    hostname: str
    template: Object  # of its pod, with the main container first

    @property
    def main(self) -> Object:
        container: Object = self.template["spec"]["containers"][0]
        return container


@dataclass(frozen=True)
class JobPolicy:
    max_retries: int = 3
    deadline_s: int | None = None
    keep_s: int | None = None  # after its end; None keeps it until it is deleted
    clean: Clean = "None"
    node_wait_s: int = 300


class RunTarget(NamedTuple):
    """Where a job is to run, as far as its ranks must know."""

    namespace: str = "default"  # for a manifest that names none
    local_port: int | None = None  # a free one, on this machine

    @property
    def local(self) -> bool:
        return self.local_port is not None

    def address(self, hostname: str, job: str) -> str:
        return "127.0.0.1" if self.local else f"{hostname}.{job}"

    def port(self, usual: int) -> int:
        return self.local_port or usual


@dataclass(frozen=True)
class Job:
    name: str
    namespace: str
    kind: str
    ranks: tuple[Rank, ...]
    policy: JobPolicy = JobPolicy()
    objects: tuple[Object, ...] = ()  # the ConfigMaps and Secrets that we mount for it
    suspended: bool = False
    wants_fabric: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def gpus(self) -> int:
        return sum(count_accelerators(rank.main) for rank in self.ranks)
