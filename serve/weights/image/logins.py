"""Finds this machine's logins for a registry: those from `up`, and then Docker's and Podman's."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object, dig
from manifests.stores.image import ImageUri
from manifests.stores.logins import LOGINS_VARIABLE, Login, find_logins, login_server

_HELPER_TIMEOUT_S = 60  # it may wait for the user to unlock a keychain


def machine_logins(uri: ImageUri) -> Iterator[Login]:
    """Yields the logins to try. A file is read, or a helper run, only if those before it fail."""
    try:
        given = json.loads(os.environ.get(LOGINS_VARIABLE) or "{}").get(uri.name, [])
        yield from [Login(*map(str, pair)) for pair in given]
    except (ValueError, TypeError, AttributeError):
        raise BadInput(f"{LOGINS_VARIABLE} is set by `headrace up`; unset it") from None
    for file in _config_files():
        try:
            config = json.loads(file.read_bytes())
            if not isinstance(config, dict):
                raise ValueError("it is not a JSON object")
            yield from find_logins(config.get("auths") or {}, uri)
        except OSError as error:
            raise BadInput(f"{file} cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{file} is no Docker config: {error}; log in again") from None
        if login := _ask_helper(config, login_server(uri)):
            yield login


def _config_files() -> list[Path]:
    env = os.environ
    if named := env.get("KSERVE_OCI_DOCKER_CONFIG") or env.get("REGISTRY_AUTH_FILE"):
        return [Path(named, "config.json") if Path(named).is_dir() else Path(named)]
    if folder := env.get("DOCKER_CONFIG"):
        files = [Path(folder, "config.json")]
    else:
        home = Path(os.path.expanduser("~"))  # noqa: PTH111, since `Path.home` may raise
        podman = Path(env.get("XDG_RUNTIME_DIR") or home / ".config", "containers/auth.json")
        files = [home / ".docker/config.json", podman]
    return [file for file in files if os.access(file, os.F_OK)]


def _ask_helper(config: Object, registry: str) -> Login | None:
    """Asks the credential helper that a config names. One that fails has no login to give."""
    helper = dig(config, "credHelpers", registry) or config.get("credsStore")
    if not isinstance(helper, str) or not re.fullmatch(r"[\w.-]+", helper):
        return None
    try:
        done = subprocess.run(
            [f"docker-credential-{helper}", "get"],
            input=registry.encode(),
            capture_output=True,
            timeout=_HELPER_TIMEOUT_S,
            check=True,
        )
        answer = json.loads(done.stdout)
        return Login(str(answer["Username"]), str(answer["Secret"]))
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return None
