"""Reads a file that a container has from a ConfigMap or a Secret, as the kubelet would mount it."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from headrace_core.kube.objects import Object, dig
from manifests.parse.environment import ObjectLookup, object_data

_KINDS = {"configMap": "ConfigMap", "secret": "Secret"}


def read_mounted_file(
    path: str, container: Object, volumes: Sequence[Object], lookup: ObjectLookup
) -> bytes | None:
    """Returns the content at `path` in a container, or None if no ConfigMap or Secret holds it.

    Raises `UnresolvedReference` if one that may hold it cannot be read.
    """
    file = PurePosixPath(container.get("workingDir") or "", path)
    mounts = [
        mount
        for mount in container.get("volumeMounts", [])
        if file.is_relative_to(str(mount.get("mountPath")))
    ]
    if mounts:
        mount = max(mounts, key=lambda mount: len(str(mount.get("mountPath"))))
        inner = file.relative_to(str(mount.get("mountPath")))
        in_volume = str(PurePosixPath(str(mount.get("subPath", "")), inner))
        volume = next((item for item in volumes if item.get("name") == mount.get("name")), {})
        for source in [volume, *_mappings(dig(volume, "projected", "sources"))]:
            if (content := _read_from(source, in_volume, lookup)) is not None:
                return content
    return None


def _read_from(source: Object, in_volume: str, lookup: ObjectLookup) -> bytes | None:
    for field, kind in _KINDS.items():
        if name := dig(source, field, "secretName") or dig(source, field, "name"):
            entry: str | None = in_volume
            if items := _mappings(dig(source, field, "items")):
                entry = {str(i.get("path")): str(i.get("key")) for i in items}.get(in_volume)
            return object_data(lookup, kind, str(name)).get(entry) if entry else None
    return None


def _mappings(value: Any) -> list[Object]:
    """Returns the mappings in a list that no schema has checked."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
