"""Decides what a manifest means: what runs, what is ignored and what is refused."""

import re
from typing import Any, cast

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from manifests.kinds.inference_service import annotations as known
from manifests.kinds.inference_service.custom_container import (
    server_flags,
    speaks_openai,
    without_server,
)
from manifests.kinds.inference_service.key_sources import read_key_sources, without_key_flags
from manifests.kinds.inference_service.model import (
    FRAMEWORKS,
    ONLY_LLMS,
    find_model,
    validate_model,
)
from manifests.kinds.inference_service.model_args import Arguments, read_arguments
from manifests.kinds.inference_service.runtime import embedded_runtime, merge_runtime
from manifests.kinds.inference_service.scaling import read_scaling
from manifests.kinds.inference_service.schema import Container, Metadata, ModelSpec, Pod, Predictor
from manifests.kinds.inference_service.storage import read_layout
from manifests.kinds.inference_service.validate import validate
from manifests.kinds.inference_service.worker_spec import read_workers, without_sizes
from manifests.parse.adapters import adapter_paths, mount_adapters
from manifests.parse.flags import expand, flag_value, split_flags
from manifests.parse.vllm_flags import TASKS
from manifests.render.hardware import NETWORK_TIER
from manifests.spec import EngineName, ServiceSpec

_PREDICTOR: FieldPath = ("spec", "predictor")
REFUSED = {
    "transformer": "Headrace runs the predictor alone; move this step into your client",
    "explainer": "Headrace runs the predictor alone; remove it",
    "canary": "use predictor.canaryTrafficPercent, or make the canary a service of its own",
    "activeDeadlineSeconds": "replicas run until they are scaled away; remove it",
    "confidential": "encrypted weights cannot be read; store them decrypted",
    **dict.fromkeys(FRAMEWORKS, ONLY_LLMS),
}
IGNORED = {
    "name": "the predictor is named after the service",
    "scaleMetricType": "targets are per replica",
    "deploymentStrategy": "old replicas drain as new ones become ready",
    "storageContainerName": "replicas pull their own weights",
    "logger": "requests are not logged",
    "batcher": "the engine batches",
}


