"""Finds the predictor's model or custom container, and where its weights are."""

import re

from manifests.errors import BadField, BadInput, FieldPath, closest
from manifests.kube.names import MODEL_CONTAINER
from manifests.quantity import parse_quantity
from manifests.schema import Model, Predictor
from manifests.service import is_gpu
from manifests.uri import S3Uri, parse_uri

_PREDICTOR: FieldPath = ("spec", "predictor")
_LLM_FORMATS = ("huggingface", "vllm", "pytorch")
_PLAIN_RESOURCES = ("cpu", "memory", "ephemeral-storage")


def find_model(predictor: Predictor) -> tuple[Model, FieldPath, bool]:
    """The model, its place, and whether it is a custom container."""
    found = [
        (model, (*_PREDICTOR, name), False)
        for name in ("model", "huggingface", "pytorch")
        if (model := getattr(predictor, name))
    ]
    for index, container in enumerate(predictor.containers):
        if container.name == MODEL_CONTAINER or (not found and len(predictor.containers) == 1):
            model = Model.model_validate(container.written())
            found.append((model, (*_PREDICTOR, "containers", index), True))
    if not found and predictor.containers:
        raise BadField((*_PREDICTOR, "containers"), f"name the server's one {MODEL_CONTAINER}")
    if not found:
        raise BadField((*_PREDICTOR, "model"), "is missing; add it, with a storageUri")
    if len(found) > 1:
        raise BadField(found[1][1], f"is a second model beside {found[0][1][2]}; keep one")
    return found[0]


def screen_model(model: Model, at: FieldPath, custom: bool, warnings: list[str]) -> None:
    (_screen_custom if custom else _screen_ours)(model, at, warnings)
    for kind in ("limits", "requests"):
        for name, amount in getattr(model.resources, kind).items():
            path = (*at, "resources", kind, name)
            if is_gpu(name) and parse_quantity(amount) % 1:
                raise BadField(path, f"must be a whole number of GPUs, not {amount}")
            if name not in _PLAIN_RESOURCES and not re.search("/|^hugepages-", name):
                meant = closest(name, _PLAIN_RESOURCES) or "nvidia.com/gpu"
                raise BadField(path, f"unknown resource; did you mean {meant}?")


def _screen_ours(model: Model, at: FieldPath, warnings: list[str]) -> None:
    if model.command:
        raise BadField((*at, "command"), "to run a server of your own, use predictor.containers")
    if model.image:
        warnings.append(
            f"the image {model.image} must hold Headrace; for another server, use containers"
        )
    if model.runtime_version:
        warnings.append("runtimeVersion chooses no image; a change of it only makes a new revision")
    asked = model.resources.requests | model.resources.limits
    if (devices := [name for name in asked if "/" in name]) and not any(map(is_gpu, devices)):
        warnings.append(
            f"{devices[0]} is not a GPU that Headrace knows, so the model runs on the CPU"
        )
    if model.ports or model.startup_probe or model.readiness_probe or model.liveness_probe:
        warnings.append("ports and probes are ignored: the replica has its own")
    if model.model_format and model.model_format.name.lower() not in _LLM_FORMATS:
        warnings.append(
            f"modelFormat {model.model_format.name} is ignored: "
            "the weights must be a Hugging Face language model"
        )


def _screen_custom(model: Model, at: FieldPath, warnings: list[str]) -> None:
    if not model.image:
        raise BadField((*at, "image"), "is missing; add it")
    if model.ports and not isinstance(model.ports[0].get("containerPort"), int):
        raise BadField((*at, "ports", 0, "containerPort"), "must be a whole number")
    if model.lifecycle and "preStop" in model.lifecycle:
        warnings.append("lifecycle.preStop is ignored: that hook waits for the drain")


def storage_uri(
    model: Model, hub_uri: str | None, at: FieldPath, custom: bool, warnings: list[str]
) -> str | None:
    """Only a custom container may have none."""
    uri, path = model.storage_uri, (*at, "storageUri")
    if custom:
        uri, path = (
            next((v.value for v in model.env if v.name == "STORAGE_URI"), None),
            (*at, "env"),
        )
    if model.storage:
        parameters = model.storage.parameters
        if parameters.get("type", "s3") != "s3":
            raise BadField((*at, "storage", "parameters", "type"), "only s3 is supported")
        if "secret_access_key" in parameters:
            problem = "would stand in every pod's spec; move it to the Secret storage-config"
            raise BadField((*at, "storage", "parameters", "secret_access_key"), problem)
        uri = uri or f"s3://{parameters.get('bucket', '')}/{model.storage.path.lstrip('/')}"
    if hub_uri:
        if uri and uri != hub_uri:
            warnings.append("storageUri is ignored: --model_id wins, as it does in KServe")
        uri, path = hub_uri, (*at, "args")
    if not uri:
        if custom:
            return None
        raise BadField(path, "is missing; add one such as s3://BUCKET/PATH or hf://OWNER/MODEL")
    try:
        parsed = parse_uri(uri)
    except BadInput as error:
        raise BadField(path, str(error)) from None
    if isinstance(parsed, S3Uri) and not parsed.bucket and not model.storage:
        raise BadField(path, "names no bucket; write s3://BUCKET/PATH")
    return uri.strip()
