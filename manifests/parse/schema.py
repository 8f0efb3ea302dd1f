"""Defines the schema that services and training jobs share: values, containers, pods, metadata."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    model_validator,
)
from pydantic.alias_generators import to_camel

from headrace_core.units import parse_quantity

# Every rank gets the addresses of all ranks in one environment variable, which holds 128 KiB.
MAX_RANKS = 512
_MAX_FIELDS = 100  # more than any part of a manifest has
_INT32_MAX = 2**31 - 1


def _scalar_to_text(value: Any) -> Any:
    """Turns a number or a boolean into text, so that it needs no quotes in YAML."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a NUL character; remove it")
    return str(value) if isinstance(value, int | float) else value


def refuse_boolean(value: Any) -> Any:
    """Raises `ValueError` for a boolean, which pydantic would take for the number 0 or 1."""
    if isinstance(value, bool):
        raise ValueError(f"must be a whole number, not {str(value).lower()}")
    return value


def _validate_quantity(value: str) -> str:
    parse_quantity(value)
    return value


Text = Annotated[str, BeforeValidator(_scalar_to_text)]
Count = Annotated[int, Field(ge=0, le=_INT32_MAX), BeforeValidator(refuse_boolean)]
Positive = Annotated[int, Field(ge=1, le=_INT32_MAX), BeforeValidator(refuse_boolean)]
Quantity = Annotated[
    Text,
    AfterValidator(_validate_quantity),
    Field(json_schema_extra={"x-kubernetes-int-or-string": True}),
]
_Item = TypeVar("_Item")
# Validation stops at the first wrong item, or it would build an error for each of thousands.
Items = Annotated[list[_Item], FailFast()]
Entries = Annotated[dict[str, _Item], FailFast()]
Opaque = dict[str, Any]  # not validated here; most are passed on to Kubernetes, which does


class SchemaModel(BaseModel):
    """The base of every part of a manifest: immutable, in camel case, with no unknown fields."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, alias_generator=to_camel, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _limit_fields(cls, fields: Any) -> Any:
        """Refuses too many fields with one error, where each unknown one would get its own."""
        if isinstance(fields, dict) and len(fields) > _MAX_FIELDS:
            raise ValueError(f"has {len(fields):,} fields, of which most are unknown")
        return fields

    def to_object(self, only: "type[SchemaModel] | None" = None) -> Opaque:
        """Returns the fields that the manifest sets, under their Kubernetes names.

        With `only`, it returns just those that this other schema has too.
        """
        include = set(only.model_fields) if only else None
        return self.model_dump(by_alias=True, exclude_unset=True, include=include)


class EnvVar(SchemaModel):
    name: Text = Field(pattern=r"^[^=]+$")
    value: Text | None = None
    value_from: Opaque | None = None


class Resources(SchemaModel):
    limits: Entries[Quantity] = {}
    requests: Entries[Quantity] = {}
    claims: Items[Opaque] = []


class Container(SchemaModel):
    """A Kubernetes container."""

    name: Text = ""
    image: Text | None = None
    image_pull_policy: Text | None = None
    command: Items[Text] = []
    args: Items[Text] = []
    working_dir: Text | None = None
    env: Items[EnvVar] = []
    env_from: Items[Opaque] = []
    ports: Items[Opaque] = []
    resources: Resources = Field(default_factory=Resources)
    resize_policy: Items[Opaque] = []
    restart_policy: Text | None = None
    volume_mounts: Items[Opaque] = []
    volume_devices: Items[Opaque] = []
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


class PodFields(SchemaModel):
    """The fields of a PodSpec that KServe inlines in a predictor, except `containers`."""

    active_deadline_seconds: int | None = None
    affinity: Opaque | None = None
    automount_service_account_token: bool | None = None
    dns_config: Opaque | None = None
    dns_policy: Text | None = None
    enable_service_links: bool | None = None
    host_aliases: Items[Opaque] = []
    host_ipc: bool | None = Field(None, alias="hostIPC")
    host_network: bool | None = None
    host_pid: bool | None = Field(None, alias="hostPID")
    host_users: bool | None = None
    hostname: Text | None = None
    image_pull_secrets: Items[Opaque] = []
    init_containers: Items[Container] = []
    node_name: Text | None = None
    node_selector: Entries[Text] = {}
    os: Opaque | None = None
    overhead: Opaque | None = None
    preemption_policy: Text | None = None
    priority: int | None = None
    priority_class_name: Text | None = None
    readiness_gates: Items[Opaque] = []
    resource_claims: Items[Opaque] = []
    restart_policy: Text | None = None
    runtime_class_name: Text | None = None
    scheduler_name: Text | None = None
    scheduling_gates: Items[Opaque] = []
    security_context: Opaque | None = None
    service_account: Text | None = None
    service_account_name: Text | None = None
    share_process_namespace: bool | None = None
    subdomain: Text | None = None
    termination_grace_period_seconds: Count | None = None
    tolerations: Items[Opaque] = []
    topology_spread_constraints: Items[Opaque] = []
    volumes: Items[Opaque] = []


class Metadata(SchemaModel):
    """A Kubernetes object's `metadata`."""

    name: Text
    namespace: Text = "default"
    labels: Entries[Text] = {}
    annotations: Entries[Text] = {}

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
