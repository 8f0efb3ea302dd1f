"""Defines an installation's settings, which are kept in a ConfigMap that the autoscaler watches."""

from typing import Literal

from pydantic import Field, ValidationError

from headrace_core.errors import BadInput, dotted
from headrace_core.kube.objects import Object
from headrace_core.version import VERSION
from manifests.parse.documents import parse_documents
from manifests.parse.schema import Opaque, SchemaModel, Text

SETTINGS_KEY = "settings.yaml"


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


def validate_settings(fields: Object) -> Settings:
    """Validates settings that are given by their stored names. Raises `BadInput`."""
    try:
        return Settings.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise BadInput(f"the setting {dotted(error['loc'])} is wrong: {error['msg']}") from None


def read_settings(config_map: Object) -> Settings:
    """Reads the settings from their ConfigMap. Raises `BadInput`."""
    text = config_map.get("data", {}).get(SETTINGS_KEY, "")
    documents = parse_documents(text.encode(), SETTINGS_KEY)
    return validate_settings(documents[0].body if documents else {})
