"""Defines the fields of an InferenceService. What they mean is decided in `interpret`.

The CRD is generated from these classes, so run `make crd` after a change. A field's `description`
goes into the CRD, and a docstring does not.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from manifests.parse.schema import (
    Container,
    Count,
    Entries,
    Items,
    Metadata,
    Opaque,
    PodFields,
    Positive,
    SchemaModel,
    Text,
    refuse_boolean,
)
from manifests.parse.validation import validate_as

PREDICTOR_PATH: FieldPath = ("spec", "predictor")
# The fields of a predictor that may hold its model. The last two are KServe's older forms.
MODEL_FIELDS = ("model", "huggingface", "pytorch")
MAX_REPLICAS = 10_000

Replicas = Annotated[int, Field(ge=0, le=MAX_REPLICAS), BeforeValidator(refuse_boolean)]
Percent = Annotated[int, Field(ge=0, le=100), BeforeValidator(refuse_boolean)]


class ModelFormat(SchemaModel):
    name: Text
    version: Text | None = None


class Storage(SchemaModel):
    """KServe's alternative to `storageUri`: a path in a store that a Secret describes."""

    key: Text | None = None
    path: Text = ""
    schema_path: Text | None = None
    parameters: Entries[Text] = {}


class ModelSpec(Container):
    """The container that serves the model, and where its weights are."""

    model_format: ModelFormat | None = None
    storage_uri: Text | None = Field(None, description="Where the weights are.")
    storage: Storage | None = None
    runtime: Text | None = None
    runtime_version: Text | None = None
    protocol_version: Text | None = None
    confidential: Opaque | None = None


class StorageUri(SchemaModel):
    """One entry of `storageUris`."""

    uri: Text
    mount_path: Text = ""


class WorkerSpec(PodFields):
    """The parallel sizes and the worker pods of a replica that spans nodes."""

    pipeline_parallel_size: Positive | None = None
    tensor_parallel_size: Positive | None = None
    containers: Items[Container] = []


class Predictor(PodFields):
    """An InferenceService's `spec.predictor`: its scaling, its model and its pod."""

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
    containers: Items[Container] = []
    storage_uris: Items[StorageUri] = []
    auto_scaling: Opaque | None = None
    labels: Entries[Text] = {}
    annotations: Entries[Text] = {}

    # `interpret` ignores or refuses these, except `workerSpec`, which is validated when it is read.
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


class InferenceServiceSpec(SchemaModel):
    predictor: Predictor
    transformer: Opaque | None = None
    explainer: Opaque | None = None
    canary: Items[Opaque] = []


class InferenceService(SchemaModel):
    # The last is KServe's group from when it was KFServing, with the same fields.
    api_version: Literal[
        "serving.kserve.io/v1beta1", "headrace.dev/v1beta1", "serving.kubeflow.org/v1beta1"
    ]
    kind: Literal["InferenceService"]
    metadata: Metadata
    spec: InferenceServiceSpec
    status: Any = None


class RuntimeSpec(PodFields):
    """The `spec` of a ServingRuntime or a ClusterServingRuntime."""

    containers: Items[Container]
    labels: Entries[Text] = {}
    annotations: Entries[Text] = {}
    disabled: bool = False
    multi_model: bool = False
    worker_spec: Opaque | None = None

    # Accepted and unused. They choose a runtime for a service that names none, or are ModelMesh's.
    supported_model_formats: Any = None
    protocol_versions: Any = None
    built_in_adapter: Any = None
    grpc_data_endpoint: Any = None
    grpc_endpoint: Any = None
    http_data_endpoint: Any = None
    replicas: Any = None
    storage_helper: Any = None


def validate_inference_service(body: Object) -> InferenceService:
    """Checks the names and types of a manifest's fields. Raises `BadField`."""
    if body.get("apiVersion") == "serving.kubeflow.org/v1alpha2":
        fix = "write serving.kserve.io/v1beta1, and move spec.default.predictor to spec.predictor"
        raise BadField(("apiVersion",), f"v1alpha2 has other fields; {fix}")
    return validate_as(InferenceService, body)


def raw_predictor(body: Object, *fields: str) -> Any:
    """Returns the predictor, or a field in it, of a manifest that may be invalid."""
    return dig(body, *map(str, PREDICTOR_PATH), *fields)


def model_field(body: Object) -> str:
    """Returns which of `MODEL_FIELDS` a manifest uses, or "". The manifest may be invalid."""
    return next((name for name in MODEL_FIELDS if raw_predictor(body, name)), "")
