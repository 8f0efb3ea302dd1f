"""A manifest with every default filled in: what the rest of Headrace works from."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from headrace_core.units import parse_quantity
from manifests.accelerators import count_accelerators
from manifests.names import MODELS_PATH

EngineName = Literal["auto", "vllm", "transformers", "synthetic"]


@dataclass(frozen=True)
class Scaling:
    min_replicas: int = 1
    max_replicas: int = 1
    metric: Literal["concurrency", "rps"] = "concurrency"
    target: float = 16
    window_s: float | None = None  # of load, to shrink by; None leaves it to the policy
    scale_down_delay_s: float = 0
    last_replica_s: float = 0  # a further delay before zero


class Mount(NamedTuple):
    path: str  # as the engine's flags know it
    uri: str


class Parallelism(NamedTuple):
    pods: int
    tensor: int
    pipeline: int


@dataclass(frozen=True)
class KeySources:
    digests: tuple[str, ...] = ()  # of the keys that stand in the manifest itself
    secrets: tuple[tuple[str, str], ...] = ()  # a name, and one entry or "" for all
    file: str = ""


@dataclass(frozen=True)
class ServiceSpec:
    name: str
    namespace: str
    served_name: str
    storage_uri: str | None
    scaling: Scaling = Scaling()
    container_concurrency: int | None = None
    timeout_s: int = 300
    engine: EngineName = "auto"
    engine_args: tuple[str, ...] = ()
    # The model's container as the manifest wrote it, under Kubernetes' field names.
    container: dict[str, Any] = field(default_factory=dict)
    custom: bool = False  # the container is the user's own server
    pod: dict[str, Any] = field(default_factory=dict)  # likewise; `containers` has the sidecars
    storage: dict[str, Any] | None = None
    storage_secret: str = ""
    stopped: bool = False
    runtime_version: str = ""
    canary_percent: int | None = None  # None gives a new revision everything
    node_wait_s: int = 300  # before a rollout takes a GPU from an old replica
    key_sources: KeySources | None = None  # None for a service that is open
    by_prefix: bool = True
    cache_per_key: bool = False
    weights_path: str = MODELS_PATH  # where `storage_uri` is mounted
    subfolder: str = ""  # of that, with the model in it
    mounts: tuple[Mount, ...] = ()  # what is pulled besides
    adapters: tuple[str, ...] = ()  # further names in requests
    parallelism: Parallelism | None = None  # None leaves it to the engine's flags
    wants_fabric: bool = False
    # Outside a cluster: its variables, with those from Secrets and ConfigMaps among the manifests.
    resolved_env: dict[str, str] = field(default_factory=dict, repr=False)
    warnings: tuple[str, ...] = ()

    @cached_property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def sources(self) -> list[Mount]:
        """Everything that is mounted, the model first."""
        return (
            [Mount(self.weights_path, self.storage_uri), *self.mounts]
            if self.storage_uri
            else list(self.mounts)
        )

    @property
    def env(self) -> dict[str, str]:
        """The variables whose values stand in the manifest itself."""
        variables = self.container.get("env", [])
        return {v["name"]: v.get("value", "") for v in variables if "valueFrom" not in v}

    @property
    def gpus(self) -> int:
        """Or TPU chips, of each pod."""
        return count_accelerators(self.container)

    @property
    def pods(self) -> int:
        """Of each replica. More than one make a gang."""
        return self.parallelism.pods if self.parallelism else 1

    @property
    def memory_limit_bytes(self) -> int | None:
        limit = self.container.get("resources", {}).get("limits", {}).get("memory")
        return int(parse_quantity(limit)) if limit else None

    @cached_property
    def revision(self) -> str:
        """Changes exactly when replicas must be replaced.

        Empty parts are left out, so that a part added in a later release renames no revision.
        """
        parts = {
            "served_name": self.served_name,
            "storage_uri": self.storage_uri,
            "container_concurrency": self.container_concurrency,
            "timeout_s": self.timeout_s,
            "engine": self.engine,
            "engine_args": self.engine_args,
            "container": self.container,
            "pod": self.pod,
            "runtime_version": self.runtime_version,
            "weights_path": self.weights_path != MODELS_PATH and self.weights_path,
            "subfolder": self.subfolder,
            "mounts": self.mounts,
            "parallelism": self.parallelism,
            "wants_fabric": self.wants_fabric,
        }
        text = json.dumps({name: part for name, part in parts.items() if part}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    def serve_args(self, *options: str, engine: EngineName, gpus: int, uri: str) -> list[str]:
        """The arguments of `headrace` that run one replica, up to the engine's own."""
        args = ["serve", f"--name={self.served_name}", f"--engine={engine}", f"--gpus={gpus}"]
        args += [f"--drain-timeout={self.timeout_s}", *options]
        if self.container_concurrency:
            args.append(f"--max-concurrency={self.container_concurrency}")
        if self.subfolder:
            args.append(f"--subfolder={self.subfolder}")
        return [*args, "--", uri]
