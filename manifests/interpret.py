"""Decides what a manifest means: what runs, what is ignored and what is refused."""

import re
from typing import Any, cast, get_args

from manifests.arguments import Arguments, read_arguments
from manifests.errors import BadField, FieldPath, closest
from manifests.flags import flag_value
from manifests.keys import FILE_ANNOTATION, KEY_ANNOTATIONS, SECRET_ANNOTATION, read_key_sources
from manifests.model import find_model, screen_model, storage_uri
from manifests.scaling import KNATIVE, SCALING_ANNOTATIONS, read_scaling
from manifests.schema import Container, InferenceService, Pod, Predictor
from manifests.service import EngineName, Service
from manifests.validate import validate

ENGINE_ANNOTATION = "headrace.dev/engine"
_STOP_ANNOTATION = "serving.kserve.io/stop"
_STORAGE_ANNOTATION = "serving.kserve.io/storageSecretName"
NODE_WAIT_ANNOTATION = "headrace.dev/node-wait-seconds"
_ROUTING_ANNOTATION = "headrace.dev/routing"
_CACHE_ANNOTATION = "headrace.dev/cache-per-key"
_CHOICES = {
    ENGINE_ANNOTATION: get_args(EngineName),
    _ROUTING_ANNOTATION: ("prefix", "least-loaded"),
    _CACHE_ANNOTATION: ("true", "false"),
}
_OUR_ANNOTATIONS = (*_CHOICES, NODE_WAIT_ANNOTATION, SECRET_ANNOTATION, FILE_ANNOTATION)
_RESTART_NOTHING = (
    _STOP_ANNOTATION,
    NODE_WAIT_ANNOTATION,
    _ROUTING_ANNOTATION,
    _CACHE_ANNOTATION,
    *KEY_ANNOTATIONS,
)
_PREDICTOR: FieldPath = ("spec", "predictor")
_REFUSED = {
    "transformer": "Headrace runs the predictor alone; move this step into your client",
    "explainer": "Headrace runs the predictor alone; remove it",
    "canary": "use predictor.canaryTrafficPercent, or make the canary a service of its own",
    "workerSpec": "a replica runs on one node; remove it and ask for that node's GPUs",
    "activeDeadlineSeconds": "replicas run until they are scaled away; remove it",
    "storageUris": "a service has one source of weights; use model.storageUri",
    "confidential": "encrypted weights cannot be read; store them decrypted",
}
_IGNORED = {
    "name": "the predictor is named after the service",
    "autoScaling": "use scaleMetric and scaleTarget",
    "scaleMetricType": "targets are per replica",
    "deploymentStrategy": "old replicas drain as new ones become ready",
    "storageContainerName": "replicas pull their own weights",
    "logger": "requests are not logged",
    "batcher": "the engine batches",
    "runtime": "Headrace's own runtime serves the model",
}


