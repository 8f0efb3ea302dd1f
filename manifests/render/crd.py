"""The CustomResourceDefinition, generated from the schema. `make crd` writes it to install/."""

from typing import Any

from headrace_core.kube.objects import Object
from manifests.kinds.inference_service.schema import Spec
from manifests.names import KSERVE_GROUP, PART_OF
from manifests.render.services import to_yaml

_ANY = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_KEPT = ("type", "enum", "minimum", "maximum", "pattern", "required", "description")
_NAME_RULE = {
    "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
    "message": "the name must be lower-case letters, digits and dashes, starting with a letter",
}
_BOUNDS_RULE = {
    "rule": "!has(self.minReplicas) || !has(self.maxReplicas) || self.maxReplicas == 0"
    " || self.minReplicas <= self.maxReplicas",
    "message": "minReplicas is above maxReplicas; lower it, or raise maxReplicas",
}
_COLUMNS = {
    "URL": ("string", ".status.url"),
    "Ready": ("string", ".status.conditions[?(@.type=='Ready')].status"),
    "Replicas": ("integer", ".status.readyReplicas"),
    "Desired": ("integer", ".status.desiredReplicas"),
    "Age": ("date", ".metadata.creationTimestamp"),
}


def crd() -> Object:
    source = Spec.model_json_schema()
    spec = _structural(source, source["$defs"])
    spec["properties"]["predictor"]["x-kubernetes-validations"] = [_BOUNDS_RULE]
    text = {"type": "string"}
    head = {"apiVersion": text, "kind": text, "metadata": {"type": "object"}}
    schema = {
        "type": "object",
        "required": ["spec"],
        "properties": {**head, "spec": spec, "status": _ANY},
        "x-kubernetes-validations": [_NAME_RULE],
    }
    version = {
        "name": "v1beta1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path}
            for name, (kind, path) in _COLUMNS.items()
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": "InferenceService", "plural": "inferenceservices", "shortNames": ["isvc"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"inferenceservices.{KSERVE_GROUP}", "labels": {PART_OF: "headrace"}},
        "spec": {
            "group": KSERVE_GROUP,
            "scope": "Namespaced",
            "names": names,
            "versions": [version],
        },
    }


def _structural(schema: dict[str, Any], definitions: dict[str, Any]) -> Object:
    """JSON Schema as Kubernetes takes it: no references, no unions, no open objects."""
    if "anyOf" in schema:  # only ever "this or null", and the API server drops nulls
        schema = schema["anyOf"][0] | schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    if schema.get("x-kubernetes-int-or-string"):
        return {"x-kubernetes-int-or-string": True}
    result = {name: schema[name] for name in _KEPT if name in schema}
    values = schema.get("additionalProperties")
    if values is True:
        return result | _ANY
    if values:
        result["additionalProperties"] = _structural(values, definitions)
    if "items" in schema:
        result["items"] = _structural(schema["items"], definitions)
    if fields := schema.get("properties"):
        result["properties"] = {name: _structural(f, definitions) for name, f in fields.items()}
    return result


def crd_text() -> str:
    return "# Generated from manifests/schema.py by `make crd`.\n" + to_yaml([crd()])
