"""Decides what an LLMInferenceService means: what runs, what is ignored and what is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace_core.errors import BadField, FieldPath, bounded_warnings, closest
from headrace_core.kube.objects import Object
from manifests.kinds.inference_service.api_key_sources import USE_A_SECRET_HINT
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.kinds.inference_service.server_inputs import ServerInputs, no_objects
from manifests.kinds.llm_inference_service.configs import at_origin, merge_configs, without_nulls
from manifests.kinds.llm_inference_service.features import Features, read_features
from manifests.kinds.llm_inference_service.keys import without_api_keys
from manifests.kinds.llm_inference_service.router import read_http_route, read_publication
from manifests.kinds.llm_inference_service.scaling import (
    FIELD_ANNOTATIONS,
    read_rollout_limits,
    read_scaling,
)
from manifests.kinds.llm_inference_service.schema import (
    MAIN_CONTAINER,
    VERSIONS,
    LlmInferenceService,
    LlmSpec,
    PodSpec,
)
from manifests.kinds.llm_inference_service.server import (
    ARGS_VARIABLE,
    DEFAULT_IMAGE,
    server_container,
    with_plain_args,
)
from manifests.kinds.llm_inference_service.templates import fill_templates
from manifests.names import KSERVE_GROUP, LLM_KIND, MODELS_PATH, known_pod_fields
from manifests.parse.environment import ObjectLookup
from manifests.parse.merge import with_default_env
from manifests.parse.metadata import ENGINE_ANNOTATION, validate_names
from manifests.parse.schema import Container, Metadata, PodFields
from manifests.parse.uri import validate_uri
from manifests.parse.validation import API_KEY_MENTION, validate_as
from manifests.spec import ServiceSpec

_CONTAINERS_PATH: FieldPath = ("spec", "template", "containers")
_DRA_PREFIX = "serving.kserve.io/exp-dra-"
_STORAGE_INITIALIZER = "storage-initializer"
# The init containers of KServe's presets, which a template may tune, each with why it is left out.
_PRESET_CONTAINERS = {
    _STORAGE_INITIALIZER: "replicas pull their own weights, with its variables",
    "llm-d-routing-sidecar": "each replica does both phases",
}
# This kind's words for those of a predictor, in the messages of the reader that the two share.
_OWN_WORDS = {
    "predictor.annotations or predictor.labels": "spec.annotations or spec.labels",
    "the predictor's": "the template's",
    "the predictor": "the template",
    "workerSpec.": "parallelism.",
    "ParallelSize": "",
    "workerSpec": "worker",
    "storageUri": "model.uri",
    "use minReplicas": "use replicas",
}


def parse_llm_inference_service(
    body: Object,
    configs: Sequence[Object] = (),
    local: bool = False,
    lookup: ObjectLookup = no_objects,
    recorded: Mapping[str, str] | None = None,
) -> ServiceSpec:
    """Turns an LLMInferenceService into a `ServiceSpec`. Raises `BadField`.

    `configs` are those of its `baseRefs` that were found. The other arguments are as for
    `parse_inference_service`; with `recorded`, `body` is a `ServiceSpec.merged_manifest`.
    """
    manifest = validate_as(LlmInferenceService, without_nulls(body))
    metadata, warnings = manifest.metadata, list[str]()
    validate_names(metadata)
    merged = merge_configs(manifest, configs, warnings)
    try:
        filled = merged if recorded is not None else fill_templates(merged, metadata)
        spec = validate_as(LlmSpec, filled, ("spec",))
        service = _interpret(metadata, spec, local, lookup, recorded, warnings)
    except BadField as error:
        raise at_origin(error, merged, body, configs) from None
    names = [(c["metadata"].get("namespace") or "default", c["metadata"]["name"]) for c in configs]
    return replace(service, configs=tuple(names))


def _interpret(
    metadata: Metadata,
    spec: LlmSpec,
    local: bool,
    lookup: ObjectLookup,
    recorded: Mapping[str, str] | None,
    warnings: list[str],
) -> ServiceSpec:
    namespace = metadata.namespace or "default"
    _check_unsupported(metadata, spec, warnings)
    features = read_features(spec, metadata.name, local, warnings)
    scaling = read_scaling(spec, metadata.annotations, features.replicas_per_group, warnings)

    main, sidecars, main_path = _split_containers(spec.template)
    pod, main = _without_preset_containers(spec.template, main, warnings)
    pod |= {"labels": spec.labels, "annotations": spec.annotations}
    if not main.get("command") and recorded is None:
        inputs = ServerInputs(main, pod, known_pod_fields(metadata.name, namespace, pod), lookup)
        main = with_plain_args(main, inputs, main_path)
    engine = (metadata.annotations | spec.annotations).get(ENGINE_ANNOTATION, "auto")
    needs_own_engine = local or features.is_gang or engine != "auto"
    model = server_container(main, spec, features, needs_own_engine, main_path, warnings)
    if spec.storage_initializer.enabled:
        model["storageUri"] = _model_uri(spec)

    predictor = pod | scaling.predictor | {"model": model, "containers": sidecars}
    predictor["volumes"] = [*features.volumes, *pod.get("volumes", [])]
    if spec.worker and features.is_gang:
        predictor["workerSpec"] = _worker_spec(spec, spec.worker, warnings)
    service = _parse_predictor(metadata, spec, predictor, main_path, local, lookup, recorded)
    _refuse_unchecked_keys(spec, service)

    # The server's flags may give it another name than the model's, which callers use too.
    aliases = [name for name in (spec.model.name, *service.aliases) if name != service.served_name]
    delay_s = max(service.scaling.scale_to_zero_delay_s, scaling.scale_to_zero_delay_s)
    container = dict(service.container)
    if container.get("image") == DEFAULT_IMAGE:
        del container["image"]
    service = replace(
        service,
        kind=LLM_KIND,
        aliases=tuple(dict.fromkeys(aliases)),
        container=container,
        mounts=(*service.mounts, *features.adapters),
        scaling=replace(service.scaling, scale_to_zero_delay_s=delay_s),
        stopped=service.stopped or scaling.stopped,
        rollout_limits=read_rollout_limits(spec),
        publication=read_publication(spec, namespace, warnings),
        http_route=read_http_route(spec.router, warnings),
        merged_manifest=_to_store(metadata, spec, features, [main, *sidecars], service),
    )
    inherited = map(_in_own_words, service.warnings)
    return replace(service, warnings=bounded_warnings([*inherited, *warnings]))


def _check_unsupported(metadata: Metadata, spec: LlmSpec, warnings: list[str]) -> None:
    if spec.model.confidential.enabled:
        problem = "is not supported: encrypted weights cannot be read; leave this one on KServe"
        raise BadField(("spec", "model", "confidential"), problem)
    for name in metadata.annotations:
        path = ("metadata", "annotations", name)
        if name.startswith(_DRA_PREFIX):
            problem = "makes no claim here; name a ResourceClaimTemplate in template.resourceClaims"
            raise BadField(path, problem)
        suggestion = closest(name.removeprefix("headrace.dev/"), _short(FIELD_ANNOTATIONS))
        if name.startswith("headrace.dev/") and suggestion and name not in FIELD_ANNOTATIONS:
            raise BadField(path, f"unknown annotation; did you mean headrace.dev/{suggestion}?")
    for name in FIELD_ANNOTATIONS & spec.annotations.keys():
        raise BadField(("spec", "annotations", name), "belongs under metadata.annotations")
    if spec.model.criticality != "Standard":
        warnings.append(
            f"criticality {spec.model.criticality} ranks nothing here, since each service has its "
            "own queue; template.priorityClassName ranks services for GPUs, and keys rank callers"
        )
    if spec.workload:
        warnings.append(
            "spec.workload is ignored, as in KServe, which has no such field; "
            f"move {', '.join(spec.workload)} directly under spec"
        )


def _short(annotations: Mapping[str, object]) -> list[str]:
    return [name.removeprefix("headrace.dev/") for name in annotations]


def _model_uri(spec: LlmSpec) -> str:
    path = ("spec", "model", "uri")
    if not spec.model.uri:
        raise BadField(path, "is missing; add one such as s3://BUCKET/PATH or hf://OWNER/MODEL")
    return validate_uri(spec.model.uri, path)


def _split_containers(template: PodSpec) -> tuple[Object, list[Object], FieldPath]:
    """Returns the container `main`, the sidecars, and the path of `main`."""
    main: Object = {"name": MAIN_CONTAINER}
    sidecars, path = [], _CONTAINERS_PATH
    for index, container in enumerate(template.containers):
        if container.name == MAIN_CONTAINER and path == _CONTAINERS_PATH:
            main, path = container.to_object(), (*_CONTAINERS_PATH, index)
        elif container.image and container.name not in ("", MAIN_CONTAINER):
            sidecars.append(container.to_object())
        else:
            problem = (
                f"a sidecar needs an image and a name of its own; the server's is {MAIN_CONTAINER}"
            )
            raise BadField((*_CONTAINERS_PATH, index), problem)
    return main, sidecars, path


def _without_preset_containers(
    template: PodSpec, main: Object, warnings: list[str]
) -> tuple[Object, Object]:
    """Returns the pod's fields, and `main` with the variables that were meant for the download."""
    kept = []
    for container in template.init_containers:
        fields = container.to_object()
        if reason := _PRESET_CONTAINERS.get(container.name):
            warnings.append(f"the init container {container.name} is left out: {reason}")
        else:
            kept.append(fields)
        if container.name == _STORAGE_INITIALIZER:
            sources = [*container.env_from, *main.get("envFrom", [])]
            main = with_default_env(main, fields.get("env", [])) | {"envFrom": sources}
    return template.to_object(PodFields) | {"initContainers": kept}, main


