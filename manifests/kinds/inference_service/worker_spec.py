"""Works out how many pods a replica spans, from `workerSpec` or from a TPU slice.

KServe gives the head and the workers different pods. Here all ranks of a gang run the same one,
so the workers' pod is merged into the predictor's.
"""

import re

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from headrace_core.units import parse_quantity
from manifests.accelerators import NVIDIA_GPU, count_accelerators, tpu_hosts, validate_resources
from manifests.kinds.inference_service.api_key_sources import USE_A_SECRET_HINT
from manifests.kinds.inference_service.schema import (
    PREDICTOR_PATH,
    ModelSpec,
    Predictor,
    WorkerSpec,
)
from manifests.kinds.inference_service.server_inputs import ServerInputs
from manifests.parse.command_line import flag_value, split_flags, without_flags
from manifests.parse.merge import merge
from manifests.parse.schema import MAX_RANKS, Container, PodFields
from manifests.parse.validation import API_KEY_MENTION, validate_as
from manifests.spec import Parallelism

_WORKER_SPEC_PATH: FieldPath = (*PREDICTOR_PATH, "workerSpec")
_WORKER_CONTAINER = "worker-container"
# The long and the short flag of vLLM's for each size in `workerSpec`.
_SIZE_FLAGS = {
    "tensorParallelSize": ("tensor-parallel-size", "tp"),
    "pipelineParallelSize": ("pipeline-parallel-size", "pp"),
}
_PER_RANK_FLAGS = ("nnodes", "n", "node-rank", "r", "master-addr", "headless")


def read_parallelism(
    predictor: Predictor,
    model: ModelSpec,
    inputs: ServerInputs,
    claimed_gpus: int,
    model_path: FieldPath,
    warnings: list[str],
) -> tuple[Predictor, ModelSpec, Parallelism | None]:
    """Returns the predictor and the model as every rank runs them, and the gang's sizes.

    The sizes are None without `workerSpec` or a TPU slice of several hosts. Raises `BadField`.
    """
    workers = _read_workers(predictor)
    if predictor.worker_spec is not None:
        predictor, model = _merge_worker_pod(predictor, model, workers, warnings)
    hosts = tpu_hosts(model.to_object(), predictor.node_selector, (*PREDICTOR_PATH, "nodeSelector"))
    if predictor.worker_spec is None and hosts in (None, 1):
        return predictor, model, None

    tensor = _read_size("tensorParallelSize", workers, model, inputs, model_path)
    pipeline = _read_size("pipelineParallelSize", workers, model, inputs, model_path)
    gpus_per_pod = count_accelerators(model.to_object()) or claimed_gpus
    if hosts:
        tensor, pipeline = _sizes_for_tpu_slice(tensor, pipeline, chips=hosts * gpus_per_pod)
    else:
        tensor, pipeline = _sizes_for_gpus(tensor, pipeline, gpus_per_pod)
    # Without a GPU count, a pod holds one pipeline stage. A stated count of 0 means the CPU.
    if not gpus_per_pod and NVIDIA_GPU not in model.resources.limits | model.resources.requests:
        gpus_per_pod = tensor
        fields = merge(model.to_object(), {"resources": {"limits": {NVIDIA_GPU: gpus_per_pod}}})
        model = ModelSpec.model_validate(fields)

    pods, remainder = divmod(tensor * pipeline, gpus_per_pod or tensor)
    if remainder:
        raise BadField(
            _WORKER_SPEC_PATH,
            f"the two sizes multiply to {tensor * pipeline} GPU(s), which pods of {gpus_per_pod} "
            "do not add up to; change a size, or the GPUs of a pod",
        )
    if pods > MAX_RANKS:
        problem = f"makes a replica of {pods} pods, and the limit is {MAX_RANKS}"
        raise BadField(_WORKER_SPEC_PATH, problem)
    _refuse_conflicting_flags(model, model_path)
    if pods == 1:
        warnings.append(
            f"workerSpec fits in one pod of {gpus_per_pod or 'no'} GPU(s), so a replica is one"
        )
    return predictor, model, Parallelism(pods=pods, tensor=tensor, pipeline=pipeline)


def without_parallel_sizes(args: list[str]) -> list[str]:
    """Removes the flags for the parallel sizes, which a gang's pod gets from `Parallelism`."""
    return without_flags(args, *(name for names in _SIZE_FLAGS.values() for name in names))


def as_each_rank_runs(predictor: Predictor, model: ModelSpec) -> tuple[Predictor, ModelSpec]:
    """Returns the predictor and the model with what `workerSpec` adds. Raises `BadField`."""
    if predictor.worker_spec is None:
        return predictor, model
    return _merge_worker_pod(predictor, model, _read_workers(predictor), warnings=[])


def _read_workers(predictor: Predictor) -> WorkerSpec:
    if API_KEY_MENTION.search(repr(predictor.worker_spec)):
        raise BadField(_WORKER_SPEC_PATH, f"must hold no API key; remove it, {USE_A_SECRET_HINT}")
    return validate_as(WorkerSpec, predictor.worker_spec or {}, _WORKER_SPEC_PATH)