def parse_service(body: Object, runtime: Object | None = None, local: bool = False) -> ServiceSpec:
    """The service that a manifest describes. Raises `BadField`.

    `runtime` is the one that it names. With `local` no image can be run, as on one machine.
    """
    manifest = validate(body)
    metadata, predictor = manifest.metadata, manifest.spec.predictor
    check_names(manifest.metadata)
    warnings: list[str] = []
    _screen(manifest.spec.written(), ("spec",), warnings)
    _screen(predictor.written(), _PREDICTOR, warnings)
    known.validate_annotations(metadata, predictor, warnings)
    annotations = metadata.annotations | predictor.annotations

    model, at, custom = find_model(predictor)
    _screen(model.written() | {"name": ""}, at, warnings)
    keyed = read_key_sources(annotations, model, at, custom)
    args, adapter_mounts = mount_adapters(model.args, (*at, "args"))
    model = model.model_copy(update={"args": args})
    if model.runtime and predictor.worker_spec is not None:
        warnings.append(
            f"the runtime {model.runtime} is ignored: with workerSpec, Headrace's own vLLM serves"
        )
    elif model.runtime and (runtime := runtime or embedded_runtime(metadata, model.runtime)):
        model = model.model_copy(update={"args": without_key_flags(args)})
        predictor, model = merge_runtime(runtime, metadata, predictor, model, at)
        spec = manifest.spec.model_copy(update={"predictor": predictor})
        manifest = manifest.model_copy(update={"spec": spec})
        custom, local = True, local or annotations.get(known.ENGINE, "auto") != "auto"
        if not local and not speaks_openai(model):
            warnings.append(
                f"the runtime {model.runtime} must serve OpenAI's API, or no replica will be ready"
            )
    elif model.runtime:
        warnings.append(
            f"the runtime {model.runtime} was not found, so Headrace's own serves the model, "
            "without that one's image, flags and resources"
        )
    needs_weights = not custom
    if custom and local and (image := model.image):
        model, custom = without_server(model), False
        taken = ", ".join(f"--{flag.name}" for flag in split_flags(model.args)) or "nothing"
        warnings.append(
            f"Headrace's own engine stands in for {image}, and of its command takes {taken}"
        )
    validate_model(model, at, custom, warnings)
    predictor, model, parallelism = read_workers(predictor, model, at, warnings)
    arguments = _read_arguments(model, at, custom)
    warnings += arguments.warnings
    layout = read_layout(model, predictor.storage_uris, arguments, at, warnings)
    if needs_weights and not layout.uri:
        problem = "is missing; add one such as s3://BUCKET/PATH or hf://OWNER/MODEL"
        raise BadField((*at, "storageUri"), problem)

    served_name = arguments.served_name or metadata.name
    engine = cast(EngineName, annotations.get(known.ENGINE, arguments.engine))
    adapters = adapter_paths(server_flags(model) if custom else arguments.engine_args)
    if served_name in adapters:
        raise BadField(
            (*at, "args"), f"an adapter has the model's own name, {served_name}; rename it"
        )
    if parallelism and (custom or engine == "transformers"):
        problem = (
            "only Headrace's vllm engine spans pods, with workerSpec or a TPU slice of several"
        )
        raise BadField(at, f"{problem}; use that, or give the model one pod")
    if engine == "transformers" and (adapters or TASKS.get(flag_value(model.args, "task") or "")):
        warnings.append(
            "adapters and embeddings need the vllm engine, and this asks for transformers"
        )
    unused = ("name",) if custom else ("name", "args")
    container = model.written(Container)
    container["env"] = [v for v in container.get("env", []) if v["name"] not in keyed.variables]
    percent = predictor.canary_traffic_percent
    return ServiceSpec(
        name=metadata.name,
        namespace=metadata.namespace or "default",
        served_name=served_name,
        storage_uri=layout.uri,
        scaling=read_scaling(manifest, warnings),
        container_concurrency=predictor.container_concurrency or None,
        timeout_s=predictor.timeout or ServiceSpec.timeout_s,
        engine=engine,
        engine_args=(without_sizes if parallelism else tuple)(arguments.engine_args),
        container={k: v for k, v in container.items() if v and k not in unused},
        custom=custom,
        pod=_pod_fields(predictor, at, custom),
        storage=model.storage.written() if model.storage else None,
        storage_secret=annotations.get(known.STORAGE_SECRET, ""),
        stopped=annotations.get(known.STOP, "").lower() == "true",
        runtime_version=model.runtime_version or "",
        canary_percent=None if percent == 100 else percent,
        node_wait_s=int(annotations.get(known.NODE_WAIT, ServiceSpec.node_wait_s)),
        by_prefix=annotations.get(known.ROUTING) != "least-loaded",
        cache_per_key=annotations.get(known.CACHE_PER_KEY) == "true",
        key_sources=keyed.sources,
        weights_path=layout.path,
        subfolder=layout.subfolder,
        mounts=(*layout.mounts, *adapter_mounts),
        adapters=tuple(adapters),
        parallelism=parallelism,
        wants_fabric=annotations.get(NETWORK_TIER) == "best",
        warnings=tuple(warnings),
    )


def valid_name(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789")[:63].rstrip("-")
    return name or "my-model"


def _read_arguments(model: ModelSpec, at: FieldPath, custom: bool) -> Arguments:
    variables = {variable.name: variable.value for variable in model.env if variable.value}
    if not custom:
        return read_arguments(model.args, variables, (*at, "args"))
    # The server reads its own flags. Requests only have to find it by the name that they give it.
    flags = server_flags(model) if model.runtime else model.args
    name = flag_value(flags, "served-model-name", "model-name")
    return Arguments(name and expand(name, variables))


def _pod_fields(predictor: Predictor, model_at: FieldPath, custom: bool) -> dict[str, Any]:
    if predictor.share_process_namespace and custom:
        problem = "is not supported beside a custom container, whose sidecar must be process 1"
        raise BadField((*_PREDICTOR, "shareProcessNamespace"), problem)
    sidecars = [
        container.written()
        for index, container in enumerate(predictor.containers)
        if (*_PREDICTOR, "containers", index) != model_at
    ]
    annotations = known.for_pods(predictor.annotations)
    fields = predictor.written(Pod)
    fields |= {"labels": predictor.labels, "annotations": annotations, "containers": sidecars}
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def check_names(metadata: Metadata) -> None:
    name, namespace = metadata.name, metadata.namespace
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,251}[a-z0-9])?", name):
        raise BadField(
            ("metadata", "name"),
            f"{name!r} must be lower-case letters, digits and dashes, starting with a letter; "
            f"try {valid_name(name)}",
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
        if name in REFUSED:
            raise BadField((*at, name), f"is not supported: {REFUSED[name]}")
        if name in IGNORED:
            warnings.append(f"{name} is ignored: {IGNORED[name]}")
