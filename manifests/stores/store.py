"""Defines what a row of the table of stores knows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

from headrace_core.kube.objects import Object, decode_secret, dig


class Credentials(NamedTuple):
    """What a pod needs to reach its storage.

    Both fields enter the revision hash, and so does the order of the variables.
    """

    env: tuple[Object, ...] = ()
    ca_config_map: str = ""  # the ConfigMap with the CA bundle of the S3 endpoint


class StoreVolume(NamedTuple):
    """A read-only volume that holds the weights already, and their folder in it."""

    source: Object
    folder: str


class StoreUri(ABC):
    """An address in a store of weights. Each subclass is one store."""

    schemes: ClassVar[tuple[str, ...]]  # messages name the first
    # What is called with the address to make its reader, as MODULE:NAME. It is named and not
    # imported, since its package is above this one and its client library is slow to load.
    reader: ClassVar[str]
    # Picks its credentials from a pod's ServiceAccount and that account's Secrets, with literal
    # values unescaped. It is None for a store that takes none from there.
    credentials: ClassVar[Callable[[Object, list[Object]], Credentials] | None] = None

    @classmethod
    @abstractmethod
    def parse(cls, scheme: str, location: str) -> Self | None:
        """Parses what follows `SCHEME://`. Raises `BadInput`, which says what to write instead.

        It returns None to leave the address to a later store with the same scheme.
        """

    def volume(self) -> StoreVolume | None:
        """Returns the volume by which the kubelet gives a pod the weights, if there is one."""
        return None


def entry_names(secret: Object) -> set[str]:
    """Returns the names of a Secret's entries. Their values are not decoded, and may be wrong."""
    parts = secret.get("data"), secret.get("stringData")
    return {name for part in parts if isinstance(part, dict) for name in part}


def secret_variable(variable: str, secret: Object, entry: str) -> Object:
    """Returns an item of `env` that takes its value from an entry of a Secret."""
    source = {"secretKeyRef": {"name": secret["metadata"]["name"], "key": entry}}
    return {"name": variable, "valueFrom": source}


def decode_entry(secret: Object, name: str) -> bytes:
    """Decodes one entry of a Secret, so that another service's wrong entry does no harm."""
    field = "stringData" if dig(secret, "stringData", name) else "data"
    return decode_secret({field: {name: secret[field][name]}})[name]


def percent_decode(text: str) -> str:
    """Decodes `%20` and its like. An import contract keeps `urllib` out of this package."""
    return re.sub(
        r"(?:%[0-9a-fA-F]{2})+",
        lambda escapes: bytes.fromhex(escapes[0].replace("%", "")).decode(errors="replace"),
        text,
    )
