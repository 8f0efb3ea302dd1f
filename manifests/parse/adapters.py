"""LoRA adapters, as vLLM's `--lora-modules` names them."""

import json
from collections.abc import Sequence
from typing import Any

from headrace_core.errors import BadField, FieldPath
from manifests.parse.flags import split_flags
from manifests.parse.uri import checked_uri
from manifests.spec import Mount

ADAPTERS_FLAG = "lora-modules"
_ADAPTERS_PATH = "/mnt/adapters"


def adapter_paths(args: Sequence[str]) -> dict[str, str]:
    """By name."""
    values = (v for flag in split_flags(args) if flag.name == ADAPTERS_FLAG for v in flag.values)
    return {module["name"]: module["path"] for module in filter(None, map(_module, values))}


def mount_adapters(args: Sequence[str], at: FieldPath) -> tuple[list[str], list[Mount]]:
    """vLLM reads adapters from folders, so each address becomes a mount and its path."""
    result: list[str] = []
    mounts: list[Mount] = []
    names = set()
    for flag in split_flags(args):
        if flag.name != ADAPTERS_FLAG:
            result += flag.written
            continue
        path, values = (*at, flag.index), []
        for value in filter(None, flag.values):
            if not (module := _module(value)):
                raise BadField(path, f"{value!r} is not an adapter; give NAME=PATH, one an item")
            if module["name"] in names:
                raise BadField(path, f"two adapters are named {module['name']}; rename one")
            names.add(module["name"])
            if "://" in module["path"]:
                place = f"{_ADAPTERS_PATH}/{len(mounts)}"
                mounts.append(Mount(place, checked_uri(module["path"], path)))
                value = json.dumps(module | {"path": place})
            values.append(value)
        result += flag.written if tuple(values) == flag.values else [f"--{ADAPTERS_FLAG}", *values]
    return result, mounts


def _module(value: str) -> dict[str, Any] | None:
    """`NAME=PATH`, or a JSON object with both."""
    name, _, path = value.partition("=")
    module: Any = {"name": name, "path": path}
    if "," in value or not path:  # as vLLM tells the two forms apart
        try:
            module = json.loads(value)
        except (ValueError, RecursionError):
            return None
    elif " " in value and "=" in path:  # several in one item
        return None
    fields = [module.get("name"), module.get("path")] if isinstance(module, dict) else [None]
    return module if all(field and isinstance(field, str) for field in fields) else None
