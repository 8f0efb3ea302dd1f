"""Defines the schemas of Kubeflow's PyTorchJob, MPIJob and TrainJob."""

from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.training.job import CleanPodPolicy
from manifests.parse.schema import (
    MAX_RANKS,
    Container,
    Count,
    Entries,
    EnvVar,
    Items,
    Metadata,
    Opaque,
    PodFields,
    Positive,
    Resources,
    SchemaModel,
    Text,
)

Ranks = Annotated[Count, Field(le=MAX_RANKS)]


class PodMetadata(SchemaModel):
    labels: Entries[Text] = {}
    annotations: Entries[Text] = {}
    name: Any = None
    namespace: Any = None
    creation_timestamp: Any = None


class PodSpec(PodFields):
    containers: Items[Container] = []


class PodTemplate(SchemaModel):
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    spec: PodSpec = Field(default_factory=PodSpec)


class ReplicaSpec(SchemaModel):
    replicas: Ranks = 1
    restart_policy: Literal["OnFailure", "Always", "Never", "ExitCode"] | None = None
    template: PodTemplate


class RunPolicy(SchemaModel):
    clean_pod_policy: CleanPodPolicy | None = None
    backoff_limit: Count | None = None
    active_deadline_seconds: Positive | None = None
    ttl_seconds_after_finished: Count | None = None
    suspend: bool = False
    scheduling_policy: Opaque | None = None
    managed_by: Text | None = None


class Manifest(SchemaModel):
    metadata: Metadata
    status: Any = None


class ElasticPolicy(SchemaModel):
    min_replicas: Positive | None = None
    max_replicas: Positive | None = None
    rdzv_backend: Text = "c10d"
    rdzv_host: Text | None = None
    rdzv_port: Positive | None = None
    rdzv_id: Text | None = None
    rdzv_conf: Items[dict[str, Text]] = []
    standalone: bool = False
    n_proc_per_node: Positive | None = None
    max_restarts: Count | None = None
    metrics: Items[Opaque] = []


class TorchRoles(SchemaModel):
    master: ReplicaSpec | None = Field(None, alias="Master")
    worker: ReplicaSpec | None = Field(None, alias="Worker")


class PyTorchSpec(SchemaModel):
    pytorch_replica_specs: TorchRoles
    nproc_per_node: Text | None = None
    elastic_policy: ElasticPolicy | None = None
    run_policy: RunPolicy = Field(default_factory=RunPolicy)


class PyTorchJob(Manifest):
    api_version: Literal["kubeflow.org/v1"]
    kind: Literal["PyTorchJob"]
    spec: PyTorchSpec


class MpiRoles(SchemaModel):
    launcher: ReplicaSpec = Field(alias="Launcher")
    worker: ReplicaSpec | None = Field(None, alias="Worker")


class MpiSpec(SchemaModel):
    mpi_replica_specs: MpiRoles
    slots_per_worker: Positive = 1
    run_policy: RunPolicy = Field(default_factory=RunPolicy)
    clean_pod_policy: CleanPodPolicy | None = None
    main_container: Text = ""
    ssh_auth_mount_path: Text = "/root/.ssh"
    mpi_implementation: Literal["OpenMPI", "Intel", "MPICH"] = "OpenMPI"
    run_launcher_as_worker: bool = False
    launcher_creation_policy: Literal["AtStartup", "WaitForWorkersReady"] | None = None


class MpiJob(Manifest):
    api_version: Literal["kubeflow.org/v1", "kubeflow.org/v2beta1"]
    kind: Literal["MPIJob"]
    spec: MpiSpec


class RuntimeRef(SchemaModel):
    name: Text
    api_group: Text | None = None
    kind: Text | None = None


class Trainer(SchemaModel):
    image: Text | None = None
    command: Items[Text] = []
    args: Items[Text] = []
    env: Items[EnvVar] = []
    num_nodes: Annotated[Positive, Field(le=MAX_RANKS)] | None = None
    num_proc_per_node: Text | None = None
    resources_per_node: Resources = Field(default_factory=Resources)


class TargetJob(SchemaModel):
    name: Text


class TemplateOverride(PodTemplate):
    target_jobs: Items[TargetJob]


class SpecOverride(PodSpec):
    target_jobs: Items[TargetJob]


class JobSpecPatch(SchemaModel):
    template: PodTemplate


class JobPatch(SchemaModel):
    metadata: Opaque | None = None
    spec: JobSpecPatch | None = None


class ReplicatedJobPatch(TargetJob):
    template: JobPatch


class JobSetSpecPatch(SchemaModel):
    replicated_jobs: Items[ReplicatedJobPatch] = []


class JobSetPatch(SchemaModel):
    metadata: Opaque | None = None
    spec: JobSetSpecPatch = Field(default_factory=JobSetSpecPatch)


class RuntimeSpecPatch(SchemaModel):
    template: JobSetPatch


class RuntimePatch(SchemaModel):
    manager: Text = ""
    time: Any = None
    training_runtime_spec: RuntimeSpecPatch


class TrainSpec(SchemaModel):
    runtime_ref: RuntimeRef
    trainer: Trainer = Field(default_factory=Trainer)
    runtime_patches: Items[RuntimePatch] = []
    pod_template_overrides: Items[TemplateOverride] = []  # Trainer 2.1's form
    pod_spec_overrides: Items[SpecOverride] = []  # and 2.0's
    labels: Entries[Text] = {}
    annotations: Entries[Text] = {}
    suspend: bool = False
    active_deadline_seconds: Positive | None = None
    managed_by: Text | None = None
    initializer: Opaque | None = None


class TrainJob(Manifest):
    api_version: Literal["trainer.kubeflow.org/v1alpha1"]
    kind: Literal["TrainJob"]
    spec: TrainSpec
