"""Decides what a manifest means: what runs, what is ignored and what is refused."""

import re
from typing import Any, cast, get_args

from manifests.arguments import NO_KEYS, Arguments, read_arguments
from manifests.errors import BadField, BadInput, FieldPath, closest
from manifests.quantity import parse_quantity
from manifests.scaling import KNATIVE, SCALING_ANNOTATIONS, read_scaling
from manifests.schema import Container, InferenceService, Model, Predictor
from manifests.service import GPU_RESOURCES, EngineName, Service
from manifests.uri import parse_uri
from manifests.validate import validate

ENGINE_ANNOTATION = "headrace.dev/engine"
_OUR_ANNOTATIONS = (ENGINE_ANNOTATION,)
_PREDICTOR: FieldPath = ("spec", "predictor")
_LLM_FORMATS = ("huggingface", "vllm", "pytorch")
_REFUSED = {
    "transformer": "Headrace runs the predictor alone; move this step into your client",
    "explainer": "Headrace runs the predictor alone; remove it",
    "canary": "traffic cannot be split; make the canary a service of its own",
    "canaryTrafficPercent": "traffic cannot be split; make the canary a service of its own",
    "workerSpec": "a replica runs on one node; remove it and ask for that node's GPUs",
    "storageUris": "a service has one source of weights; use model.storageUri",
    "confidential": "encrypted weights cannot be read; store them decrypted",
    "storage": "use storageUri",
    "containers": "use model",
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
    "runtimeVersion": "Headrace's own runtime serves the model",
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

    model, at = _find_model(predictor)
    _screen_model(model, at, warnings)
    arguments = read_arguments(model.args, (*at, "args"))
    warnings += arguments.warnings
    container = model.written(Container)
    return Service(
        name=metadata.name,
        namespace=metadata.namespace or "default",
        served_name=arguments.served_name or metadata.name,
        storage_uri=_storage_uri(model, arguments, at, warnings),
        scaling=read_scaling(manifest, warnings),
        container_concurrency=predictor.container_concurrency or None,
        timeout_s=predictor.timeout or Service.timeout_s,
        engine=cast(EngineName, annotations.get(ENGINE_ANNOTATION, arguments.engine)),
        engine_args=tuple(arguments.engine_args),
        container={k: v for k, v in container.items() if v and k not in ("name", "args")},
        warnings=tuple(warnings),
    )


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
        if name == "security.opendatahub.io/enable-auth" and value.lower() == "true":
            raise BadField(at, NO_KEYS)
        if name == ENGINE_ANNOTATION and value not in get_args(EngineName):
            raise BadField(at, f"must be one of {', '.join(get_args(EngineName))}, not {value!r}")
        if name.startswith("headrace.dev/") and name not in _OUR_ANNOTATIONS:
            meant = closest(name, _OUR_ANNOTATIONS)
            raise BadField(at, f"unknown annotation; did you mean {meant}?" if meant else "unknown")
        if name.startswith(KNATIVE) and name not in SCALING_ANNOTATIONS:
            warnings.append(f"{name} is ignored: use minReplicas, maxReplicas and scaleTarget")
        if name == "serving.kserve.io/autoscalerClass":
            warnings.append(f"{name} is ignored: Headrace scales between the manifest's bounds")


def _find_model(predictor: Predictor) -> tuple[Model, FieldPath]:
    given = [name for name in ("model", "huggingface", "pytorch") if getattr(predictor, name)]
    if not given:
        raise BadField((*_PREDICTOR, "model"), "is missing; add it, with a storageUri")
    if len(given) > 1:
        raise BadField((*_PREDICTOR, given[1]), f"cannot stand beside {given[0]}; keep one")
    return getattr(predictor, given[0]), (*_PREDICTOR, given[0])


def _screen_model(model: Model, at: FieldPath, warnings: list[str]) -> None:
    _screen(model.written(), at, warnings)
    if model.model_format and model.model_format.name.lower() not in _LLM_FORMATS:
        warnings.append(
            f"modelFormat {model.model_format.name} is ignored: "
            "the weights must be a Hugging Face language model"
        )
    for index, variable in enumerate(model.env):
        if variable.name == "VLLM_API_KEY":
            raise BadField((*at, "env", index), NO_KEYS)
    for kind in ("limits", "requests"):
        for name, amount in getattr(model.resources, kind).items():
            path = (*at, "resources", kind, name)
            if name in GPU_RESOURCES and parse_quantity(amount) % 1:
                raise BadField(path, f"must be a whole number of GPUs, not {amount}")
            if "/" not in name and not re.fullmatch(
                "cpu|memory|ephemeral-storage|hugepages-.+", name
            ):
                meant = closest(name, ("cpu", "memory", "ephemeral-storage")) or GPU_RESOURCES[0]
                raise BadField(path, f"unknown resource; did you mean {meant}?")


def _storage_uri(model: Model, arguments: Arguments, at: FieldPath, warnings: list[str]) -> str:
    if arguments.hub_uri and model.storage_uri and arguments.hub_uri != model.storage_uri:
        warnings.append("storageUri is ignored: --model_id wins, as it does in KServe")
    uri = (arguments.hub_uri or model.storage_uri or "").strip()
    path = (*at, "args" if arguments.hub_uri else "storageUri")
    if not uri:
        raise BadField(path, "is missing; add one such as s3://BUCKET/PATH or hf://OWNER/MODEL")
    try:
        parse_uri(uri)
    except BadInput as error:
        raise BadField(path, str(error)) from None
    return uri
