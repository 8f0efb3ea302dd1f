"""Generates the CustomResourceDefinitions of the kinds of service, and of their configs."""

from typing import Any

from headrace_core.kube.objects import Object, dig
from manifests.kinds.inference_service.schema import InferenceServiceSpec
from manifests.kinds.llm_inference_service.schema import CONFIG_KIND, VERSIONS
from manifests.names import KSERVE_GROUP, LLM_KIND, PART_OF
from manifests.render.yaml_output import to_yaml

_HEADER = "# Generated from manifests/kinds/inference_service/schema.py by `make crd`.\n"
_ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_COPIED_KEYWORDS = ("type", "enum", "minimum", "maximum", "pattern", "required", "description")
_NAME_RULE = {
    "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
    "message": "the name must be lower-case letters, digits and dashes, starting with a letter",
}
_BOUNDS_RULE = {
    "rule": "!has(self.minReplicas) || !has(self.maxReplicas) || self.maxReplicas == 0"
    " || self.minReplicas <= self.maxReplicas",
    "message": "minReplicas is above maxReplicas; lower it, or raise maxReplicas",
}
_PRINTER_COLUMNS = {
    "URL": ("string", ".status.url"),
    "Ready": ("string", ".status.conditions[?(@.type=='Ready')].status"),
    "Replicas": ("integer", ".status.readyReplicas"),
    "Desired": ("integer", ".status.desiredReplicas"),
    "Age": ("date", ".metadata.creationTimestamp"),
}
_LLM_PRINTER_COLUMNS = {
    "URL": _PRINTER_COLUMNS["URL"],
    "Ready": _PRINTER_COLUMNS["Ready"],
    "Reason": ("string", ".status.conditions[?(@.type=='Ready')].reason"),
    "Age": _PRINTER_COLUMNS["Age"],
}
_LLM_DESCRIPTION = "Served by Headrace."  # a stored format
_LLM_SHORT_NAMES = {LLM_KIND: "llmisvc", CONFIG_KIND: "llmisvcconfig"}
LLM_PLURALS = tuple(f"{kind.lower()}s" for kind in _LLM_SHORT_NAMES)


def crd_text() -> str:
    """Returns the text of install/crd.yaml."""
    return _HEADER + to_yaml([crd(), *map(_llm_crd, _LLM_SHORT_NAMES)])


def is_own_llm_crd(definition: Object) -> bool:
    """Returns whether a CRD is Headrace's. A label would outlast KServe's being applied over it."""
    versions = dig(definition, "spec", "versions") or [{}]
    return bool(dig(versions[0], "schema", "openAPIV3Schema", "description") == _LLM_DESCRIPTION)


def _llm_crd(kind: str) -> Object:
    """Leaves `spec` open, so that a field which is unknown is reported, and never pruned."""
    schema: Object = {
        "type": "object",
        "description": _LLM_DESCRIPTION,
        "properties": {"spec": _ANY_OBJECT, "status": _ANY_OBJECT},
    }
    version: Object = {"served": True, "schema": {"openAPIV3Schema": schema}}
    if kind == LLM_KIND:
        schema["properties"]["metadata"] = {"type": "object"}
        schema |= {"required": ["spec"], "x-kubernetes-validations": [_NAME_RULE]}
        version["subresources"] = {"status": {}}
        version["additionalPrinterColumns"] = [
            {"name": name, "type": column_type, "jsonPath": path}
            for name, (column_type, path) in _LLM_PRINTER_COLUMNS.items()
        ]
    names = {"kind": kind, "plural": f"{kind.lower()}s", "shortNames": [_LLM_SHORT_NAMES[kind]]}
    return _crd(names, [{"name": v, "storage": v == VERSIONS[0], **version} for v in VERSIONS])


def crd() -> Object:
    """Returns the CustomResourceDefinition of InferenceService, in KServe's API group."""
    schema = {
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _spec_schema(),
            "status": _ANY_OBJECT,
        },
        "x-kubernetes-validations": [_NAME_RULE],
    }
    version = {
        "name": "v1beta1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": column_type, "jsonPath": path}
            for name, (column_type, path) in _PRINTER_COLUMNS.items()
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": "InferenceService", "plural": "inferenceservices", "shortNames": ["isvc"]}
    return _crd(names, [version])


def _spec_schema() -> Object:
    json_schema = InferenceServiceSpec.model_json_schema()
    definitions = json_schema["$defs"]
    # pydantic makes a class's docstring its description, and docstrings are not for users.
    for class_schema in (json_schema, *definitions.values()):
        class_schema.pop("description", None)
    schema = _to_structural(json_schema, definitions)
    schema["properties"]["predictor"]["x-kubernetes-validations"] = [_BOUNDS_RULE]
    return schema


def _to_structural(schema: dict[str, Any], definitions: dict[str, Any]) -> Object:
    """Converts a JSON Schema to a structural one: no references, no unions, no open objects."""
    if "anyOf" in schema:  # it is always "this or null", and the API server drops nulls
        schema = schema["anyOf"][0] | schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    if schema.get("x-kubernetes-int-or-string"):
        return {"x-kubernetes-int-or-string": True}
    structural = {name: schema[name] for name in _COPIED_KEYWORDS if name in schema}
    value_schema = schema.get("additionalProperties")
    if value_schema is True:
        return structural | _ANY_OBJECT
    if value_schema:
        structural["additionalProperties"] = _to_structural(value_schema, definitions)
    if "items" in schema:
        structural["items"] = _to_structural(schema["items"], definitions)
    if fields := schema.get("properties"):
        structural["properties"] = {
            name: _to_structural(field, definitions) for name, field in fields.items()
        }
    return structural


def _crd(names: Object, versions: list[Object]) -> Object:
    """Returns the definition of a namespaced kind in KServe's group."""
    name = f"{names['plural']}.{KSERVE_GROUP}"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": name, "labels": {PART_OF: "headrace"}},
        "spec": {
            "group": KSERVE_GROUP,
            "scope": "Namespaced",
            "names": names,
            "versions": versions,
        },
    }
