"""MPIJob: v1, whose images need no ssh, and v2beta1, whose workers run sshd."""

import secrets
from dataclasses import replace

from headrace.training.job import Job, Rank, Role, RunTarget
from headrace.training.kinds import parts
from headrace.training.schema import MpiJob, MpiSpec
from headrace_core.errors import BadField
from headrace_core.kube.objects import Object
from manifests.accelerators import TPU, count_accelerators

_ROLES = ("spec", "mpiReplicaSpecs")
_FOLDER = "/etc/mpi"
_HOSTFILE, _AGENT, _SHELL = f"{_FOLDER}/hostfile", f"{_FOLDER}/kubexec.sh", f"{_FOLDER}/rsh.py"
_KEY_FOLDER = "/etc/mpi-key"
# A worker's host key is whatever its image holds, so there is none to check it against.
_SSH_OPTIONS = "-o ConnectionAttempts=60 -o StrictHostKeyChecking=no"
_AWAIT_NAMES = 'for host; do until getent hosts "$host"; do sleep 1; done; done'
SSHD = ["/usr/sbin/sshd", "-De", "-o", "StrictModes=no"]  # a Secret's folder is open to all


def read_mpi(manifest: MpiJob, place: RunTarget) -> Job:
    name, spec = manifest.metadata.name, manifest.spec
    over_ssh = manifest.api_version.endswith("v2beta1")
    warnings: list[str] = []
    launcher, workers = _read_ranks(manifest, place, over_ssh, warnings)
    takes_part = spec.run_launcher_as_worker or (not over_ssh and count_accelerators(launcher.main))
    hosts = [rank.hostname for rank in [launcher] * bool(takes_part or not workers) + workers]
    slots = spec.slots_per_worker
    env = _mpi_variables(spec)
    objects: list[Object] = []
    files: dict[str, str] = {}

    if place.local:
        hosts, slots = ["localhost"], slots * len(hosts)
        launcher, workers = _as_one_process(launcher, workers), []
        env["OMPI_MCA_hwloc_base_binding_policy"] = "none"  # there may be fewer cores than slots
    elif over_ssh:
        hosts = [f"{host}.{name}.{place.namespace}.svc" for host in hosts]
        launcher, workers = _over_ssh(name, spec, launcher, workers, hosts)
        objects.append(parts.secret_object(f"{name}-ssh", _ssh_keys()))
        env["OMPI_MCA_orte_keep_fqdn_hostnames"] = "true"
        options = ("OMPI_MCA_plm_rsh_args", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")
        env |= dict.fromkeys((*options, "HYDRA_LAUNCH_EXTRA_ARGS"), _SSH_OPTIONS)
    else:
        launcher, workers = _over_our_shell(name, launcher, workers)
        objects.append(parts.secret_object(f"{name}-key", {"key": secrets.token_hex()}))
        files = {"kubexec.sh": f'#!/bin/sh\nexec python3 {_SHELL} "$@"\n'} | parts.script("rsh.py")
        env |= dict.fromkeys(("OMPI_MCA_plm_rsh_agent", "I_MPI_HYDRA_BOOTSTRAP_EXEC"), _AGENT)
        env["I_MPI_HYDRA_BOOTSTRAP"] = "rsh"
    if not place.local and not count_accelerators(launcher.main):
        env["NVIDIA_VISIBLE_DEVICES"] = ""  # a CUDA image would otherwise see all of its node's

    line = "{} slots={}\n" if spec.mpi_implementation == "OpenMPI" else "{}:{}\n"
    files["hostfile"] = "".join(line.format(host, slots) for host in hosts)
    files["discover_hosts.sh"] = "#!/bin/sh\n" + "".join(f"echo {h}:{slots}\n" for h in hosts)
    launcher = launcher._replace(template=parts.with_env(launcher.template, env))
    ranks = (
        r._replace(template=parts.with_files(r.template, name, _FOLDER))
        for r in [launcher, *workers]
    )
    clean = spec.run_policy.clean_pod_policy or spec.clean_pod_policy or "None"
    policy = replace(parts.read_policy(spec.run_policy, warnings), clean=clean)
    if workers and policy.clean == "None":
        warnings.append(
            "cleanPodPolicy is None, so the workers keep their GPUs after a success, until the job "
            "is deleted; set runPolicy.cleanPodPolicy to Running"
        )
    return Job(
        name,
        place.namespace,
        manifest.kind,
        tuple(ranks),
        policy,
        (parts.files_object(name, files), *objects),
        suspended=spec.run_policy.suspend,
        warnings=tuple(warnings),
    )


def _read_ranks(
    manifest: MpiJob, place: RunTarget, over_ssh: bool, warnings: list[str]
) -> tuple[Rank, list[Rank]]:
    name, given = manifest.metadata.name, manifest.spec.mpi_replica_specs
    if f"'{TPU}'" in repr(given.written()):
        raise BadField(_ROLES, "an MPIJob cannot run on TPUs; use a TrainJob")
    if given.launcher.replicas != 1:
        raise BadField((*_ROLES, "Launcher", "replicas"), "must be 1")
    size, main = 1 + (given.worker.replicas if given.worker else 0), manifest.spec.main_container
    at = (*_ROLES, "Launcher", "template")
    template = parts.read_template(given.launcher.template, main or "mpi", at, place, size)
    restart = parts.read_restart(given.launcher, "OnFailure" if over_ssh else "Never", warnings)
    launcher = Rank(Role("launcher", "lead", restart), f"{name}-launcher", template)
    if not launcher.main.keys() & {"command", "args"}:
        warnings.append("the Launcher has no command, so its image's own must run mpirun")
    if not given.worker:
        return launcher, []
    at = (*_ROLES, "Worker", "template")
    template = parts.read_template(given.worker.template, main or "mpi", at, place, size)
    restart = parts.read_restart(given.worker, "Never", warnings)
    roles = (Role(f"worker-{index}", "helper", restart) for index in range(size - 1))
    return launcher, [Rank(role, f"{name}-{role.name}", template) for role in roles]


def _mpi_variables(spec: MpiSpec) -> dict[str, object]:
    if spec.mpi_implementation == "Intel":
        return {"I_MPI_HYDRA_HOST_FILE": _HOSTFILE, "I_MPI_PERHOST": spec.slots_per_worker}
    if spec.mpi_implementation == "MPICH":
        return {"HYDRA_HOST_FILE": _HOSTFILE}
    return {
        "OMPI_MCA_orte_default_hostfile": _HOSTFILE,
        "OMPI_MCA_orte_set_default_slots": spec.slots_per_worker,
    }


def _as_one_process(launcher: Rank, workers: list[Rank]) -> Rank:
    """Here mpirun starts the ranks itself, so it needs what the workers would have given them."""
    theirs = workers[0].main if workers else {}
    lists = {k: [*theirs.get(k, []), *launcher.main.get(k, [])] for k in ("env", "envFrom")}
    gpus = sum(count_accelerators(rank.main) for rank in [launcher, *workers])
    resources = {"limits": {"nvidia.com/gpu": gpus}}
    template = parts.with_fields(launcher.template, resources=resources, **lists)
    volumes = {v.get("name"): v for w in workers[:1] for v in w.template["spec"].get("volumes", [])}
    for index, mount in enumerate(theirs.get("volumeMounts", [])):
        source = {k: v for k, v in volumes.get(mount.get("name"), {}).items() if k != "name"}
        template = parts.with_volume(
            template, f"worker-{index}", source, str(mount.get("mountPath"))
        )
    return launcher._replace(template=template)


def _over_our_shell(name: str, launcher: Rank, workers: list[Rank]) -> tuple[Rank, list[Rank]]:
    """It stands in for Kubeflow's `kubectl exec`, for which a pod needs rights to the API."""

    def equipped(rank: Rank, **fields: object) -> Rank:
        key = {"secret": {"secretName": f"{name}-key"}}
        template = parts.with_volume(rank.template, "key", key, _KEY_FOLDER)
        template = parts.with_env(template, {"HEADRACE_DOMAIN": name})
        return rank._replace(template=parts.with_fields(template, **fields))

    def serving(worker: Rank) -> Rank:
        own = worker.main.get("command", [])
        args = [*own, *worker.main.get("args", [])] if own else []
        return equipped(worker, command=["python3", _SHELL, "--serve"], args=args)

    return equipped(launcher), list(map(serving, workers))


def _over_ssh(
    name: str, spec: MpiSpec, launcher: Rank, workers: list[Rank], hosts: list[str]
) -> tuple[Rank, list[Rank]]:
    folder = spec.ssh_auth_mount_path.rstrip("/")
    # ssh refuses a key of its own user's that others can read, and only root owns a mounted file.
    mode = 0o600 if folder == "/root/.ssh" else 0o644
    keys = {"secret": {"secretName": f"{name}-ssh", "defaultMode": mode}}

    def equipped(rank: Rank) -> Rank:
        template = parts.with_volume(rank.template, "ssh", keys, folder)
        if rank.role.part == "helper" and not rank.main.keys() & {"command", "args"}:
            template = parts.with_fields(template, command=SSHD)
        return rank._replace(template=template)

    # ssh tries a refused connection again, but not a name that is unknown.
    copied = ("image", "imagePullPolicy", "resources", "securityContext")
    waiter = {field: value for field, value in launcher.main.items() if field in copied}
    waiter |= {"name": "headrace-wait", "command": ["sh", "-c", _AWAIT_NAMES, "sh", *hosts]}
    pod = launcher.template["spec"]
    pod = pod | {"initContainers": [*pod.get("initContainers", []), waiter]}
    launcher = launcher._replace(template=launcher.template | {"spec": pod})
    return equipped(launcher), list(map(equipped, workers))


def _ssh_keys() -> dict[str, str]:
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP521R1())
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption())
    public = key.public_key().public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH)
    # Images made for Kubeflow name id_rsa in their ssh_config, whatever kind of key is in it.
    shown = dict.fromkeys(("id_rsa.pub", "authorized_keys"), f"{public.decode()}\n")
    return {"id_rsa": private.decode(), **shown}
