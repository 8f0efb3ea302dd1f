"""Reads the LoRA adapters that vLLM's `--lora-modules` flag names."""

import json
from collections.abc import Sequence
from typing import Any

from headrace_core.errors import BadField, FieldPath
from manifests.parse.command_line import split_flags
from manifests.parse.uri import validate_uri
from manifests.spec import Mount

ADAPTERS_FLAG = "lora-modules"
_ADAPTERS_PATH = "/mnt/adapters"


def adapter_paths(args: Sequence[str]) -> dict[str, str]:
    """Returns the path of each adapter by its name. Values that name no adapter are skipped."""
    paths: dict[str, str] = {}
    for flag in split_flags(args):
        if flag.name == ADAPTERS_FLAG:
            adapters = filter(None, map(_parse_adapter, flag.values))
            paths |= {adapter["name"]: adapter["path"] for adapter in adapters}
    return paths


def mount_adapters(args: Sequence[str], args_path: FieldPath) -> tuple[list[str], list[Mount]]:
    """Gives each adapter that has a storage URI a mount, since vLLM reads them only from folders.

    Returns `args` with the mounts' paths in place of the URIs, and the mounts. Raises `BadField`.
    """
    new_args: list[str] = []
    mounts: list[Mount] = []
    names = set()
    for flag in split_flags(args):
        if flag.name != ADAPTERS_FLAG:
            new_args += flag.raw_args
            continue
        path = (*args_path, flag.index)
        new_values = []
        for value in filter(None, flag.values):
            adapter = _parse_adapter(value)
            if not adapter:
                raise BadField(path, f"{value!r} is not an adapter; give NAME=PATH, one an item")
            if adapter["name"] in names:
                raise BadField(path, f"two adapters are named {adapter['name']}; rename one")
            names.add(adapter["name"])
            if "://" in adapter["path"]:
                mount_path = f"{_ADAPTERS_PATH}/{len(mounts)}"
                mounts.append(Mount(mount_path, validate_uri(adapter["path"], path)))
                new_values.append(json.dumps(adapter | {"path": mount_path}))
            else:
                new_values.append(value)
        if tuple(new_values) == flag.values:
            new_args += flag.raw_args
        else:
            new_args += [f"--{ADAPTERS_FLAG}", *new_values]
    return new_args, mounts


def _parse_adapter(value: str) -> dict[str, Any] | None:
    """Parses `NAME=PATH`, or a JSON object with a name and a path. Returns None for the rest."""
    name, _, path = value.partition("=")
    adapter: Any = {"name": name, "path": path}
    if "," in value or not path:  # this is how vLLM tells the two forms apart
        try:
            adapter = json.loads(value)
        except (ValueError, RecursionError):
            return None
    elif " " in value and "=" in path:  # several adapters in one item
        return None
    if not isinstance(adapter, dict):
        return None
    required = adapter.get("name"), adapter.get("path")
    return adapter if all(text and isinstance(text, str) for text in required) else None
