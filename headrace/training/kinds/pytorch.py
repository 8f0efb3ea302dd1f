"""PyTorchJob."""

from headrace.training.job import Job, Part, Rank, Role, RunTarget
from headrace.training.kinds import parts
from headrace.training.schema import ElasticPolicy, PyTorchJob
from headrace_core.errors import BadField
from headrace_core.kube.objects import Object

_ROLES = ("spec", "pytorchReplicaSpecs")
_PORT, _PORT_NAME = 23456, "pytorchjob-port"


def read_pytorch(manifest: PyTorchJob, place: RunTarget) -> Job:
    name, spec = manifest.metadata.name, manifest.spec
    warnings: list[str] = []
    given = spec.pytorch_replica_specs
    if given.master and given.master.replicas != 1:
        raise BadField((*_ROLES, "Master", "replicas"), "must be 1; more ranks go under Worker")
    roles = {"Master": given.master, "Worker": given.worker}
    replicas = {role: one for role, one in roles.items() if one and one.replicas}
    if not (size := sum(one.replicas for one in replicas.values())):
        raise BadField(_ROLES, "has no rank; add a Master or a Worker")

    ranks: list[Rank] = []
    for role, one in replicas.items():
        at = (*_ROLES, role, "template")
        template = parts.read_template(one.template, "pytorch", at, place, size)
        restart = parts.read_restart(one, "OnFailure", warnings)
        for index in range(one.replicas):
            part: Part = "peer" if ranks and given.master else "lead"
            own = Role(f"{role.lower()}-{index}", part, restart)
            ranks.append(Rank(own, f"{name}-{own.name}", template))
        if not ranks[-1].main.keys() & {"command", "args"}:
            warnings.append(
                f"the {role} has no command, so it runs its image's own; unless that starts the "
                "training, the other ranks wait for it in vain"
            )

    elastic = spec.elastic_policy
    processes = spec.nproc_per_node or str((elastic and elastic.n_proc_per_node) or "auto")
    parts.check_processes(processes, ("spec", "nprocPerNode"))
    address, port = place.address(ranks[0].hostname, name), place.port(_port(ranks[0].main))
    shared = {
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), address),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), port),
        "WORLD_SIZE": size * (int(processes) if processes.isdigit() else 1),
        "PET_NNODES": size,
        "PET_NPROC_PER_NODE": processes,
    }
    if elastic:
        shared |= _elastic(elastic, address, place.port(elastic.rdzv_port or port), size)
        warnings.append(f"elasticPolicy does not resize the job: it is a gang of {size}")
    for number, rank in enumerate(ranks):
        own_env = shared | {"RANK": number, "PET_NODE_RANK": number}
        ranks[number] = rank._replace(template=parts.with_env(rank.template, own_env))
    policy = parts.read_policy(spec.run_policy, warnings)
    return Job(
        name,
        place.namespace,
        manifest.kind,
        tuple(ranks),
        policy,
        suspended=spec.run_policy.suspend,
        warnings=tuple(warnings),
    )


def _port(main: Object) -> int:
    named = (p.get("containerPort") for p in main.get("ports", []) if p.get("name") == _PORT_NAME)
    return next((port for port in named if isinstance(port, int)), _PORT)


def _elastic(elastic: ElasticPolicy, address: str, port: int, size: int) -> dict[str, object]:
    low, high = elastic.min_replicas or size, elastic.max_replicas or size
    if not low <= size <= high:
        problem = f"allows {low} to {high} ranks, and the job has {size}"
        raise BadField(("spec", "elasticPolicy"), problem)
    settings = [f"{item.get('key')}={item.get('value')}" for item in elastic.rdzv_conf]
    values = {
        "PET_NNODES": f"{low}:{high}",
        "PET_RDZV_BACKEND": elastic.rdzv_backend,
        "PET_RDZV_ENDPOINT": f"{elastic.rdzv_host or address}:{port}",
        "PET_RDZV_ID": elastic.rdzv_id,
        "PET_RDZV_CONF": ",".join(settings) or None,
        "PET_MAX_RESTARTS": elastic.max_restarts,
        "PET_STANDALONE": 1 if elastic.standalone else None,
    }
    return {name: value for name, value in values.items() if value is not None}