def _read_size(
    field: str, workers: WorkerSpec, model: ModelSpec, inputs: ServerInputs, path: FieldPath
) -> int | None:
    """Returns one parallel size, from `workerSpec` or from vLLM's flag. The two must agree."""
    field_size: int | None = workers.to_object().get(field)
    flag, short_flag = _SIZE_FLAGS[field]
    flag_size = flag_value(model.args, flag, short_flag)
    variable = flag.upper().replace("-", "_")  # KServe sets this one from `workerSpec`
    if flag_size is None or flag_size == f"$({variable})":
        return field_size
    flag_size = inputs.resolve(flag_size, (*path, "args"))
    if not re.fullmatch("[1-9][0-9]{0,8}", flag_size) or field_size not in (None, int(flag_size)):
        problem = f"--{flag} is {flag_size}; remove it, and set workerSpec.{field}"
        raise BadField((*path, "args"), problem)
    return int(flag_size)


def _sizes_for_tpu_slice(tensor: int | None, pipeline: int | None, chips: int) -> tuple[int, int]:
    """Fills in the sizes that are missing, so that the replica uses every chip of the slice."""
    pipeline = pipeline or 1
    tensor = tensor or max(1, chips // pipeline)
    if tensor * pipeline != chips:
        raise BadField(
            _WORKER_SPEC_PATH,
            f"the two sizes must multiply to the slice's {chips} chips, not to {tensor * pipeline}",
        )
    return tensor, pipeline


def _sizes_for_gpus(tensor: int | None, pipeline: int | None, gpus_per_pod: int) -> tuple[int, int]:
    """Fills in the sizes that are missing, so that the replica spans at least two pods."""
    tensor = tensor or gpus_per_pod or 1
    if pipeline:
        return tensor, pipeline
    tensor_spans_pods = gpus_per_pod > 0 and tensor > gpus_per_pod
    return tensor, 1 if tensor_spans_pods else 2


def _refuse_conflicting_flags(model: ModelSpec, model_path: FieldPath) -> None:
    """Refuses the flags of vLLM's that contradict how Headrace runs a gang."""
    for flag in split_flags(model.args):
        value, path = "".join(flag.values), (*model_path, "args", flag.index)
        if flag.name in _PER_RANK_FLAGS:
            raise BadField(path, f"--{flag.name} is set for each rank by Headrace; remove it")
        if flag.name == "distributed-executor-backend" and value != "mp":
            raise BadField(path, "a gang runs on vLLM's own multi-node mode, mp; remove the flag")
        if flag.name in ("data-parallel-size", "dp") and value != "1":
            raise BadField(path, "a gang is one copy of the model; use minReplicas for more")


def _merge_worker_pod(
    predictor: Predictor, model: ModelSpec, workers: WorkerSpec, warnings: list[str]
) -> tuple[Predictor, ModelSpec]:
    """Adds the workers' pod and container to the predictor's, which wins where they differ."""
    containers = workers.containers
    names = [container.name for container in containers]
    index = names.index(_WORKER_CONTAINER) if _WORKER_CONTAINER in names else 0
    worker = containers[index].to_object() if containers else {}
    resources_path = (*_WORKER_SPEC_PATH, "containers", index, "resources")
    validate_resources(worker.get("resources", {}), resources_path)
    command, args = worker.pop("command", None), worker.pop("args", None)
    if command or args:
        field = "command" if command else "args"
        warnings.append(f"the workers' {field} is ignored: every rank runs the predictor's vLLM")
    if len(containers) > 1:
        warnings.append("the workers' sidecars are ignored: every rank gets the predictor's")

    head = model.to_object(Container)
    worker_gpus, head_gpus = count_accelerators(worker), count_accelerators(head)
    if worker_gpus and head_gpus and worker_gpus != head_gpus:
        problem = "must have as many GPUs as the predictor: vLLM gives every node the same share"
        raise BadField(resources_path, problem)
    resources = _max_resources(worker.pop("resources", {}), head.pop("resources", {}))
    worker.pop("name", None)
    worker_pod = workers.to_object(PodFields)
    _warn_of_overridden_fields(worker_pod, predictor.to_object(PodFields), warnings)
    _warn_of_overridden_fields(worker, head, warnings)
    return (
        Predictor.model_validate(merge(worker_pod, predictor.to_object())),
        ModelSpec.model_validate(merge(worker, model.to_object()) | {"resources": resources}),
    )


def _warn_of_overridden_fields(worker: Object, head: Object, warnings: list[str]) -> None:
    """Warns of each field that would be different if the workers won the merge."""
    head_wins = merge(worker, head)
    worker_wins = merge(head_wins, worker)
    warnings += [
        f"the workers' {name} is overridden by the predictor's: all ranks run the same pod"
        for name, value in worker_wins.items()
        if value != head_wins[name]
    ]


def _max_resources(worker: Object, head: Object) -> Object:
    """Returns `resources` that are enough for both containers: the larger of each quantity."""
    merged = merge(worker, head)
    for section in merged.keys() & {"limits", "requests"}:
        # Where only a limit is written, Kubernetes requests as much.
        candidates = [side.get("limits", {}) | side.get(section, {}) for side in (worker, head)]
        if section == "limits":  # one side's limit must not be below the other's request
            candidates += [side.get("requests", {}) for side in (worker, head)]
        merged[section] = {
            name: max((side[name] for side in candidates if name in side), key=parse_quantity)
            for name in merged[section]
        }
    return merged