def _worker_spec(spec: LlmSpec, worker: PodSpec, warnings: list[str]) -> Object:
    """Returns a predictor's `workerSpec`."""
    own, leaders = (
        [item for item in _main_of(pod).env if item.name == ARGS_VARIABLE]
        for pod in (worker, spec.template)
    )
    if own and own != leaders:
        warnings.append(f"the workers' {ARGS_VARIABLE} is ignored: every rank has the template's")
    if (image := _main_of(worker).image) and image != _main_of(spec.template).image:
        warnings.append(f"the workers' image {image} is ignored: Headrace's own engine serves this")
    sizes = spec.parallelism
    return _worker_pod(worker) | {
        "tensorParallelSize": sizes.tensor,
        "pipelineParallelSize": sizes.pipeline,
    }


def _worker_pod(worker: PodSpec) -> Object:
    """Returns the workers' pod with `main` first, without what each rank has from the template."""
    pod, _ = _without_preset_containers(worker, {}, warnings=[])
    main = _main_of(worker)
    containers = [
        container.to_object()
        | {"env": [item.to_object() for item in container.env if item.name != ARGS_VARIABLE]}
        for container in (main, *(other for other in worker.containers if other is not main))
    ]
    containers[0].pop("image", None)
    return pod | {"containers": containers}


