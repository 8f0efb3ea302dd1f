"""Finds the predictor's model or custom container, and screens it."""

import re

from headrace_core.errors import BadField, FieldPath
from manifests.accelerators import check_resources, is_accelerator
from manifests.kinds.inference_service.schema import ModelSpec, Predictor
from manifests.names import MODEL_CONTAINER

_PREDICTOR: FieldPath = ("spec", "predictor")
_LLM_FORMATS = ("huggingface", "vllm", "pytorch")
FRAMEWORKS = ("lightgbm", "onnx", "paddle", "pmml", "sklearn", "tensorflow", "triton", "xgboost")
ONLY_LLMS = "Headrace serves Hugging Face language models; leave this one on KServe"
_OTHER_FORMATS = (*FRAMEWORKS, "caikit", "mlflow", "openvino_ir", "tensorrt")
# Variables that were for the scripts of some runtime's image, or for KServe's download.
_FLAG_VARIABLES = (
    "VLLM_(EXTRA_|ADDITIONAL_)?ARGS|GPU_MEMORY_UTILIZATION|MAX_MODEL_LEN|MODEL_ID"
    "|(TENSOR|PIPELINE)_PARALLEL_SIZE"
)
_UNREAD_VARIABLES = {
    "STORAGE_(ALLOW|IGNORE)_PATTERNS": "every file is pulled but redundant weights",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "name the adapters in --lora-modules",
}


def find_model(predictor: Predictor) -> tuple[ModelSpec, FieldPath, bool]:
    """The model, its place, and whether it is a custom container."""
    found = [
        (model, (*_PREDICTOR, name), bool(model.image and model.command))
        for name in ("model", "huggingface", "pytorch")
        if (model := getattr(predictor, name))
    ]
    for index, container in enumerate(predictor.containers):
        if container.name == MODEL_CONTAINER or (not found and len(predictor.containers) == 1):
            model = ModelSpec.model_validate(container.written())
            found.append((model, (*_PREDICTOR, "containers", index), True))
    if not found and predictor.containers:
        raise BadField((*_PREDICTOR, "containers"), f"name the server's one {MODEL_CONTAINER}")
    if not found:
        raise BadField((*_PREDICTOR, "model"), "is missing; add it, with a storageUri")
    if len(found) > 1:
        raise BadField(found[1][1], f"is a second model beside {found[0][1][2]}; keep one")
    return found[0]


def validate_model(model: ModelSpec, at: FieldPath, custom: bool, warnings: list[str]) -> None:
    (_screen_custom if custom else _screen_ours)(model, at, warnings)
    _screen_variables(model, custom, warnings)
    if model.protocol_version:
        warnings.append(
            "protocolVersion is ignored: the API is OpenAI's, without :predict, /infer or gRPC"
        )
    check_resources(model.resources.written(), (*at, "resources"))


def _screen_ours(model: ModelSpec, at: FieldPath, warnings: list[str]) -> None:
    if model.command:
        raise BadField(
            (*at, "command"),
            "needs an image to run in; add one, or remove it to use Headrace's own engine",
        )
    if model.image:
        warnings.append(
            f"the image {model.image} must hold Headrace; for another server, use containers"
        )
    if model.runtime_version:
        warnings.append("runtimeVersion chooses no image; a change of it only makes a new revision")
    asked = model.resources.requests | model.resources.limits
    if (devices := [name for name in asked if "/" in name]) and not any(
        map(is_accelerator, devices)
    ):
        warnings.append(
            f"{devices[0]} is not a GPU that Headrace knows, so the model runs on the CPU"
        )
    if "amd.com/gpu" in asked and not model.image:
        warnings.append(
            "the default image has vLLM for NVIDIA GPUs; set image to one built on ROCm"
        )
    if model.ports or model.startup_probe or model.readiness_probe or model.liveness_probe:
        warnings.append("ports and probes are ignored: the replica has its own")
    format = model.model_format.name if model.model_format else ""
    # With a runtime, the format is only a label that the two agree on.
    if format.lower() in _OTHER_FORMATS and not model.runtime:
        problem = f"{format} is not supported: {ONLY_LLMS}, or write huggingface if it is one"
        raise BadField((*at, "modelFormat", "name"), problem)
    if format and format.lower() not in _LLM_FORMATS:
        warnings.append(
            f"modelFormat {format} is ignored: the weights must be a Hugging Face language model"
        )


def _screen_variables(model: ModelSpec, custom: bool, warnings: list[str]) -> None:
    in_args = " ".join(model.args)
    for variable in model.env:
        name = variable.name
        for pattern, why in _UNREAD_VARIABLES.items():
            if re.fullmatch(pattern, name):
                warnings.append(f"{name} has no effect: {why}")
        if re.fullmatch(_FLAG_VARIABLES, name) and not custom and f"$({name})" not in in_args:
            warnings.append(f"{name} has no effect: no engine reads it; write it as flags in args")
        if name == "KSERVE_OPENAI_ROUTE_PREFIX" and (variable.value or "").strip("/") not in (
            "",
            "openai",
        ):
            warnings.append(f"{name} has no effect: the routes are under /v1 and /openai/v1")


def _screen_custom(model: ModelSpec, at: FieldPath, warnings: list[str]) -> None:
    if not model.image:
        raise BadField((*at, "image"), "is missing; add it")
    if model.ports and not isinstance(model.ports[0].get("containerPort"), int):
        raise BadField((*at, "ports", 0, "containerPort"), "must be a whole number")
    if model.lifecycle and "preStop" in model.lifecycle:
        warnings.append("lifecycle.preStop is ignored: that hook waits for the drain")
