"""Defines the schema of a TrainingRuntime, with the JobSet and the Jobs inside it."""

from typing import Annotated, Literal

from pydantic import Field

from headrace.training.schema import Manifest, PodMetadata, PodTemplate
from manifests.parse.schema import MAX_RANKS, Count, Items, Opaque, Positive, SchemaModel, Text

Nodes = Annotated[Positive, Field(le=MAX_RANKS)]


class InjectionTarget(SchemaModel):
    job_name: Text
    container_names: Items[Text] = []


class EnvInjection(SchemaModel):
    targets: Items[InjectionTarget] = []


class TorchPolicy(SchemaModel):
    num_proc_per_node: Text | None = None
    elastic_policy: Opaque | None = None
    env_injection: EnvInjection = Field(default_factory=EnvInjection)


class MpiPolicy(SchemaModel):
    num_proc_per_node: Positive = 1
    mpi_implementation: Literal["OpenMPI", "Intel", "MPICH"] = "OpenMPI"
    ssh_auth_mount_path: Text = "/root/.ssh"
    run_launcher_as_node: bool = False


class NoSettings(SchemaModel):
    pass


class MlPolicy(SchemaModel):
    num_nodes: Nodes | None = None
    torch: TorchPolicy | None = None
    mpi: MpiPolicy | None = None
    jax: NoSettings | None = None
    xgboost: NoSettings | None = None
    flux: Opaque | None = None


class JobSpec(SchemaModel):
    template: PodTemplate
    parallelism: Nodes | None = None
    completions: Nodes | None = None
    completion_mode: Literal["Indexed", "NonIndexed"] = "Indexed"
    active_deadline_seconds: Positive | None = None
    backoff_limit: Count | None = None
    backoff_limit_per_index: Count | None = None
    max_failed_indexes: Count | None = None
    pod_failure_policy: Opaque | None = None
    pod_replacement_policy: Text | None = None
    success_policy: Opaque | None = None
    ttl_seconds_after_finished: Count | None = None
    selector: Opaque | None = None
    manual_selector: bool = False
    suspend: bool = False
    managed_by: Text | None = None


class JobTemplate(SchemaModel):
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    spec: JobSpec


class Dependency(SchemaModel):
    name: Text
    status: Literal["Ready", "Complete"]


class ReplicatedJob(SchemaModel):
    name: Text
    group_name: Text = "default"
    replicas: Count = 1
    depends_on: Items[Dependency] = []
    template: JobTemplate


class Network(SchemaModel):
    enable_dns_hostnames: bool = Field(True, alias="enableDNSHostnames")
    publish_not_ready_addresses: bool = True
    subdomain: Text = ""


class SuccessPolicy(SchemaModel):
    operator: Literal["All", "Any"] = "All"
    target_replicated_jobs: Items[Text] = []


class FailurePolicy(SchemaModel):
    max_restarts: Count = 0
    restart_strategy: Text = "Recreate"
    rules: Items[Opaque] = []


class Coordinator(SchemaModel):
    replicated_job: Text
    job_index: Literal[0] = 0
    pod_index: Count = 0


class JobSetSpec(SchemaModel):
    replicated_jobs: Items[ReplicatedJob]
    network: Network = Field(default_factory=Network)
    success_policy: SuccessPolicy | None = None
    failure_policy: FailurePolicy = Field(default_factory=FailurePolicy)
    coordinator: Coordinator | None = None
    ttl_seconds_after_finished: Count | None = None
    startup_policy: Opaque | None = None
    volume_claim_policies: Items[Opaque] = []
    scheduling: Opaque | None = None
    suspend: bool = False
    managed_by: Text | None = None


class JobSetTemplate(SchemaModel):
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    spec: JobSetSpec


class RuntimeSpec(SchemaModel):
    ml_policy: MlPolicy | None = None
    pod_group_policy: Opaque | None = None
    template: JobSetTemplate


class TrainingRuntime(Manifest):
    api_version: Literal["trainer.kubeflow.org/v1alpha1"]
    kind: Literal["TrainingRuntime", "ClusterTrainingRuntime"]
    spec: RuntimeSpec
