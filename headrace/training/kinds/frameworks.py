"""Gives a TrainJob's ranks what torchrun, JAX, XGBoost or Ray need to find each other."""

import math
import secrets
from typing import NamedTuple

from headrace.training.job import RunTarget
from headrace.training.kinds import common
from headrace.training.runtimes.read import ML_POLICY, Runtime
from headrace_core.errors import BadField
from headrace_core.kube.objects import Object
from manifests.accelerators import count_accelerators, requested_resources
from manifests.parse.merge import env_items, with_default_env, with_main_container

_PORT, _RAY_PORT = 29500, 6379
_FOLDER = "/etc/headrace/job"


class Gang(NamedTuple):
    """What all the ranks of a TrainJob are told."""

    job: str
    size: int
    first_address: str
    processes: str  # for each node, as torchrun's `--nproc-per-node` takes it
    target: RunTarget


def with_framework(template: Object, runtime: Runtime, gang: Gang, number: int) -> Object:
    """Returns the template of one rank, set up for the runtime's framework."""
    main, port = template["spec"]["containers"][0], gang.target.port(_PORT)
    env: dict[str, object] = {}
    if runtime.framework == "ray":
        return _on_ray(template, gang, number)
    if runtime.framework == "torch":
        env = {"PET_NNODES": gang.size, "PET_NODE_RANK": number}
        env |= {"PET_MASTER_ADDR": gang.first_address, "PET_MASTER_PORT": port}
        env["PET_NPROC_PER_NODE"] = _torch_processes(gang.processes, main)
        template = _with_injected_env(template, runtime, env)
    elif runtime.framework == "jax":
        env = {"JAX_NUM_PROCESSES": gang.size, "JAX_PROCESS_ID": number}
        env["JAX_COORDINATOR_ADDRESS"] = f"{gang.first_address}:{port}"
    elif runtime.framework == "xgboost":
        env = {"DMLC_TRACKER_URI": gang.first_address, "DMLC_TRACKER_PORT": port}
        workers = gang.size * max(1, count_accelerators(main))
        env |= {"DMLC_TASK_ID": number, "DMLC_NUM_WORKER": workers}
    return common.with_env(template, env)


def _torch_processes(count: str, main: Object) -> str:
    """Returns torchrun's processes per node.

    Without GPUs, torchrun's own `auto` would count the node's cores, not the pod's.
    """
    if count == "cpu" or (count == "auto" and not count_accelerators(main)):
        return str(max(1, math.floor(requested_resources(main).get("cpu", 1))))
    return count


def _with_injected_env(template: Object, runtime: Runtime, env: dict[str, object]) -> Object:
    """Gives torchrun's variables to the containers that the runtime's `envInjection` names."""
    assert runtime.ml_policy.torch
    targets = runtime.ml_policy.torch.env_injection.targets
    names = {name for target in targets for name in target.container_names}
    pod = template["spec"]
    fields = [field for field in ("initContainers", "containers") if field in pod]
    if unknown := names - {c.get("name") for field in fields for c in pod[field]}:
        with runtime.entry.locating_errors():
            problem = f"the pod has no container {min(unknown)!r}; remove it here, or add it"
            raise BadField((*ML_POLICY, "torch", "envInjection"), problem)
    lists = {
        field: [
            with_default_env(c, env_items(env)) if c.get("name") in names else c for c in pod[field]
        ]
        for field in fields
    }
    return template | {"spec": pod | lists}


def ray_objects(name: str) -> tuple[Object, ...]:
    """Returns the script that starts Ray on a rank, and the job's own token."""
    key = common.secret_object(f"{name}-key", {"key": secrets.token_hex()})
    return common.files_config_map(name, common.script("ray_rank.py")), key


def _on_ray(template: Object, gang: Gang, number: int) -> Object:
    """Returns a template that runs one Ray node. The head, rank 0, runs the user's command."""
    pod = template["spec"]
    own_ip = {"name": "HEADRACE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    key = {"secretKeyRef": {"name": f"{gang.job}-key", "key": "key"}}
    token = {"name": "RAY_AUTH_TOKEN", "valueFrom": key}
    main = with_default_env(pod["containers"][0], [own_ip, token])
    cpus = math.ceil(requested_resources(main).get("cpu", 0))
    args = [*main["command"], *main.get("args", [])] if number == 0 else []
    command = ["python3", f"{_FOLDER}/ray_rank.py", str(gang.size), str(cpus)]
    pod = with_main_container(pod, main | {"command": command, "args": args})
    template = common.with_files(template | {"spec": pod}, gang.job, _FOLDER)
    head = f"{gang.first_address}:{gang.target.port(_RAY_PORT)}"
    return common.with_env(
        template, {"RAY_ADDRESS": head, "RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": 0}
    )
