"""Lays a predictor over the ServingRuntime that it names, as KServe does."""

import json
import re
from typing import Any

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from manifests.kinds.inference_service.key_sources import KEY_MENTION, USE_A_SECRET, model_field
from manifests.kinds.inference_service.schema import (
    Metadata,
    ModelSpec,
    Pod,
    Predictor,
    RuntimeSpec,
)
from manifests.kinds.inference_service.validate import validate_as
from manifests.names import MODEL_CONTAINER
from manifests.parse.merge import merge

RUNTIME_KINDS = ("ServingRuntime", "ClusterServingRuntime")  # in the order of the search
# The runtime itself, which `headrace apply` leaves on a service where the cluster has no such kind.
RUNTIME_ANNOTATION = "headrace.dev/runtime"
_REFUSED = {
    "disabled": "the runtime is switched off; switch it on",
    "multiModel": "a ModelMesh runtime cannot serve one model; use another",
    "workerSpec": "its workers cannot be run; give the service a workerSpec, and Headrace runs it",
}
_PLACEHOLDER = re.compile(r"\{\{-?\s*((?:\.|index\s)[^{}]*)\}\}")


def runtime_name(manifest: Object) -> str:
    """Also of a manifest that has not been validated."""
    return str(dig(manifest, "spec", "predictor", model_field(manifest), "runtime") or "")


def embed_runtime(runtime: Object) -> str:
    return json.dumps({"version": 1, "name": runtime["metadata"]["name"], "spec": runtime["spec"]})


def embedded_runtime(metadata: Metadata, name: str) -> Object | None:
    try:
        carried = json.loads(metadata.annotations.get(RUNTIME_ANNOTATION, "{}"))
    except (ValueError, RecursionError):
        problem = "is not JSON; remove it and run `headrace apply` again"
        raise BadField(("metadata", "annotations", RUNTIME_ANNOTATION), problem) from None
    return carried if dig(carried, "name") == name else None


def merge_runtime(
    runtime: Object, metadata: Metadata, predictor: Predictor, model: ModelSpec, at: FieldPath
) -> tuple[Predictor, ModelSpec]:
    try:
        spec = _read(runtime, metadata)
    except BadField as error:
        inside = BadField(("spec", *error.path), error.problem)
        raise BadField((*at, "runtime"), f"in the runtime {model.runtime}, {inside}") from None
    server = next((c for c in spec.containers if c.name == MODEL_CONTAINER), spec.containers[0])
    merged = merge(server.written(), model.written()) | {"args": [*server.args, *model.args]}
    if model.runtime_version and not model.image and server.image:
        registry, slash, name = server.image.partition("@")[0].rpartition("/")
        repository = registry + slash + name.partition(":")[0]
        merged |= {"image": f"{repository}:{model.runtime_version}", "runtimeVersion": None}
    pod = spec.written(Pod) | {
        "labels": spec.labels,
        "annotations": {k: v for k, v in spec.annotations.items() if k not in metadata.annotations},
        "containers": [other.written() for other in spec.containers if other is not server],
    }
    return Predictor.model_validate(merge(pod, predictor.written())), ModelSpec.model_validate(
        merged
    )


def _read(runtime: Object, metadata: Metadata) -> RuntimeSpec:
    # Were keys taken from a runtime, deleting it would open its services.
    if KEY_MENTION.search(repr(runtime.get("spec"))):
        raise BadField((), f"a runtime must hold no API key; remove it, {USE_A_SECRET}")
    values = {".Name": metadata.name, ".Namespace": metadata.namespace or "default"}
    for name, value in metadata.annotations.items():
        values |= {f".Annotations.{name}": value, f'index .Annotations "{name}"': value}
    spec = validate_as(RuntimeSpec, _filled(runtime.get("spec") or {}, values, ()))
    for name, problem in _REFUSED.items():
        if spec.written().get(name):
            raise BadField((name,), problem)
    if not spec.containers:
        raise BadField(("containers",), "is empty; add the server's")
    return spec


def _filled(value: Any, values: dict[str, str], at: FieldPath) -> Any:
    def fill(placeholder: re.Match[str]) -> str:
        if (name := placeholder[1].removesuffix("-").strip()) not in values:
            raise BadField(at, f"{placeholder[0]} cannot be filled in; write its value")
        return values[name]

    if isinstance(value, dict):
        return {name: _filled(item, values, (*at, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, values, (*at, index)) for index, item in enumerate(value)]
    return _PLACEHOLDER.sub(fill, value) if isinstance(value, str) else value
