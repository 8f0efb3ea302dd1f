"""Defines the fields of an LLMInferenceService and of its config.

v1alpha1 and v1alpha2 share one schema, since an API server hands either out as the other. Nearly
every field is optional, because a config may supply it.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from manifests.kinds.inference_service.schema import Replicas
from manifests.parse.schema import (
    Container,
    Count,
    Entries,
    Items,
    Metadata,
    Opaque,
    PodFields,
    Positive,
    Quantity,
    SchemaModel,
    Text,
    refuse_boolean,
)

CONFIG_KIND = "LLMInferenceServiceConfig"
VERSIONS = ("v1alpha2", "v1alpha1")  # the stored one first
MAIN_CONTAINER = "main"

ApiVersion = Literal[
    "serving.kserve.io/v1alpha2",
    "serving.kserve.io/v1alpha1",
    "headrace.dev/v1alpha2",
    "headrace.dev/v1alpha1",
]
Weight = Annotated[int, Field(ge=0, le=1_000_000), BeforeValidator(refuse_boolean)]


class Adapter(SchemaModel):
    name: Text
    uri: Text


class Lora(SchemaModel):
    adapters: Items[Adapter] = []
    max_rank: Positive | None = None
    max_adapters: Positive | None = None
    max_cpu_adapters: Positive | None = None


class Confidential(SchemaModel):
    enabled: bool = False
    resource_id: Text = ""


class Model(SchemaModel):
    uri: Text = ""
    name: Text = ""
    criticality: Literal["Critical", "Standard", "Sheddable"] = "Standard"
    lora: Lora = Field(default_factory=Lora)
    confidential: Confidential = Field(default_factory=Confidential)


class Keda(SchemaModel):
    idle_replica_count: Count | None = None
    cooldown_period: Count | None = None
    initial_cooldown_period: Count | None = None
    polling_interval: Count | None = None
    triggers: Items[Opaque] = []
    fallback: Opaque | None = None
    advanced: Opaque | None = None


class Wva(SchemaModel):
    variant_cost: Text = ""
    hpa: Opaque | None = None
    keda: Keda | None = None


class ScalingSpec(SchemaModel):
    min_replicas: Replicas = 1
    max_replicas: Replicas | None = None
    wva: Wva | None = None
    keda: Keda | None = None


class ParallelismSpec(SchemaModel):
    tensor: Positive | None = None
    pipeline: Positive | None = None
    data: Positive | None = None
    data_local: Positive | None = None
    data_rpc_port: Positive | None = Field(None, alias="dataRPCPort")
    expert: bool = False


class PodSpec(PodFields):
    containers: Items[Container] = []


class RolloutStrategy(SchemaModel):
    max_unavailable: Text = "25%"
    max_surge: Text = "25%"


class EmptyDirTier(SchemaModel):
    size: Quantity


class ClaimRef(SchemaModel):
    name: Text
    path: Text = ""


class ClaimTier(SchemaModel):
    spec: Opaque | None = None
    ref: ClaimRef | None = None


class FileSystem(SchemaModel):
    empty_dir: EmptyDirTier | None = None
    pvc: ClaimTier = Field(default_factory=ClaimTier)


class Tier(SchemaModel):
    file_system: FileSystem


class KvCacheOffloading(SchemaModel):
    cpu: Quantity | None = None
    eviction_policy: Literal["lru", "arc"] = "lru"
    secondary: Items[Tier] = []


class Workload(SchemaModel):
    """The fields that stand under `spec`, and again under `spec.prefill`."""

    replicas: Replicas | None = None
    scaling: ScalingSpec | None = None
    parallelism: ParallelismSpec = Field(default_factory=ParallelismSpec)
    template: PodSpec = Field(default_factory=PodSpec)
    worker: PodSpec | None = None
    labels: Entries[Text] = {}
    annotations: Entries[Text] = {}
    rollout_strategy: RolloutStrategy | None = None
    kv_cache_offloading: KvCacheOffloading | None = None


class Reference(SchemaModel):
    name: Text


class GatewayRef(Reference):
    namespace: Text = ""
    section_name: Text = ""


class References(SchemaModel):
    refs: Items[GatewayRef] = []


class HttpRouteSpec(SchemaModel):
    parent_refs: Items[Opaque] = []
    hostnames: Items[Text] = []
    rules: Items[Opaque] = []


class Http(SchemaModel):
    refs: Items[Reference] = []
    spec: HttpRouteSpec = Field(default_factory=HttpRouteSpec)


class RouteSpec(SchemaModel):
    http: Http = Field(default_factory=Http)
    group: Text = ""
    weight: Weight | None = None


class RouterSpec(SchemaModel):
    route: RouteSpec | None = None
    gateway: References | None = None
    ingress: References | None = None
    scheduler: Opaque | None = None


class Tracing(SchemaModel):
    exporter_endpoint: Text = "http://otel-collector:4317"
    sampler: Text = "parentbased_traceidratio"
    sampler_arg: Text = "0.05"
    exporter: Text = "otlp"


class StorageInitializer(SchemaModel):
    enabled: bool = True


class LlmSpec(Workload):
    model: Model = Field(default_factory=Model)
    storage_initializer: StorageInitializer = Field(default_factory=StorageInitializer)
    prefill: Workload | None = None
    router: RouterSpec = Field(default_factory=RouterSpec)
    tracing: Tracing | None = None
    base_refs: Items[Reference] = []
    workload: Opaque | None = None  # no field of KServe's, though one of its samples has it


class LlmInferenceService(SchemaModel):
    api_version: ApiVersion
    kind: Literal["LLMInferenceService"]
    metadata: Metadata
    spec: LlmSpec
    status: Any = None


class LlmInferenceServiceConfig(SchemaModel):
    api_version: ApiVersion
    kind: Literal["LLMInferenceServiceConfig"]
    metadata: Metadata
    spec: LlmSpec = Field(default_factory=LlmSpec)
    status: Any = None
