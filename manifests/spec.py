"""Defines `ServiceSpec`: a validated manifest with every default filled in."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from headrace_core.units import parse_quantity
from manifests.accelerators import count_accelerators
from manifests.names import INFERENCE_KIND, MODELS_PATH

EngineName = Literal["auto", "vllm", "transformers", "synthetic"]
MIN_CANARY_REQUESTS = 20  # no canary is judged on fewer


@dataclass(frozen=True)
class LatencyObjective:
    """Limits on a request's latency, and the percentage of requests that must be within them."""

    ttft_s: float | None = None  # the time to the first token, from the arrival at the gateway
    tpot_s: float | None = None  # the mean time for each later token
    percent: float = 99
    target_is_ceiling: bool = False  # the manifest states a target, which is never exceeded

    def to_json(self) -> dict[str, Any]:
        """Returns the keys that `check --json` and `status --json` print."""
        return {"ttft_s": self.ttft_s, "tpot_s": self.tpot_s, "percent": self.percent}

    def __str__(self) -> str:
        limits_s = {"the first token": self.ttft_s, "each later token": self.tpot_s}
        parts = [f"{what} within {limit_s:g} s" for what, limit_s in limits_s.items() if limit_s]
        return f"{self.percent:g}% of requests get {' and '.join(parts)}"


@dataclass(frozen=True)
class Scaling:
    """The bounds, the target and the delays by which a service is autoscaled."""

    min_replicas: int = 1
    max_replicas: int = 1
    metric: Literal["concurrency", "rps"] = "concurrency"
    target: float = 16  # the metric's value for each replica
    window_s: float | None = None  # the span of load that a scale-down looks at; None is automatic
    scale_down_delay_s: float = 0
    scale_to_zero_delay_s: float = 0  # a further delay before the scale to zero
    forecast: bool = True  # whether replicas are started ahead of bursts that recur
    objective: LatencyObjective | None = None  # with one, the target is learnt


@dataclass(frozen=True)
class CanaryPlan:
    """The shares of the requests that a new revision gets in turn, and what each step takes.

    It is stored by field name with the canary's progress.
    """

    steps: tuple[int, ...]  # rising percentages; the promotion follows the last
    step_s: float = 300
    step_requests: int = 200

    def __str__(self) -> str:
        shares = ", then ".join(f"{percent}%" for percent in self.steps)
        return f"{shares}, each for {self.step_s:g} s and {self.step_requests} requests"


# `Mount` and `Parallelism` enter the revision hash as JSON lists. They must stay named tuples,
# with their fields in this order.
class Mount(NamedTuple):
    """A storage URI, and the path at which the engine's flags expect its files."""

    path: str
    uri: str


class Parallelism(NamedTuple):
    """The pods of one replica, and vLLM's tensor and pipeline parallel sizes across them."""

    pods: int
    tensor: int
    pipeline: int


class Cors(NamedTuple):
    """The pages that browsers may call a service from, with the defaults of vLLM's flags."""

    origins: tuple[str, ...]
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False


class Publication(NamedTuple):
    """How callers find an LLMInferenceService under `publishers/NAMESPACE/models/`."""

    model_name: str
    group: str = ""  # the services of a namespace's group share the requests for a common name
    weight: int = 0  # its part of those


class RequestLimits(NamedTuple):
    """Those settings of a revision that gateways apply."""

    timeout_s: int
    concurrency: int | None  # of each replica


class RolloutLimits(NamedTuple):
    """How far a rollout may go below and above the replica count: `1`, say, or `25%`."""

    max_unavailable: str
    max_surge: str

    def counts(self, replicas: int) -> tuple[int, int]:
        """Returns both as numbers of replicas, rounded as for a Deployment."""
        unavailable, surge = (
            int(text[:-1]) * replicas / 100 if text.endswith("%") else int(text) for text in self
        )
        return max(math.floor(unavailable), 0 if surge else 1), math.ceil(surge)


@dataclass(frozen=True)
class KeySources:
    """The places that a service's API keys come from.

    It is stored by field name in the record of each revision.
    """

    digests: tuple[str, ...] = ()  # SHA-256 of each key that is written in the manifest itself
    secrets: tuple[tuple[str, str], ...] = ()  # a Secret's name, and one entry or "" for all
    file: str = ""
    env_from: tuple[str, ...] = ()  # those sources of `envFrom` that have set a key


