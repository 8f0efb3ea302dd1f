"""Reads a TrainJob that names one of the three built-in runtimes."""

import math
import secrets
from collections.abc import Iterator

from headrace.training.job import Job, JobPolicy, Rank, Role, RunTarget
from headrace.training.kinds import common
from headrace.training.schema import PodSpec, PodTemplate, TrainJob, TrainSpec
from headrace_core.errors import BadField, FieldPath, closest
from headrace_core.kube.objects import Object
from manifests.accelerators import (
    count_accelerators,
    requested_resources,
    tpu_hosts,
    validate_resources,
)
from manifests.parse.merge import merge, with_default_env, with_main_container

TORCH, JAX, RAY = RUNTIMES = ("torch-distributed", "jax-distributed", "ray")
_TRAINER = ("spec", "trainer")
_NODE = "node"
_TORCH_IMAGE = "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime"  # that of Kubeflow's runtime
_PORT, _RAY_PORT = 29500, 6379
_FOLDER = "/etc/headrace/job"


def read_trainjob(manifest: TrainJob, target: RunTarget) -> Job:
    """Returns a job whose ranks have the variables that torchrun, JAX or Ray read."""
    name, spec, trainer = manifest.metadata.name, manifest.spec, manifest.spec.trainer
    runtime = _read_runtime(spec.runtime_ref.name)
    if spec.initializer:
        fix = "fetch the data in the command, or in an init container under runtimePatches"
        raise BadField(("spec", "initializer"), f"is not supported; {fix}")
    template, selector_at = _read_template(spec, runtime, target)
    pod, main = template["spec"], template["spec"]["containers"][0]
    size = trainer.num_nodes or tpu_hosts(main, pod.get("nodeSelector", {}), selector_at) or 1
    common.require_full_tpu_slice(main, pod, selector_at, size)

    warnings = []
    if not main.keys() & {"command", "args"}:
        warnings.append("the trainer has no command, so it runs its image's own")
    if trainer.num_proc_per_node and runtime != TORCH:
        warnings.append(f"numProcPerNode is ignored: only {TORCH} starts processes by it")
    address = target.address(f"{name}-{_NODE}-0-0", name)
    ranks = []
    for number in range(size):
        role = Role(f"{_NODE}-{number}", "lead", "Never")
        if runtime == RAY:
            role = (
                Role(f"worker-{number - 1}", "helper", "Never")
                if number
                else role._replace(name="head")
            )
            rank_template = _on_ray(
                template, name, f"{address}:{target.port(_RAY_PORT)}", size, number
            )
        elif runtime == JAX:
            coordinator = f"{address}:{target.port(_PORT)}"
            env = {"JAX_NUM_PROCESSES": size, "JAX_PROCESS_ID": number}
            rank_template = common.with_env(
                template, env | {"JAX_COORDINATOR_ADDRESS": coordinator}
            )
        else:
            master = {"PET_MASTER_ADDR": address, "PET_MASTER_PORT": target.port(_PORT)}
            env = {"PET_NNODES": size, "PET_NODE_RANK": number}
            processes = {"PET_NPROC_PER_NODE": _processes(trainer.num_proc_per_node, main)}
            rank_template = common.with_env(template, env | master | processes)
        ranks.append(Rank(role, f"{name}-{_NODE}-0-{number}", rank_template))
    return Job(
        name,
        target.namespace,
        manifest.kind,
        tuple(ranks),
        JobPolicy(deadline_s=spec.active_deadline_seconds, clean="Running"),
        _ray_objects(name) if runtime == RAY else (),
        suspended=spec.suspend,
        warnings=tuple(warnings),
    )


def _read_runtime(name: str) -> str:
    if (name := RAY if name == "ray-distributed" else name) in RUNTIMES:
        return name
    suggestion = closest(name, RUNTIMES)
    fix = f"did you mean {suggestion}?" if suggestion else f"use one of {', '.join(RUNTIMES)}"
    raise BadField(("spec", "runtimeRef", "name"), f"there is no runtime {name!r}; {fix}")


