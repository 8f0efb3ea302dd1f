"""Works out how to run a rank's container as a process on this machine, without its image."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from headrace.training.job import Job, Rank
from headrace_core.cpus import available_cpus
from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object, dig
from manifests.parse.command_line import expand_variables, paths_pattern
from manifests.parse.documents import Document
from manifests.parse.environment import UnresolvedReference, container_variables, object_entries

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,  # or gloo listens on this machine's outward address
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # or Ray refuses a second node on macOS
}


class Launch(NamedTuple):
    """The command, environment and working directory of a rank's process."""

    command: list[str]
    env: dict[str, str]
    folder: str | None


def plan_launch(
    job: Job, rank: Rank, documents: Sequence[Document], scratch: Path, warnings: list[str]
) -> Launch:
    """Resolves a rank's command, variables and mounts as the kubelet would.

    Mounted ConfigMaps and Secrets are written under `scratch`, and their paths are rewritten.
    """
    main = rank.main
    if not main.get("command"):
        raise BadInput(
            f"{rank.role.name} has no command, and here it has no image to take one from; add it"
        )
    local_paths = _write_mounts(job, rank, documents, scratch, warnings)

    def localize(text: str) -> str:
        return (
            paths_pattern(*local_paths).sub(lambda path: local_paths[path[0]], text)
            if local_paths
            else text
        )

    fields = {"metadata.name": rank.hostname, "metadata.namespace": job.namespace}
    fields["status.podIP"] = "127.0.0.1"
    variables = container_variables(main, job.namespace, documents, warnings, fields)
    command = [
        localize(expand_variables(word, variables))
        for word in [*main["command"], *main.get("args", [])]
    ]
    folder = localize(main.get("workingDir", "")) or None
    if folder and not Path(folder).is_dir():
        warnings.append(f"workingDir {folder} is not on this machine, so the current one is used")
        folder = None
    if rank.template["spec"].get("initContainers") or rank.template["spec"]["containers"][1:]:
        warnings.append("init containers and sidecars are not run outside a cluster")
    threads = max(1, available_cpus() // len(job.ranks))
    env = _DEFAULTS | {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)
    env["PATH"] = _path(os.environ)
    env["PWD"] = str(Path(folder or ".").absolute())
    return Launch(
        command, env | {name: localize(value) for name, value in variables.items()}, folder
    )


def _path(shell: Mapping[str, str]) -> str:
    """Returns a PATH whose `python` is an activated environment's, and otherwise Headrace's own."""
    folders = [str(Path(sys.executable).parent), shell.get("PATH", os.defpath)]
    activated = shell.get("VIRTUAL_ENV") or shell.get("CONDA_PREFIX")
    return os.pathsep.join(reversed(folders) if activated else folders)


def _write_mounts(
    job: Job, rank: Rank, documents: Sequence[Document], scratch: Path, warnings: list[str]
) -> dict[str, str]:
    """Writes a rank's volumes under `scratch`, and returns each mount path's local path."""
    volumes = {str(v.get("name")): v for v in rank.template["spec"].get("volumes", [])}
    local_paths = {}
    for index, mount in enumerate(rank.main.get("volumeMounts", [])):
        path = str(mount.get("mountPath")).rstrip("/")
        volume = volumes.get(str(mount.get("name")), {})
        try:
            files = _files(job, volume, documents)
        except UnresolvedReference as error:
            warnings.append(f"{path} is this machine's own: {error}")
            continue
        if not path or path in ("/dev/shm", "/tmp"):
            continue
        folder = scratch / rank.role.name / str(index)
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o700)
        local_paths[path] = str(folder / Path(str(mount.get("subPath", ""))).name)
    return dict(sorted(local_paths.items(), key=lambda pair: -len(pair[0])))


def _files(job: Job, volume: Object, documents: Sequence[Document]) -> dict[str, str]:
    """Returns the files of a ConfigMap, Secret or emptyDir volume, by name."""
    if "emptyDir" in volume:
        return {}
    if name := dig(volume, "configMap", "name"):
        kind = "ConfigMap"
    elif name := dig(volume, "secret", "secretName"):
        kind = "Secret"
    else:
        raise UnresolvedReference(
            "only ConfigMaps, Secrets and emptyDirs are mounted outside a cluster"
        )
    files = object_entries(documents, kind, job.namespace, name)
    if not all(re.fullmatch(r"(?!\.\.?$)[\w.-]{1,253}", key) for key in files):
        raise BadInput(f"the {kind} {name} has a key that cannot be a file's name")
    return files