@dataclass(frozen=True)
class ServiceSpec:
    """Everything that Headrace needs to run and scale one model, from any kind of manifest."""

    name: str
    namespace: str
    served_name: str  # the model's name in requests
    storage_uri: str | None
    scaling: Scaling = Scaling()
    container_concurrency: int | None = None
    timeout_s: int = 300
    engine: EngineName = "auto"
    engine_args: tuple[str, ...] = ()
    # The model's container as the manifest wrote it, under Kubernetes' field names.
    container: dict[str, Any] = field(default_factory=dict)
    custom: bool = False  # `container` runs the user's own server, not one of Headrace's engines
    # The pod's fields, in the same form. Its `containers` are the sidecars alone.
    pod: dict[str, Any] = field(default_factory=dict)
    storage: dict[str, Any] | None = None  # KServe's `model.storage`
    storage_secret: str = ""
    stopped: bool = False
    runtime_version: str = ""
    prefetch_nodes: int = 0  # how many nodes are to have its weights, whatever its replicas
    canary_percent: int | None = None  # None sends all traffic to a new revision
    canary_plan: CanaryPlan | None = None  # with one, a new revision is a canary that is judged
    node_wait_s: int = 300  # how long a rollout waits for a node before it drains an old replica
    key_sources: KeySources | None = None  # None if requests need no API key
    key_variables: tuple[str, ...] = ()  # those that hold keys, and so must not reach a replica
    unread_key_source: str = ""  # why it cannot be known whether a service without keys has one
    # The settings that came from variables or files, by the text that refers to them.
    resolved_settings: dict[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()  # further names of the model in requests
    cors: Cors | None = None
    context_tokens: int = 0  # from --max-model-len; 0 where only a replica can tell
    forces_usage: bool = False  # --enable-force-include-usage
    continuous_usage: bool = True  # whether its engine may be asked for the usage in every chunk
    by_prefix: bool = True  # prefix routing; otherwise the least loaded replica is picked
    cache_per_key: bool = False  # API keys do not share a prefix cache
    reserved_slots: int = 0  # of each replica, kept free for requests of high priority
    weights_path: str = MODELS_PATH  # where `storage_uri` is mounted
    subfolder: str = ""  # the model's folder, relative to `weights_path`
    mounts: tuple[Mount, ...] = ()  # what is pulled besides the model, such as LoRA adapters
    adapters: tuple[str, ...] = ()  # the names of the LoRA adapters in requests
    parallelism: Parallelism | None = None  # None leaves it to the engine's flags
    wants_fabric: bool = False
    claimed_gpus: int = 0  # of each pod, through `resourceClaims`
    kind: str = INFERENCE_KIND
    rollout_limits: RolloutLimits | None = None  # None starts all new replicas at once
    publication: Publication | None = None
    http_route: dict[str, Any] | None = None  # the `parentRefs` and `hostnames` of its HTTPRoute
    configs: tuple[tuple[str, str], ...] = ()  # the namespace and the name of each that is merged
    # An LLMInferenceService with its configs merged in and without keys, for a revision's record.
    merged_manifest: dict[str, Any] = field(default_factory=dict, repr=False)
    # Set only outside a cluster: the variables, with the values from Secrets and ConfigMaps.
    resolved_env: dict[str, str] = field(default_factory=dict, repr=False)
    # Likewise: the value of its PriorityClass, or None if that is not among the manifests.
    priority: int | None = 0
    preempts: bool = True
    warnings: tuple[str, ...] = ()

    @cached_property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def request_limits(self) -> RequestLimits:
        return RequestLimits(self.timeout_s, self.container_concurrency)

    @property
    def sources(self) -> list[Mount]:
        """Returns everything that is mounted, with the model first."""
        if not self.storage_uri:
            return list(self.mounts)
        return [Mount(self.weights_path, self.storage_uri), *self.mounts]

    @property
    def env(self) -> dict[str, str]:
        """Returns the environment variables whose values are written in the manifest itself."""
        return {
            variable["name"]: variable.get("value", "")
            for variable in self.container.get("env", [])
            if "valueFrom" not in variable
        }

    @property
    def gpus(self) -> int:
        """Returns the number of GPUs or TPU chips of each pod."""
        return count_accelerators(self.container) or self.claimed_gpus

    @property
    def loads_weights(self) -> bool:
        """Returns whether one of Headrace's engines loads `storage_uri`."""
        return bool(self.storage_uri) and not self.custom and self.engine != "synthetic"

    @property
    def likely_engine(self) -> EngineName:
        """Returns the engine, with `auto` replaced by what Headrace's own images would choose."""
        if self.engine != "auto":
            return self.engine
        return "vllm" if self.gpus or self.parallelism else "transformers"

    @property
    def pods(self) -> int:
        """Returns the number of pods of each replica. A replica with several is a gang."""
        return self.parallelism.pods if self.parallelism else 1

    @property
    def priority_warning(self) -> str:
        """Says that its PriorityClass is unknown, if so. That matters only outside a cluster."""
        if self.priority is not None:
            return ""
        name = self.pod["priorityClassName"]
        return f"the PriorityClass {name} is not among the manifests, so its priority is 0 here"

    @property
    def memory_limit_bytes(self) -> int | None:
        limit = self.container.get("resources", {}).get("limits", {}).get("memory")
        return int(parse_quantity(limit)) if limit else None

    @cached_property
    def revision(self) -> str:
        """Returns a hash that changes exactly when the replicas must be replaced.

        The names and values of the parts are a stored format. Empty parts are left out, so that a
        part added in a later release renames no revision.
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
            "weights_path": "" if self.weights_path == MODELS_PATH else self.weights_path,
            "subfolder": self.subfolder,
            "mounts": self.mounts,
            "parallelism": self.parallelism,
            "wants_fabric": self.wants_fabric,
            "kind": "" if self.kind == INFERENCE_KIND else self.kind,
        }
        text = json.dumps({name: part for name, part in parts.items() if part}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    def serve_args(self, *options: str, engine: EngineName, gpus: int, uri: str) -> list[str]:
        """Returns the arguments of `headrace` that run one replica, without the engine's flags."""
        args = ["serve", f"--name={self.served_name}", f"--engine={engine}", f"--gpus={gpus}"]
        args += [f"--drain-timeout={self.timeout_s}", *options]
        if self.container_concurrency:
            args.append(f"--max-concurrency={self.container_concurrency}")
        if self.subfolder:
            args.append(f"--subfolder={self.subfolder}")
        return [*args, "--", uri]
