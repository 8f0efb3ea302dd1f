"""Reads an MPIJob: v1, whose images need no ssh, or v2beta1, whose workers run sshd."""

import secrets
from dataclasses import replace
from typing import NamedTuple

from headrace.training.job import Job, Rank, Role, RunTarget
from headrace.training.kinds import common
from headrace.training.schema import MpiJob
from headrace_core.errors import BadField
from headrace_core.kube.objects import Object
from manifests.accelerators import TPU, count_accelerators

_ROLES = ("spec", "mpiReplicaSpecs")
_FOLDER = "/etc/mpi"
_HOSTFILE, _AGENT, _SHELL = f"{_FOLDER}/hostfile", f"{_FOLDER}/kubexec.sh", f"{_FOLDER}/rsh.py"
_KEY_FOLDER = "/etc/mpi-key"
# A worker's host key is whatever its image holds, so there is none to check it against.
_SSH_OPTIONS = "-o ConnectionAttempts=60 -o StrictHostKeyChecking=no"
_WAIT_FOR_DNS = 'for host; do until getent hosts "$host"; do sleep 1; done; done'
SSHD = ["/usr/sbin/sshd", "-De", "-o", "StrictModes=no"]  # a Secret's folder is open to all


class MpiSettings(NamedTuple):
    """How a launcher reaches its workers, as an MPIJob or a TrainJob's runtime states it."""

    implementation: str
    slots: int  # on each host
    launcher_is_worker: bool
    ssh_folder: str | None  # None is our own remote shell


def read_mpi(manifest: MpiJob, target: RunTarget) -> Job:
    """Returns a job whose launcher has a hostfile and a way to start processes on the workers."""
    name, spec = manifest.metadata.name, manifest.spec
    over_ssh = manifest.api_version.endswith("v2beta1")
    warnings: list[str] = []
    launcher, workers = _read_ranks(manifest, target, over_ssh, warnings)
    launcher_has_gpus = count_accelerators(launcher.main) > 0
    settings = MpiSettings(
        spec.mpi_implementation,
        spec.slots_per_worker,
        launcher_is_worker=spec.run_launcher_as_worker or (not over_ssh and launcher_has_gpus),
        ssh_folder=spec.ssh_auth_mount_path if over_ssh else None,
    )
    ranks, objects = connect_ranks(name, launcher, workers, settings, target)
    clean = spec.run_policy.clean_pod_policy or spec.clean_pod_policy or "None"
    policy = replace(common.read_policy(spec.run_policy, warnings), clean=clean)
    if len(ranks) > 1 and policy.clean == "None":
        warnings.append(
            "cleanPodPolicy is None, so the workers keep their GPUs after a success, until the job "
            "is deleted; set runPolicy.cleanPodPolicy to Running"
        )
    return Job(
        name,
        target.namespace,
        manifest.kind,
        tuple(ranks),
        policy,
        objects,
        suspended=spec.run_policy.suspend,
        warnings=tuple(warnings),
    )