def _main_of(pod: PodSpec) -> Container:
    named = (container for container in pod.containers if container.name == MAIN_CONTAINER)
    return next(named, Container(name=MAIN_CONTAINER))


def _parse_predictor(
    metadata: Metadata,
    spec: LlmSpec,
    predictor: Object,
    main_path: FieldPath,
    local: bool,
    lookup: ObjectLookup,
    recorded: Mapping[str, str] | None,
) -> ServiceSpec:
    """Parses a predictor, and gives an error the path of the field that it was made from."""
    annotations = {n: v for n, v in metadata.annotations.items() if n not in FIELD_ANNOTATIONS}
    body = {
        "apiVersion": f"{KSERVE_GROUP}/v1beta1",
        "kind": "InferenceService",
        "metadata": metadata.to_object() | {"annotations": annotations},
        "spec": {"predictor": predictor},
    }
    try:
        return parse_inference_service(body, None, local, lookup, recorded, spec.model.name)
    except BadField as error:
        path, problem = error.path, _in_own_words(error.problem)
        match error.path:
            case ("spec", "predictor", "model", "storageUri"):
                path = ("spec", "storageInitializer", "enabled")
                problem = f"is false, and no volume is mounted at {MODELS_PATH}; mount the weights"
            case ("spec", "predictor", "model", "args" | "env" as field, *_):
                # Items have been added and split, so their positions no longer hold.
                path = (*main_path, field if _main_of(spec.template).args else "env")
            case ("spec", "predictor", "model", *rest):
                path = (*main_path, *rest)
            case ("spec", "predictor", "workerSpec", *rest):
                path = ("spec", "worker", *rest)
            case ("spec", "predictor", "autoScaling", *_):
                path, problem = ("spec", "scaling"), f"{error.path[-1]} {problem}"
            case ("spec", "predictor", "labels" | "annotations" as field, *rest):
                path = ("spec", field, *rest)
            case ("spec", "predictor", *rest):
                path = ("spec", "template", *rest)
        raise type(error)(path, problem) from None


def _refuse_unchecked_keys(spec: LlmSpec, service: ServiceSpec) -> None:
    """Refuses an open service that has a key anywhere but in its template."""
    unused = {"prefill": spec.prefill, "worker": spec.worker, "workload": spec.workload}
    for name, part in unused.items():
        if not service.key_sources and API_KEY_MENTION.search(repr(part)):
            problem = f"has an API key that nothing would check; remove it, {USE_A_SECRET_HINT}"
            raise BadField(("spec", name), problem)


def _to_store(
    metadata: Metadata,
    spec: LlmSpec,
    features: Features,
    containers: list[Object],
    service: ServiceSpec,
) -> Object:
    """Returns the manifest for a revision's record. It needs no config, and holds no API key."""
    fields = spec.to_object()
    fields.pop("workload", None)
    fields["template"] = _without_preset_containers(spec.template, {}, warnings=[])[0]
    fields["template"]["containers"] = containers
    if spec.prefill:
        fields["prefill"] = spec.prefill.model_dump(
            by_alias=True, exclude_unset=True, include={"replicas", "scaling"}
        )
    if spec.worker:
        fields["worker"] = _worker_pod(spec.worker) if features.is_gang else {}
    annotations = {
        name: value
        for name, value in metadata.annotations.items()
        if not name.startswith("kubectl.kubernetes.io/")
    }
    identity = {"name": metadata.name, "namespace": service.namespace, "annotations": annotations}
    manifest = {
        "apiVersion": f"{KSERVE_GROUP}/{VERSIONS[0]}",
        "kind": LLM_KIND,
        "metadata": identity,
        "spec": fields,
    }
    return without_api_keys(manifest, service.key_variables)


def _in_own_words(message: str) -> str:
    for theirs, ours in _OWN_WORDS.items():
        message = message.replace(theirs, ours)
    return message
