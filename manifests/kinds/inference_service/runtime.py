"""Merges a predictor with the ServingRuntime that it names, as KServe does."""

import json
import re
from functools import partial
from typing import Any

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from manifests.kinds.bases import BaseName
from manifests.kinds.inference_service.api_key_sources import USE_A_SECRET_HINT
from manifests.kinds.inference_service.schema import (
    ModelSpec,
    Predictor,
    RuntimeSpec,
    model_field,
    raw_predictor,
)
from manifests.names import MODEL_CONTAINER
from manifests.parse.documents import MAX_FILE_BYTES
from manifests.parse.merge import merge
from manifests.parse.schema import Metadata, PodFields
from manifests.parse.validation import API_KEY_MENTION, validate_as

RUNTIME_KINDS = ("ServingRuntime", "ClusterServingRuntime")  # in the order that they are searched
# Holds a copy of the runtime. `headrace apply` writes it where the cluster lacks these kinds.
RUNTIME_ANNOTATION = "headrace.dev/runtime"
_REFUSED_FIELDS = {
    "disabled": "the runtime is switched off; switch it on",
    "multiModel": "a ModelMesh runtime cannot serve one model; use another",
    "workerSpec": "its workers cannot be run; give the service a workerSpec, and Headrace runs it",
}
# A Go template such as {{.Name}}, which KServe fills in from the InferenceService's metadata.
_PLACEHOLDER = re.compile(r"\{\{-?\s*((?:\.|index\s)[^{}]*)\}\}")


def runtime_names(manifest: Object) -> list[list[BaseName]]:
    """Returns the places of the runtime that a manifest asks for, if any. It may be invalid."""
    name = str(raw_predictor(manifest, model_field(manifest), "runtime") or "")
    namespace = str(dig(manifest, "metadata", "namespace") or "default")
    namespaced_kind, cluster_kind = RUNTIME_KINDS
    places = [BaseName(namespaced_kind, namespace, name), BaseName(cluster_kind, None, name)]
    return [places] if name else []


def embed_runtime(runtime: Object) -> str:
    """Returns a runtime as the value of `RUNTIME_ANNOTATION`, which is a stored format."""
    return json.dumps({"version": 1, "name": runtime["metadata"]["name"], "spec": runtime["spec"]})


def embedded_runtime(metadata: Metadata, name: str) -> Object | None:
    """Returns the runtime in `RUNTIME_ANNOTATION`, if there is one and it has this name."""
    try:
        runtime = json.loads(metadata.annotations.get(RUNTIME_ANNOTATION, "{}"))
    except (ValueError, RecursionError):
        problem = "is not JSON; remove it and run `headrace apply` again"
        raise BadField(("metadata", "annotations", RUNTIME_ANNOTATION), problem) from None
    return runtime if dig(runtime, "name") == name else None


def merge_runtime(
    runtime: Object,
    metadata: Metadata,
    predictor: Predictor,
    model: ModelSpec,
    model_path: FieldPath,
) -> tuple[Predictor, ModelSpec]:
    """Returns the predictor and its model, each merged over the runtime's. Raises `BadField`.

    The model's `args` are appended to the runtime's. In all other fields the manifest wins.
    """
    try:
        spec = _parse_runtime(runtime, metadata)
    except BadField as error:
        cause = BadField(("spec", *error.path), error.problem)
        problem = f"in the runtime {model.runtime}, {cause}"
        raise BadField((*model_path, "runtime"), problem) from None
    named = (container for container in spec.containers if container.name == MODEL_CONTAINER)
    server = next(named, spec.containers[0])
    model_fields = merge(server.to_object(), model.to_object()) | {
        "args": [*server.args, *model.args]
    }
    if model.runtime_version and not model.image and server.image:
        model_fields["image"] = _with_tag(server.image, model.runtime_version)
        model_fields["runtimeVersion"] = None
    runtime_pod = spec.to_object(PodFields) | {
        "labels": spec.labels,
        "annotations": {
            name: value
            for name, value in spec.annotations.items()
            if name not in metadata.annotations
        },
        "containers": [sidecar.to_object() for sidecar in spec.containers if sidecar is not server],
    }
    merged_predictor = Predictor.model_validate(merge(runtime_pod, predictor.to_object()))
    return merged_predictor, ModelSpec.model_validate(model_fields)


def _parse_runtime(runtime: Object, metadata: Metadata) -> RuntimeSpec:
    """Fills in a runtime's placeholders and validates it. Error paths start below its `spec`."""
    # If API keys could come from a runtime, deleting it would leave its services open.
    if API_KEY_MENTION.search(repr(runtime.get("spec"))):
        raise BadField((), f"a runtime must hold no API key; remove it, {USE_A_SECRET_HINT}")
    values = {".Name": metadata.name, ".Namespace": metadata.namespace or "default"}
    for name, value in metadata.annotations.items():
        values |= {f".Annotations.{name}": value, f'index .Annotations "{name}"': value}
    spec = validate_as(RuntimeSpec, _fill_placeholders(runtime.get("spec") or {}, values))
    for name, problem in _REFUSED_FIELDS.items():
        if spec.to_object().get(name):
            raise BadField((name,), problem)
    if not spec.containers:
        raise BadField(("containers",), "is empty; add the server's container")
    return spec


def _fill_placeholders(spec: Any, values: dict[str, str]) -> Any:
    """Replaces the placeholders in every string of `spec`, at any depth."""
    characters_left = MAX_FILE_BYTES

    def fill(path: FieldPath, placeholder: re.Match[str]) -> str:
        nonlocal characters_left
        name = placeholder[1].removesuffix("-").strip()
        if name not in values:
            raise BadField(path, f"{placeholder[0]} cannot be filled in; write its value")
        characters_left -= len(values[name])
        if characters_left < 0:
            raise BadField(path, "the placeholders expand to more than the limit of 1 MiB")
        return values[name]

    def filled(value: Any, path: FieldPath) -> Any:
        if isinstance(value, dict):
            return {key: filled(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [filled(item, (*path, index)) for index, item in enumerate(value)]
        return _PLACEHOLDER.sub(partial(fill, path), value) if isinstance(value, str) else value

    return filled(spec, ())


def _with_tag(image: str, tag: str) -> str:
    """Replaces an image's tag and digest with `tag`. A registry's port is left alone."""
    registry, slash, name = image.partition("@")[0].rpartition("/")
    return f"{registry}{slash}{name.partition(':')[0]}:{tag}"