def connect_ranks(
    name: str, launcher: Rank, workers: list[Rank], settings: MpiSettings, target: RunTarget
) -> tuple[list[Rank], tuple[Object, ...]]:
    """Returns the ranks with a hostfile and a remote shell, and the objects that they mount."""
    hosts = [worker.hostname for worker in workers]
    if settings.launcher_is_worker or not workers:
        hosts.insert(0, launcher.hostname)
    slots = settings.slots
    env = _mpi_variables(settings)
    objects: list[Object] = []
    files: dict[str, str] = {}

    if target.local:
        hosts, slots = ["localhost"], slots * len(hosts)
        launcher, workers = _as_one_process(launcher, workers), []
        env["OMPI_MCA_hwloc_base_binding_policy"] = "none"  # there may be fewer cores than slots
    elif settings.ssh_folder is not None:
        hosts = [f"{host}.{name}.{target.namespace}.svc" for host in hosts]
        launcher, workers = _with_ssh(name, settings.ssh_folder, launcher, workers, hosts)
        objects.append(common.secret_object(f"{name}-ssh", _ssh_keys()))
        env["OMPI_MCA_orte_keep_fqdn_hostnames"] = "true"
        options = ("OMPI_MCA_plm_rsh_args", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")
        env |= dict.fromkeys((*options, "HYDRA_LAUNCH_EXTRA_ARGS"), _SSH_OPTIONS)
    else:
        launcher, workers = _with_remote_shell(name, launcher, workers)
        objects.append(common.secret_object(f"{name}-key", {"key": secrets.token_hex()}))
        files = {"kubexec.sh": f'#!/bin/sh\nexec python3 {_SHELL} "$@"\n'} | common.script("rsh.py")
        env |= dict.fromkeys(("OMPI_MCA_plm_rsh_agent", "I_MPI_HYDRA_BOOTSTRAP_EXEC"), _AGENT)
        env["I_MPI_HYDRA_BOOTSTRAP"] = "rsh"
    if not target.local and not count_accelerators(launcher.main):
        env["NVIDIA_VISIBLE_DEVICES"] = ""  # a CUDA image would otherwise see all of its node's

    line = "{} slots={}\n" if settings.implementation == "OpenMPI" else "{}:{}\n"
    files["hostfile"] = "".join(line.format(host, slots) for host in hosts)
    files["discover_hosts.sh"] = "#!/bin/sh\n" + "".join(f"echo {h}:{slots}\n" for h in hosts)
    launcher = launcher._replace(template=common.with_env(launcher.template, env))
    ranks = [
        r._replace(template=common.with_files(r.template, name, _FOLDER))
        for r in [launcher, *workers]
    ]
    return ranks, (common.files_config_map(name, files), *objects)


def _read_ranks(
    manifest: MpiJob, target: RunTarget, over_ssh: bool, warnings: list[str]
) -> tuple[Rank, list[Rank]]:
    """Returns the launcher and the workers, as the manifest wrote them."""
    name, roles_spec = manifest.metadata.name, manifest.spec.mpi_replica_specs
    if f"'{TPU}'" in repr(roles_spec.to_object()):
        raise BadField(_ROLES, "an MPIJob cannot run on TPUs; use a TrainJob")
    if roles_spec.launcher.replicas != 1:
        raise BadField((*_ROLES, "Launcher", "replicas"), "must be 1")
    size, main = (
        1 + (roles_spec.worker.replicas if roles_spec.worker else 0),
        manifest.spec.main_container,
    )
    at = (*_ROLES, "Launcher", "template")
    template = common.read_template(roles_spec.launcher.template, main or "mpi", at, target, size)
    restart = common.read_restart(
        roles_spec.launcher, "OnFailure" if over_ssh else "Never", warnings
    )
    launcher = Rank(Role("launcher", "lead", restart), f"{name}-launcher", template)
    if not launcher.main.keys() & {"command", "args"}:
        warnings.append("the Launcher has no command, so its image's own must run mpirun")
    if not roles_spec.worker:
        return launcher, []
    at = (*_ROLES, "Worker", "template")
    template = common.read_template(roles_spec.worker.template, main or "mpi", at, target, size)
    restart = common.read_restart(roles_spec.worker, "Never", warnings)
    roles = (Role(f"worker-{index}", "helper", restart) for index in range(size - 1))
    return launcher, [Rank(role, f"{name}-{role.name}", template) for role in roles]


def _mpi_variables(settings: MpiSettings) -> dict[str, object]:
    """Returns the variables that point the chosen MPI implementation at the hostfile."""
    if settings.implementation == "Intel":
        return {"I_MPI_HYDRA_HOST_FILE": _HOSTFILE, "I_MPI_PERHOST": settings.slots}
    if settings.implementation == "MPICH":
        return {"HYDRA_HOST_FILE": _HOSTFILE}
    return {
        "OMPI_MCA_orte_default_hostfile": _HOSTFILE,
        "OMPI_MCA_orte_set_default_slots": settings.slots,
    }


def _as_one_process(launcher: Rank, workers: list[Rank]) -> Rank:
    """Gives the launcher the workers' variables, mounts and GPUs, for a local run.

    On one machine, mpirun starts the ranks itself and no worker is run.
    """
    worker_main = workers[0].main if workers else {}
    lists = {k: [*worker_main.get(k, []), *launcher.main.get(k, [])] for k in ("env", "envFrom")}
    gpus = sum(count_accelerators(rank.main) for rank in [launcher, *workers])
    resources = {"limits": {"nvidia.com/gpu": gpus}}
    template = common.with_fields(launcher.template, resources=resources, **lists)
    volumes = {v.get("name"): v for w in workers[:1] for v in w.template["spec"].get("volumes", [])}
    for index, mount in enumerate(worker_main.get("volumeMounts", [])):
        source = {k: v for k, v in volumes.get(mount.get("name"), {}).items() if k != "name"}
        template = common.with_volume(
            template, f"worker-{index}", source, str(mount.get("mountPath"))
        )
    return launcher._replace(template=template)


def _with_remote_shell(name: str, launcher: Rank, workers: list[Rank]) -> tuple[Rank, list[Rank]]:
    """Connects the ranks by scripts/rsh.py.

    It replaces Kubeflow's `kubectl exec`, for which a pod needs rights to the Kubernetes API.
    """

    def with_key(rank: Rank, **fields: object) -> Rank:
        key = {"secret": {"secretName": f"{name}-key"}}
        template = common.with_volume(rank.template, "key", key, _KEY_FOLDER)
        template = common.with_env(template, {"HEADRACE_DOMAIN": name})
        return rank._replace(template=common.with_fields(template, **fields))

    def with_server(worker: Rank) -> Rank:
        command = worker.main.get("command", [])
        args = [*command, *worker.main.get("args", [])] if command else []
        return with_key(worker, command=["python3", _SHELL, "--serve"], args=args)

    return with_key(launcher), list(map(with_server, workers))


def _with_ssh(
    name: str, folder: str, launcher: Rank, workers: list[Rank], hosts: list[str]
) -> tuple[Rank, list[Rank]]:
    """Connects the ranks by ssh, and makes the launcher wait until the workers' names resolve."""
    folder = folder.rstrip("/")
    # ssh refuses a key of its own user's that others can read, and only root owns a mounted file.
    mode = 0o600 if folder == "/root/.ssh" else 0o644
    keys = {"secret": {"secretName": f"{name}-ssh", "defaultMode": mode}}

    def with_key(rank: Rank) -> Rank:
        template = common.with_volume(rank.template, "ssh", keys, folder)
        if rank.role.part == "helper" and not rank.main.keys() & {"command", "args"}:
            template = common.with_fields(template, command=SSHD)
        return rank._replace(template=template)

    # ssh tries a refused connection again, but not a name that is unknown.
    copied = ("image", "imagePullPolicy", "resources", "securityContext")
    dns_wait = {field: value for field, value in launcher.main.items() if field in copied}
    dns_wait |= {"name": "headrace-wait", "command": ["sh", "-c", _WAIT_FOR_DNS, "sh", *hosts]}
    pod = launcher.template["spec"]
    pod = pod | {"initContainers": [*pod.get("initContainers", []), dns_wait]}
    launcher = launcher._replace(template=launcher.template | {"spec": pod})
    return with_key(launcher), list(map(with_key, workers))


def _ssh_keys() -> dict[str, str]:
    """Generates the job's key pair, as the entries of a Secret."""
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP521R1())
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption())
    public = key.public_key().public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH)
    # Images made for Kubeflow name id_rsa in their ssh_config, whatever kind of key is in it.
    public_files = dict.fromkeys(("id_rsa.pub", "authorized_keys"), f"{public.decode()}\n")
    return {"id_rsa": private.decode(), **public_files}
