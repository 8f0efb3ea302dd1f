"""An installation's options. They are kept in a ConfigMap, which the autoscaler follows."""

from typing import Literal

from pydantic import Field, ValidationError

from headrace_core.errors import BadInput, dotted
from manifests.kinds.inference_service.schema import Fields, Opaque, Text
from manifests.parse.documents import parse_documents

SETTINGS_KEY = "settings.yaml"


class Settings(Fields):
    version: Literal[1] = 1
    image: Text = "headrace:0.1.0"
    cpu_image: Text = "headrace-cpu:0.1.0"
    vllm_image: Text = "headrace-vllm:0.1.0"
    external_url: Text = Field("", pattern=r"^(https?://[^\s]+)?$")
    cluster_domain: Text = "cluster.local"
    tolerations: list[Opaque] = []
    node_selector: dict[str, Text] = {}
    service_account: Text = ""
    pull_secrets: list[Text] = []
    env: dict[str, Text] = {}
    node_cache: Text = Field("", pattern=r"^(/.+)?$")
    bare_name_namespaces: list[Text] = []


def check_settings(fields: Opaque) -> Settings:
    try:
        return Settings.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise BadInput(f"the setting {dotted(fault['loc'])} is wrong: {fault['msg']}") from None


def read_settings(config_map: Opaque) -> Settings:
    text = config_map.get("data", {}).get(SETTINGS_KEY, "")
    documents = parse_documents(text.encode(), SETTINGS_KEY)
    return check_settings(documents[0].body if documents else {})
