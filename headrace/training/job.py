"""Defines a training job with every default filled in, whatever kind of manifest it came from."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace_core.kube.objects import Object
from manifests.accelerators import count_accelerators

RestartPolicy = Literal["Never", "OnFailure", "ExitCode"]
CleanPodPolicy = Literal["None", "Running", "All"]
# The job succeeds once its leads have. A peer should end with them; a helper runs until stopped.
Part = Literal["lead", "peer", "helper"]


class Role(NamedTuple):
    """A rank's name, its part in the job's success, and its restart policy."""

    name: str  # as in `worker-3`
    part: Part
    restart: RestartPolicy


class Rank(NamedTuple):
    """One pod of a job, or one process on this machine."""

    role: Role
    hostname: str
    template: Object  # of its pod, with the main container first

    @property
    def main(self) -> Object:
        """Returns the container that runs the training."""
        container: Object = self.template["spec"]["containers"][0]
        return container


@dataclass(frozen=True)
class JobPolicy:
    """The retries, deadline and clean-up of a job, from Kubeflow's `runPolicy`."""

    max_retries: int = 3
    deadline_s: int | None = None
    keep_s: int | None = None  # ttlSecondsAfterFinished; None keeps it until it is deleted
    clean: CleanPodPolicy = "None"
    node_wait_s: int = 300
    # Its manifest states that wait, and so lets it hold some GPUs until nodes come for the rest.
    waits_for_nodes: bool = False


class RunTarget(NamedTuple):
    """Where a job is to run, which decides the addresses that its ranks are given."""

    namespace: str = "default"  # for a manifest that names none
    local_port: int | None = None  # a free one, on this machine

    @property
    def local(self) -> bool:
        return self.local_port is not None

    def address(self, hostname: str, job: str) -> str:
        return "127.0.0.1" if self.local else f"{hostname}.{job}"

    def port(self, default: int) -> int:
        return self.local_port or default


@dataclass(frozen=True)
class Job:
    """A gang of ranks that start, fail and restart together."""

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
