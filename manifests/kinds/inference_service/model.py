"""Finds the container that serves a predictor's model, and checks that it can run.

That is either Headrace's own engine, or a custom container: an image with the user's own server.
"""

import re
from typing import NamedTuple

from headrace_core.errors import BadField, FieldPath
from manifests.accelerators import AMD_GPU, is_accelerator, validate_resources
from manifests.kinds.inference_service.schema import (
    MODEL_FIELDS,
    PREDICTOR_PATH,
    ModelSpec,
    Predictor,
)
from manifests.names import MODEL_CONTAINER

# The fields of a predictor for models that are not language models.
OTHER_FRAMEWORKS = (
    "lightgbm",
    "onnx",
    "paddle",
    "pmml",
    "sklearn",
    "tensorflow",
    "triton",
    "xgboost",
)
ONLY_LLMS_HINT = "Headrace serves Hugging Face language models; leave this one on KServe"
_LLM_FORMATS = ("huggingface", "vllm", "pytorch")
_OTHER_FORMATS = (*OTHER_FRAMEWORKS, "caikit", "mlflow", "openvino_ir", "tensorrt")
# Variables that the start script of some runtime's image turns into flags.
_FLAG_VARIABLES = re.compile(
    "VLLM_(EXTRA_|ADDITIONAL_)?ARGS|GPU_MEMORY_UTILIZATION|MAX_MODEL_LEN|MODEL_ID"
    "|(TENSOR|PIPELINE)_PARALLEL_SIZE"
)
# Patterns of variables that have no effect even in a custom container, each with its reason.
_IGNORED_VARIABLES = {
    "STORAGE_(ALLOW|IGNORE)_PATTERNS": "every file is pulled but redundant weights",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "name the adapters in --lora-modules",
}


class ModelContainer(NamedTuple):
    """The container that serves the model, and its place in the manifest."""

    model: ModelSpec
    path: FieldPath
    custom: bool


def find_model(predictor: Predictor) -> ModelContainer:
    """Finds a predictor's one model. Raises `BadField` if it has none or several."""
    candidates = []
    for name in MODEL_FIELDS:
        if model := getattr(predictor, name):
            custom = bool(model.image and model.command)
            candidates.append(ModelContainer(model, (*PREDICTOR_PATH, name), custom))
    containers_path = (*PREDICTOR_PATH, "containers")
    has_only_one_container = not candidates and len(predictor.containers) == 1
    for index, container in enumerate(predictor.containers):
        if container.name == MODEL_CONTAINER or has_only_one_container:
            model = ModelSpec.model_validate(container.to_object())
            candidates.append(ModelContainer(model, (*containers_path, index), custom=True))
    if not candidates and predictor.containers:
        raise BadField(containers_path, f"name the server's container {MODEL_CONTAINER}")
    if not candidates:
        raise BadField((*PREDICTOR_PATH, "model"), "is missing; add it, with a storageUri")
    if len(candidates) > 1:
        first_field = candidates[0].path[len(PREDICTOR_PATH)]
        raise BadField(candidates[1].path, f"is a second model beside {first_field}; keep one")
    return candidates[0]


def validate_model(model: ModelSpec, path: FieldPath, custom: bool, warnings: list[str]) -> None:
    """Refuses a model's container that cannot run, and warns of its fields that have no effect."""
    if custom:
        _validate_custom_container(model, path, warnings)
    else:
        _validate_engine_container(model, path, warnings)
        _validate_model_format(model, path, warnings)
    _warn_of_ignored_variables(model, custom, warnings)
    if model.protocol_version:
        warnings.append(
            "protocolVersion is ignored: the API is OpenAI's, without :predict, /infer or gRPC"
        )
    validate_resources(model.resources.to_object(), (*path, "resources"))


def _validate_custom_container(model: ModelSpec, path: FieldPath, warnings: list[str]) -> None:
    if not model.image:
        raise BadField((*path, "image"), "is missing; add it")
    if model.ports and not isinstance(model.ports[0].get("containerPort"), int):
        raise BadField((*path, "ports", 0, "containerPort"), "must be a whole number")
    if model.lifecycle and "preStop" in model.lifecycle:
        warnings.append("lifecycle.preStop is ignored: that hook waits for the drain")


def _validate_engine_container(model: ModelSpec, path: FieldPath, warnings: list[str]) -> None:
    """Checks a container that is to run Headrace's own engine."""
    if model.command:
        raise BadField(
            (*path, "command"),
            "needs an image to run in; add one, or remove it to use Headrace's own engine",
        )
    if model.image:
        warnings.append(
            f"the image {model.image} must hold Headrace; for another server, use containers"
        )
    if model.runtime_version:
        warnings.append("runtimeVersion chooses no image; a change of it only makes a new revision")
    resources = model.resources.requests | model.resources.limits
    devices = [name for name in resources if "/" in name]
    if devices and not any(map(is_accelerator, devices)):
        warnings.append(
            f"{devices[0]} is not a GPU that Headrace knows, so the model runs on the CPU"
        )
    if AMD_GPU in resources and not model.image:
        warnings.append(
            "the default image has vLLM for NVIDIA GPUs; set image to one built on ROCm"
        )
    if model.ports or model.startup_probe or model.readiness_probe or model.liveness_probe:
        warnings.append("ports and probes are ignored: the replica has its own")


def _validate_model_format(model: ModelSpec, path: FieldPath, warnings: list[str]) -> None:
    name = model.model_format.name if model.model_format else ""
    # With a runtime, the format is only a label that the model and the runtime agree on.
    if name.lower() in _OTHER_FORMATS and not model.runtime:
        problem = f"{name} is not supported: {ONLY_LLMS_HINT}, or write huggingface if it is one"
        raise BadField((*path, "modelFormat", "name"), problem)
    if name and name.lower() not in _LLM_FORMATS:
        warnings.append(
            f"modelFormat {name} is ignored: the weights must be a Hugging Face language model"
        )


def _warn_of_ignored_variables(model: ModelSpec, custom: bool, warnings: list[str]) -> None:
    args_text = " ".join(model.args)
    for variable in model.env:
        name = variable.name
        for pattern, reason in _IGNORED_VARIABLES.items():
            if re.fullmatch(pattern, name):
                warnings.append(f"{name} has no effect: {reason}")
        if _FLAG_VARIABLES.fullmatch(name) and not custom and f"$({name})" not in args_text:
            warnings.append(f"{name} has no effect: no engine reads it; write it as flags in args")
        if name == "KSERVE_OPENAI_ROUTE_PREFIX":
            route_prefix = (variable.value or "").strip("/")
            if route_prefix not in ("", "openai"):
                warnings.append(f"{name} has no effect: the routes are under /v1 and /openai/v1")
