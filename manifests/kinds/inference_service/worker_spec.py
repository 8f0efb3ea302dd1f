"""Reads `workerSpec`, or a TPU slice, into the size of a gang and the one pod of all its ranks."""

import re

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from headrace_core.units import parse_quantity
from manifests.accelerators import check_resources, count_accelerators, tpu_hosts
from manifests.kinds.inference_service.key_sources import KEY_MENTION, USE_A_SECRET
from manifests.kinds.inference_service.schema import (
    MAX_RANKS,
    Container,
    ModelSpec,
    Pod,
    Predictor,
    WorkerSpec,
)
from manifests.kinds.inference_service.validate import validate_as
from manifests.parse.flags import flag_value, split_flags
from manifests.parse.merge import merge
from manifests.spec import Parallelism

_PREDICTOR: FieldPath = ("spec", "predictor")
_AT = (*_PREDICTOR, "workerSpec")
_WORKER_CONTAINER = "worker-container"
_SIZE_FLAGS = {
    "tensorParallelSize": ("tensor-parallel-size", "tp"),
    "pipelineParallelSize": ("pipeline-parallel-size", "pp"),
}
_GANG_FLAGS = ("nnodes", "n", "node-rank", "r", "master-addr", "headless")


def read_workers(
    predictor: Predictor, model: ModelSpec, at: FieldPath, warnings: list[str]
) -> tuple[Predictor, ModelSpec, Parallelism | None]:
    """The predictor and its model as every rank runs them."""
    workers = WorkerSpec()
    if predictor.worker_spec is not None:
        if KEY_MENTION.search(repr(predictor.worker_spec)):
            raise BadField(_AT, f"must hold no API key; remove it, {USE_A_SECRET}")
        workers = validate_as(WorkerSpec, predictor.worker_spec, _AT)
        predictor, model = _one_pod(predictor, model, workers, warnings)
    hosts = tpu_hosts(model.written(), predictor.node_selector, (*_PREDICTOR, "nodeSelector"))
    if predictor.worker_spec is None and (hosts or 1) == 1:
        return predictor, model, None

    tensor, pipeline = (_size(name, workers, model, at) for name in _SIZE_FLAGS)
    gpus = count_accelerators(model.written())
    if hosts:
        pipeline = pipeline or 1
        tensor = tensor or max(1, hosts * gpus // pipeline)
        if tensor * pipeline != hosts * gpus:
            problem = f"the two sizes must multiply to the slice's {hosts * gpus} chips"
            raise BadField(_AT, f"{problem}, not to {tensor * pipeline}")
    tensor = tensor or gpus or 1
    pipeline = pipeline or (1 if tensor > gpus > 0 else 2)
    if not gpus and "nvidia.com/gpu" not in model.resources.limits | model.resources.requests:
        fields = merge(model.written(), {"resources": {"limits": {"nvidia.com/gpu": tensor}}})
        model, gpus = ModelSpec.model_validate(fields), tensor
    pods, left_over = divmod(tensor * pipeline, gpus or tensor)
    if left_over:
        raise BadField(
            _AT,
            f"the two sizes multiply to {tensor * pipeline} GPU(s), which pods of {gpus} do not "
            "add up to; change a size, or the GPUs of a pod",
        )
    if pods > MAX_RANKS:
        raise BadField(_AT, f"makes a replica of {pods} pods, and the limit is {MAX_RANKS}")
    _screen_flags(model, at)
    if pods == 1:
        warnings.append(f"workerSpec fits in one pod of {gpus or 'no'} GPU(s), so a replica is one")
    return predictor, model, Parallelism(pods, tensor, pipeline)


def without_sizes(args: list[str]) -> tuple[str, ...]:
    names = {name for spellings in _SIZE_FLAGS.values() for name in spellings}
    return tuple(
        item for flag in split_flags(args) if flag.name not in names for item in flag.written
    )


def _size(field: str, workers: WorkerSpec, model: ModelSpec, at: FieldPath) -> int | None:
    written: int | None = workers.written().get(field)
    flag, variable = _SIZE_FLAGS[field][0], _SIZE_FLAGS[field][0].upper().replace("-", "_")
    given = flag_value(model.args, *_SIZE_FLAGS[field])
    if given is None or given == f"$({variable})":  # KServe sets these variables from workerSpec
        return written
    if not re.fullmatch("[1-9][0-9]{0,8}", given) or int(given) != (written or int(given)):
        raise BadField((*at, "args"), f"--{flag} is {given}; remove it, and set workerSpec.{field}")
    return int(given)


def _screen_flags(model: ModelSpec, at: FieldPath) -> None:
    for flag in split_flags(model.args):
        value, path = "".join(flag.values), (*at, "args", flag.index)
        if flag.name in _GANG_FLAGS:
            raise BadField(path, f"--{flag.name} is set for each rank by Headrace; remove it")
        if flag.name == "distributed-executor-backend" and value != "mp":
            raise BadField(path, "a gang runs on vLLM's own multi-node mode, mp; remove the flag")
        if flag.name in ("data-parallel-size", "dp") and value != "1":
            raise BadField(path, "a gang is one copy of the model; use minReplicas for more")


def _one_pod(
    predictor: Predictor, model: ModelSpec, workers: WorkerSpec, warnings: list[str]
) -> tuple[Predictor, ModelSpec]:
    containers = workers.containers
    index = next((i for i, c in enumerate(containers) if c.name == _WORKER_CONTAINER), 0)
    worker = containers[index].written() if containers else {}
    at = (*_AT, "containers", index)
    check_resources(worker.get("resources", {}), (*at, "resources"))
    if own := [name for name in ("command", "args") if worker.pop(name, None)]:
        warnings.append(f"the workers' {own[0]} is ignored: every rank runs the predictor's vLLM")
    if len(containers) > 1:
        warnings.append("the workers' sidecars are ignored: every rank gets the predictor's")
    head = model.written(Container)
    if len({count_accelerators(worker), count_accelerators(head)} - {0}) > 1:
        problem = "must have as many GPUs as the predictor: vLLM gives every node the same share"
        raise BadField((*at, "resources"), problem)
    resources = _larger(worker.pop("resources", {}), head.pop("resources", {}))
    worker.pop("name", None)
    for theirs, ours in ((workers.written(Pod), predictor.written(Pod)), (worker, head)):
        merged = merge(theirs, ours)
        warnings += [
            f"the workers' {name} gives way to the predictor's: all ranks run the same pod"
            for name, value in merge(merged, theirs).items()
            if value != merged[name]
        ]
    return (
        Predictor.model_validate(merge(workers.written(Pod), predictor.written())),
        ModelSpec.model_validate(merge(worker, model.written()) | {"resources": resources}),
    )


def _larger(one: Object, other: Object) -> Object:
    merged = merge(one, other)
    for kind in merged.keys() & {"limits", "requests"}:
        # Where only a limit is written, Kubernetes requests as much.
        both = [side.get("limits", {}) | side.get(kind, {}) for side in (one, other)]
        if kind == "limits":
            both += [side.get("requests", {}) for side in (one, other)]
        merged[kind] = {
            name: max((side[name] for side in both if name in side), key=parse_quantity)
            for name in merged[kind]
        }
    return merged
