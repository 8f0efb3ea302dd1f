"""The shape of an InferenceService. What the fields mean is decided in `interpret`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from headrace_core.units import parse_quantity

MAX_REPLICAS = 10_000
MAX_RANKS = 512  # every rank has all their addresses in one variable, which holds 128 KiB
_INT32_MAX = 2**31 - 1


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a NUL character; remove it")
    return str(value) if isinstance(value, int | float) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a whole number, not {str(value).lower()}")
    return value


def _valid_quantity(value: str) -> str:
    parse_quantity(value)
    return value


Text = Annotated[str, BeforeValidator(_as_text)]
Count = Annotated[int, Field(ge=0, le=_INT32_MAX), BeforeValidator(_not_boolean)]
Positive = Annotated[int, Field(ge=1, le=_INT32_MAX), BeforeValidator(_not_boolean)]
Replicas = Annotated[int, Field(ge=0, le=MAX_REPLICAS), BeforeValidator(_not_boolean)]
Percent = Annotated[int, Field(ge=0, le=100), BeforeValidator(_not_boolean)]
Quantity = Annotated[
    Text,
    AfterValidator(_valid_quantity),
    Field(json_schema_extra={"x-kubernetes-int-or-string": True}),
]
Opaque = dict[str, Any]  # handed to Kubernetes, which validates it


class Fields(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, alias_generator=to_camel, defer_build=True
    )

    def written(self, only: "type[Fields] | None" = None) -> Opaque:
        """The fields that the manifest sets, under their Kubernetes names."""
        include = set(only.model_fields) if only else None
        return self.model_dump(by_alias=True, exclude_unset=True, include=include)


class EnvVar(Fields):
    name: Text = Field(pattern=r"^[^=]+$")
    value: Text | None = None
    value_from: Opaque | None = None


class Resources(Fields):
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: list[Opaque] = []


class Container(Fields):
    name: Text = ""
    image: Text | None = None
    image_pull_policy: Text | None = None
    command: list[Text] = []
    args: list[Text] = []
    working_dir: Text | None = None
    env: list[EnvVar] = []
    env_from: list[Opaque] = []
    ports: list[Opaque] = []
    resources: Resources = Field(default_factory=Resources)
    resize_policy: list[Opaque] = []
    restart_policy: Text | None = None
    volume_mounts: list[Opaque] = []
    volume_devices: list[Opaque] = []
    startup_probe: Opaque | None = None
    readiness_probe: Opaque | None = None
    liveness_probe: Opaque | None = None
    lifecycle: Opaque | None = None
    security_context: Opaque | None = None
    termination_message_path: Text | None = None
    termination_message_policy: Text | None = None
    stdin: bool | None = None
    stdin_once: bool | None = None
    tty: bool | None = None


class ModelFormat(Fields):
    name: Text
    version: Text | None = None


class Storage(Fields):
    key: Text | None = None
    path: Text = ""
    schema_path: Text | None = None
    parameters: dict[str, Text] = {}


class ModelSpec(Container):
    model_format: ModelFormat | None = None
    storage_uri: Text | None = Field(None, description="Where the weights are.")
    storage: Storage | None = None
    runtime: Text | None = None
    runtime_version: Text | None = None
    protocol_version: Text | None = None
    confidential: Opaque | None = None


class StorageUri(Fields):
    uri: Text
    mount_path: Text = ""


class Pod(Fields):
    """The part of a PodSpec that KServe inlines in the predictor."""

    active_deadline_seconds: int | None = None
    affinity: Opaque | None = None
    automount_service_account_token: bool | None = None
    dns_config: Opaque | None = None
    dns_policy: Text | None = None
    enable_service_links: bool | None = None
    host_aliases: list[Opaque] = []
    host_ipc: bool | None = Field(None, alias="hostIPC")
    host_network: bool | None = None
    host_pid: bool | None = Field(None, alias="hostPID")
    host_users: bool | None = None
    hostname: Text | None = None
    image_pull_secrets: list[Opaque] = []
    init_containers: list[Container] = []
    node_name: Text | None = None
    node_selector: dict[str, Text] = {}
    os: Opaque | None = None
    overhead: Opaque | None = None
    preemption_policy: Text | None = None
    priority: int | None = None
    priority_class_name: Text | None = None
    readiness_gates: list[Opaque] = []
    resource_claims: list[Opaque] = []
    restart_policy: Text | None = None
    runtime_class_name: Text | None = None
    scheduler_name: Text | None = None
    scheduling_gates: list[Opaque] = []
    security_context: Opaque | None = None
    service_account: Text | None = None
    service_account_name: Text | None = None
    share_process_namespace: bool | None = None
    subdomain: Text | None = None
    termination_grace_period_seconds: Count | None = None
    tolerations: list[Opaque] = []
    topology_spread_constraints: list[Opaque] = []
    volumes: list[Opaque] = []


class WorkerSpec(Pod):
    pipeline_parallel_size: Positive | None = None
    tensor_parallel_size: Positive | None = None
    containers: list[Container] = []


class Predictor(Pod):
    min_replicas: Replicas | None = Field(None, description="Default 1; 0 scales to zero.")
    max_replicas: Replicas | None = Field(None, description="Default: minReplicas, at least 1.")
    scale_target: Positive | None = Field(None, description="The load per replica to aim at.")
    scale_metric: Literal["concurrency", "rps", "cpu", "memory"] | None = None
    container_concurrency: Count | None = Field(
        None, description="The most requests that one replica runs at once; 0 sets no limit."
    )
    timeout: Positive | None = Field(None, description="Seconds for a whole request; default 300.")
    canary_traffic_percent: Percent | None = Field(
        None, description="The latest revision's share; the last rolled-out one has the rest."
    )

    model: ModelSpec | None = None
    huggingface: ModelSpec | None = None
    pytorch: ModelSpec | None = None
    containers: list[Container] = []
    storage_uris: list[StorageUri] = []
    auto_scaling: Opaque | None = None
    labels: dict[str, Text] = {}
    annotations: dict[str, Text] = {}

    name: Text | None = None
    scale_metric_type: Text | None = None
    deployment_strategy: Opaque | None = None
    storage_container_name: Text | None = None
    worker_spec: Opaque | None = None
    logger: Opaque | None = None
    batcher: Opaque | None = None
    lightgbm: Opaque | None = None
    onnx: Opaque | None = None
    paddle: Opaque | None = None
    pmml: Opaque | None = None
    sklearn: Opaque | None = None
    tensorflow: Opaque | None = None
    triton: Opaque | None = None
    xgboost: Opaque | None = None


class Spec(Fields):
    predictor: Predictor
    transformer: Opaque | None = None
    explainer: Opaque | None = None
    canary: list[Opaque] = []


class Metadata(Fields):
    name: Text
    namespace: Text = "default"
    labels: dict[str, Text] = {}
    annotations: dict[str, Text] = {}

    # Written by the API server, and so found in exported objects.
    creation_timestamp: Any = None
    deletion_grace_period_seconds: Any = None
    deletion_timestamp: Any = None
    finalizers: Any = None
    generate_name: Any = None
    generation: Any = None
    managed_fields: Any = None
    owner_references: Any = None
    resource_version: Any = None
    self_link: Any = None
    uid: Any = None


class InferenceService(Fields):
    api_version: Literal["serving.kserve.io/v1beta1", "headrace.dev/v1beta1"]
    kind: Literal["InferenceService"]
    metadata: Metadata
    spec: Spec
    status: Any = None


class RuntimeSpec(Pod):
    """The `spec` of a ServingRuntime or a ClusterServingRuntime."""

    containers: list[Container]
    labels: dict[str, Text] = {}
    annotations: dict[str, Text] = {}
    disabled: bool = False
    multi_model: bool = False
    worker_spec: Opaque | None = None

    # These choose a runtime for a service that names none, or are ModelMesh's.
    supported_model_formats: Any = None
    protocol_versions: Any = None
    built_in_adapter: Any = None
    grpc_data_endpoint: Any = None
    grpc_endpoint: Any = None
    http_data_endpoint: Any = None
    replicas: Any = None
    storage_helper: Any = None