def _read_template(spec: TrainSpec, runtime: str, target: RunTarget) -> tuple[Object, FieldPath]:
    """Returns the merged pod template, and the field to name if its node selector is wrong."""
    metadata = {"labels": spec.labels, "annotations": spec.annotations}
    template: Object = {"metadata": metadata, "spec": {}}
    main: Object = {"name": _NODE} | ({"image": _TORCH_IMAGE} if runtime == TORCH else {})
    selector_at: FieldPath = (*_TRAINER, "resourcesPerNode")
    for at, targets, patch in _patches(spec):
        if unknown := [job_name for job_name in targets if job_name != _NODE]:
            raise BadField(
                at, f"there is no job {unknown[0]!r} in this runtime; its one is {_NODE}"
            )
        pod = patch.spec.to_object()
        containers = pod.pop("containers", [])
        for container in containers:
            main = merge(main, container) if container.get("name") == _NODE else main
        pod["containers"] = [c for c in containers if c.get("name") != _NODE]
        pod_metadata = {"labels": patch.metadata.labels, "annotations": patch.metadata.annotations}
        template = merge(template, {"metadata": pod_metadata, "spec": pod})
        selector_at = at if patch.spec.node_selector else selector_at
    trainer = spec.trainer.to_object()
    main = merge(main, {k: trainer[k] for k in ("image", "command", "args", "env") if k in trainer})
    main = merge(main, {"resources": trainer.get("resourcesPerNode", {})})
    validate_resources(main["resources"], (*_TRAINER, "resourcesPerNode"))
    if not main.get("image") and not target.local:
        raise BadField(
            (*_TRAINER, "image"), f"is missing; add one that holds {runtime.split('-')[0]}"
        )
    if runtime == RAY and not main.get("command"):
        raise BadField((*_TRAINER, "command"), "is missing; add the program for the head to run")
    main = {field: value for field, value in main.items() if value != []}
    template["spec"]["containers"] = [main, *template["spec"].get("containers", [])]
    return template, selector_at


def _patches(spec: TrainSpec) -> Iterator[tuple[FieldPath, list[str], PodTemplate]]:
    """Yields the overrides of every TrainJob version, each with its field and its target jobs."""
    for index, old in enumerate(spec.pod_spec_overrides):
        patch = PodTemplate.model_validate({"spec": old.to_object(PodSpec)})
        yield ("spec", "podSpecOverrides", index), [job.name for job in old.target_jobs], patch
    for index, new in enumerate(spec.pod_template_overrides):
        yield ("spec", "podTemplateOverrides", index), [job.name for job in new.target_jobs], new
    for index, entry in enumerate(spec.runtime_patches):
        for job in entry.training_runtime_spec.template.spec.replicated_jobs:
            if job.template.spec:
                yield ("spec", "runtimePatches", index), [job.name], job.template.spec.template


def _processes(written: str | None, main: Object) -> str:
    """Returns torchrun's processes per node.

    Without GPUs, torchrun's own `auto` would count the node's cores, not the pod's.
    """
    count = common.validate_process_count(written or "auto", (*_TRAINER, "numProcPerNode"))
    if count == "cpu" or (count == "auto" and not count_accelerators(main)):
        return str(max(1, math.floor(requested_resources(main).get("cpu", 1))))
    return count


def _ray_objects(name: str) -> tuple[Object, ...]:
    key = common.secret_object(f"{name}-key", {"key": secrets.token_hex()})
    return common.files_config_map(name, common.script("ray_rank.py")), key


def _on_ray(template: Object, name: str, head: str, size: int, number: int) -> Object:
    """Returns a template that runs one Ray node. The head, rank 0, runs the user's command."""
    pod = template["spec"]
    own_ip = {"name": "HEADRACE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    key = {"secretKeyRef": {"name": f"{name}-key", "key": "key"}}
    token = {"name": "RAY_AUTH_TOKEN", "valueFrom": key}
    main = with_default_env(pod["containers"][0], [own_ip, token])
    cpus = math.ceil(requested_resources(main).get("cpu", 0))
    args = [*main["command"], *main.get("args", [])] if number == 0 else []
    main |= {"command": ["python3", f"{_FOLDER}/ray_rank.py", str(size), str(cpus)], "args": args}
    template = common.with_files(template | {"spec": with_main_container(pod, main)}, name, _FOLDER)
    return common.with_env(
        template, {"RAY_ADDRESS": head, "RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": 0}
    )
