"""Defines an installation's settings, which are kept in a ConfigMap that the autoscaler watches."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator

from headrace_core.errors import BadInput, dotted
from headrace_core.kube.objects import Object
from headrace_core.version import VERSION
from manifests.parse.documents import parse_documents
from manifests.parse.schema import Count, Opaque, Positive, SchemaModel, Text, refuse_boolean

SETTINGS_KEY = "settings.yaml"
_MIN_GATEWAYS, _MAX_GATEWAYS = 2, 8
# The first release refuses keys that it does not know, and runs beside us during an upgrade.
_STORED_ONLY_IF_SET = (
    "scale_gateways",
    "min_gateways",
    "max_gateways",
    "gateway_cpu_percent",
    "gateway_scale_down_seconds",
)


class Settings(SchemaModel):
    """The settings of one installation. They are stored by field name, in camel case."""

    version: Literal[1] = 1  # of this format, not of Headrace
    image: Text = f"headrace:{VERSION}"
    cpu_image: Text = f"headrace-cpu:{VERSION}"
    vllm_image: Text = f"headrace-vllm:{VERSION}"
    external_url: Text = Field("", pattern=r"^(https?://[^\s]+)?$")
    cluster_domain: Text = "cluster.local"
    tolerations: list[Opaque] = []
    node_selector: dict[str, Text] = {}
    service_account: Text = ""
    pull_secrets: list[Text] = []
    env: dict[str, Text] = {}
    node_cache: Text = Field("", pattern=r"^(/.+)?$")
    bare_name_namespaces: list[Text] = []
    scale_gateways: bool = True  # false leaves their count to the user, or to an HPA
    min_gateways: Positive | None = None
    max_gateways: Positive | None = None
    gateway_cpu_percent: Annotated[int, Field(ge=1, le=100), BeforeValidator(refuse_boolean)] = 60
    gateway_scale_down_seconds: Count = 300

    @field_validator("max_gateways")
    @classmethod
    def _is_not_under_the_minimum(cls, maximum: int | None, info: ValidationInfo) -> int | None:
        minimum = info.data.get("min_gateways")
        if maximum and minimum and maximum < minimum:
            raise ValueError(f"{maximum} is less than minGateways, which is {minimum}")
        return maximum

    @property
    def gateway_bounds(self) -> tuple[int, int]:
        """The fewest and the most gateways. A default gives way to the bound that is stated."""
        maximum = self.max_gateways or max(_MAX_GATEWAYS, self.min_gateways or 0)
        return self.min_gateways or min(_MIN_GATEWAYS, maximum), maximum

    def to_stored(self) -> Object:
        """Returns the settings as their ConfigMap holds them."""
        default = Settings()
        unset = {f for f in _STORED_ONLY_IF_SET if getattr(self, f) == getattr(default, f)}
        return self.model_dump(by_alias=True, exclude=unset)


def validate_settings(fields: Object) -> Settings:
    """Validates settings that are given by their stored names. Raises `BadInput`."""
    try:
        return Settings.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors()[0]
        cause = error["msg"].removeprefix("Value error, ")
        raise BadInput(f"the setting {dotted(error['loc'])} is wrong: {cause}") from None


def read_settings(config_map: Object) -> Settings:
    """Reads the settings from their ConfigMap. Raises `BadInput`."""
    text = config_map.get("data", {}).get(SETTINGS_KEY, "")
    documents = parse_documents(text.encode(), SETTINGS_KEY)
    return validate_settings(documents[0].body if documents else {})