def interpret(body: dict[str, Any]) -> Service:
    """The service that a manifest describes. Raises `BadField`."""
    manifest = validate(body)
    metadata, predictor = manifest.metadata, manifest.spec.predictor
    _check_names(manifest)
    warnings: list[str] = []
    _screen(manifest.spec.written(), ("spec",), warnings)
    _screen(predictor.written(), _PREDICTOR, warnings)
    annotations = metadata.annotations | predictor.annotations
    _screen_annotations(annotations, warnings)

    model, at, custom = find_model(predictor)
    _screen(model.written() | {"name": ""}, at, warnings)
    screen_model(model, at, custom, warnings)
    keyed = read_key_sources(annotations, model, at, custom)
    if custom:
        arguments = Arguments(flag_value(model.args, "served-model-name", "model-name"))
    else:
        arguments = read_arguments(model.args, (*at, "args"))
    warnings += arguments.warnings
    unused = ("name",) if custom else ("name", "args")
    container = model.written(Container)
    container["env"] = [v for v in container.get("env", []) if v["name"] not in keyed.variables]
    percent = predictor.canary_traffic_percent
    return Service(
        name=metadata.name,
        namespace=metadata.namespace or "default",
        served_name=arguments.served_name or metadata.name,
        storage_uri=storage_uri(model, arguments.hub_uri, at, custom, warnings),
        scaling=read_scaling(manifest, warnings),
        container_concurrency=predictor.container_concurrency or None,
        timeout_s=predictor.timeout or Service.timeout_s,
        engine=cast(EngineName, annotations.get(ENGINE_ANNOTATION, arguments.engine)),
        engine_args=tuple(arguments.engine_args),
        container={k: v for k, v in container.items() if v and k not in unused},
        custom=custom,
        pod=_pod_fields(predictor, at),
        storage=model.storage.written() if model.storage else None,
        storage_secret=annotations.get(_STORAGE_ANNOTATION, ""),
        stopped=annotations.get(_STOP_ANNOTATION, "").lower() == "true",
        runtime_version=model.runtime_version or "",
        canary_percent=None if percent == 100 else percent,
        node_wait_s=int(annotations.get(NODE_WAIT_ANNOTATION, Service.node_wait_s)),
        by_prefix=annotations.get(_ROUTING_ANNOTATION) != "least-loaded",
        cache_per_key=annotations.get(_CACHE_ANNOTATION) == "true",
        key_sources=keyed.sources,
        warnings=tuple(warnings),
    )


def _pod_fields(predictor: Predictor, model_at: FieldPath) -> dict[str, Any]:
    if predictor.share_process_namespace and "containers" in model_at:
        problem = "is not supported beside a custom container, whose sidecar must be process 1"
        raise BadField((*_PREDICTOR, "shareProcessNamespace"), problem)
    annotations = {
        name: value
        for name, value in predictor.annotations.items()
        if not name.startswith(KNATIVE) and name not in _RESTART_NOTHING
    }
    sidecars = [
        container.written()
        for index, container in enumerate(predictor.containers)
        if (*_PREDICTOR, "containers", index) != model_at
    ]
    fields = predictor.written(Pod)
    fields |= {"labels": predictor.labels, "annotations": annotations, "containers": sidecars}
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _check_names(manifest: InferenceService) -> None:
    name, namespace = manifest.metadata.name, manifest.metadata.namespace
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,251}[a-z0-9])?", name):
        fix = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:63].rstrip("-")
        raise BadField(
            ("metadata", "name"),
            f"{name!r} must be lower-case letters, digits and dashes, starting with a letter; "
            f"try {fix or 'my-model'}",
        )
    if namespace and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace):
        raise BadField(
            ("metadata", "namespace"),
            f"{namespace!r} must be at most 63 lower-case letters, digits and dashes",
        )


def _screen(written: dict[str, Any], at: FieldPath, warnings: list[str]) -> None:
    for name, value in written.items():
        if value in ("", [], {}):
            continue
        if name in _REFUSED:
            raise BadField((*at, name), f"is not supported: {_REFUSED[name]}")
        if name in _IGNORED:
            warnings.append(f"{name} is ignored: {_IGNORED[name]}")


def _screen_annotations(annotations: dict[str, str], warnings: list[str]) -> None:
    for name, value in annotations.items():
        at = ("metadata", "annotations", name)
        if name == NODE_WAIT_ANNOTATION and not re.fullmatch("[0-9]{1,9}", value):
            raise BadField(at, f"must be a whole number of seconds, not {value!r}")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise BadField(at, f"must be one of {', '.join(_CHOICES[name])}, not {value!r}")
        if name.startswith("headrace.dev/") and name not in _OUR_ANNOTATIONS:
            meant = closest(name, _OUR_ANNOTATIONS)
            raise BadField(at, f"unknown annotation; did you mean {meant}?" if meant else "unknown")
        if name.startswith(KNATIVE) and name not in SCALING_ANNOTATIONS:
            warnings.append(f"{name} is ignored: use minReplicas, maxReplicas and scaleTarget")
        if name == "serving.kserve.io/autoscalerClass":
            warnings.append(f"{name} is ignored: Headrace scales between the manifest's bounds")
