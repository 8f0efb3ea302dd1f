"""Stops a replica that was given an API key, whichever its engine and however the key got there.

Only the gateway checks keys, and whoever set one believes that the replica is protected.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from headrace_core.errors import BadInput
from manifests.parse.command_line import API_KEY_FLAG, API_KEY_VARIABLE, flag_value
from manifests.parse.documents import MAX_FILE_BYTES
from manifests.parse.vllm_config import CONFIG_FLAG, config_flags


def refuse_api_key(variables: Mapping[str, str], engine_args: Sequence[str] = ()) -> None:
    """Raises `BadInput` for a key in a process's variables or in its engine's flags."""
    if variables.get(API_KEY_VARIABLE):
        _refuse(f"{API_KEY_VARIABLE} is set")
    if flag_value(engine_args, API_KEY_FLAG) is not None:
        _refuse(f"--{API_KEY_FLAG} is given")


def refuse_key_in_config(engine_args: Sequence[str]) -> None:
    """Raises `BadInput` for a key in the file that `--config` names."""
    path = Path(flag_value(engine_args, CONFIG_FLAG) or "")
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError:
        return  # vLLM says so itself, and the other engines warn that they ignore the flag
    if API_KEY_FLAG in config_flags(content):
        _refuse(f"{path} sets {API_KEY_FLAG}")


def _refuse(cause: str) -> NoReturn:
    raise BadInput(
        f"{cause}, but keys are checked by the gateway, not by replicas; "
        "unset it, and name a Secret in the annotation headrace.dev/api-keys-secret"
    )
