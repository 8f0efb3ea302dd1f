"""Finds an API key that would reach the model's server, in a place that Headrace takes none from.

The gateway would not check such a key. vLLM would refuse every request, since the gateway passes no
key on, and any other engine would serve everybody.
"""

import re
from collections.abc import Set

from headrace_core.errors import BadField, FieldPath
from manifests.kinds.inference_service.server_inputs import KNOWN_SERVER, ServerInputs
from manifests.parse.command_line import API_KEY_FLAG, API_KEY_VARIABLE
from manifests.parse.vllm_config import CONFIG_PATH, config_flags

_SETS_KEY = re.compile(rf"--api[-_]k(ey|e?\b)|\b{API_KEY_VARIABLE}=")
# No engine of Headrace's reads these, though another server may.
_RESEMBLES_KEY_VARIABLE = re.compile(r"((vllm|llama|headrace).?)?api.?keys?(.file)?", re.IGNORECASE)


def find_stray_key(inputs: ServerInputs, taken: Set[str] = frozenset()) -> tuple[str, str] | None:
    """Returns the container's field that brings a key, and where in it that is.

    `taken` names the variables whose keys the gateway checks.
    """
    if _SETS_KEY.search(inputs.command_line):
        return "args", "the command line"
    for name, value in inputs.environment.variables.items():
        is_key = name == API_KEY_VARIABLE or _SETS_KEY.search(value.text or "")
        if is_key and name not in taken:
            if value.env_from:
                return "envFrom", f"the variable {name} from {value.env_from}"
            return "env", f"the variable {name}"
    files = {path: text for path, text in inputs.named_files.items() if isinstance(text, str)}
    for path, text in files.items():
        if _SETS_KEY.search(text):
            return "command", f"the file {path}"
        config = CONFIG_PATH.search(text) if KNOWN_SERVER.search(text) else None
        if config and API_KEY_FLAG in config_flags(files.get(config[1], "").encode()):
            return "command", f"the file {config[1]}"
    if isinstance(inputs.config, dict) and API_KEY_FLAG in inputs.config:
        return "args", "the file that --config names"
    return None


def refuse_stray_key(inputs: ServerInputs, taken: Set[str], path: FieldPath, fix: str) -> None:
    """Raises `BadField` for a key that would reach the server."""
    if found := find_stray_key(inputs, taken):
        field, place = found
        problem = f"{place} gives the server an API key, which the gateway would not check"
        raise BadField((*path, field), f"{problem}; remove it, {fix}")


def lookalike_variables(inputs: ServerInputs) -> list[str]:
    """Returns the variables whose names suggest a key, and that no engine takes for one."""
    declared = [variable["name"] for variable in inputs.container.get("env", [])]
    names = dict.fromkeys([*declared, *inputs.environment.variables])
    return list(filter(_RESEMBLES_KEY_VARIABLE.fullmatch, names))
