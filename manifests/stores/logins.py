"""Finds the logins for a model image in Docker's `config.json` and in pull secrets."""

import base64
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from manifests.stores.image import DOCKER_HUB_HOSTS, ImageUri

# `up` gives a replica its pull secrets here: a JSON object with a list of logins by image name.
LOGINS_VARIABLE = "HEADRACE_REGISTRY_LOGINS"
IDENTITY_TOKEN_USER = "<token>"  # Docker's mark for a password that is an OAuth refresh token


class Login(NamedTuple):
    """A user name and a password for a registry."""

    user: str
    password: str

    def __repr__(self) -> str:
        return f"Login({self.user!r})"


def find_logins(auths: object, uri: ImageUri) -> list[Login]:
    """Returns the logins under `auths` that apply to an image, with the most specific first.

    Raises `ValueError`, whose message quotes nothing of them.
    """
    if not isinstance(auths, dict):
        raise ValueError("its logins are not a JSON object")
    matches = [(_without_api(key), entry) for key, entry in auths.items()]
    matches = [(key, entry) for key, entry in matches if _applies(key, uri.completed())]
    matches.sort(key=lambda match: match[0], reverse=True)  # a path or a name before a * for it
    return [login for _, entry in matches if (login := _read_login(entry))]


def login_server(uri: ImageUri) -> str:
    """Returns the name under which `docker login` keeps the login for an image."""
    is_docker_hub = uri.completed().registry in DOCKER_HUB_HOSTS
    return "https://index.docker.io/v1/" if is_docker_hub else uri.registry


def _without_api(key: str) -> str:
    """Removes the scheme and the API's path, with which `docker login` may store a host."""
    return re.sub(r"^https?://([^/]*)(/v[12](?=/|$))?", r"\1", key).rstrip("/")


def _applies(key: str, uri: ImageUri) -> bool:
    """Matches a host, in which a * stands for one label, and then whole parts of the path."""
    host, _, path = key.lower().partition("/")
    if host in DOCKER_HUB_HOSTS:
        host = DOCKER_HUB_HOSTS[-1]
    patterns, labels = re.split("[.:]", host), re.split("[.:]", uri.registry)
    same_host = host == uri.registry or (
        len(patterns) == len(labels)
        and host.count(":") == uri.registry.count(":")
        and all(map(fnmatchcase, labels, patterns))
    )
    return same_host and (not path or f"{uri.repository}/".startswith(f"{path}/"))


def _read_login(entry: object) -> Login | None:
    """Returns None for the empty entry of a login that a credential helper keeps."""
    if not isinstance(entry, dict):
        raise ValueError("a login is not a JSON object")
    if token := entry.get("identitytoken"):
        return Login(IDENTITY_TOKEN_USER, str(token))
    if encoded := entry.get("auth"):
        try:
            user, password = base64.b64decode(encoded).decode().split(":", 1)
        except (TypeError, ValueError):
            raise ValueError("a login's auth is not USER:PASSWORD in base64") from None
        return Login(user, password)
    if entry.get("username"):
        return Login(str(entry["username"]), str(entry.get("password", "")))
    return None
