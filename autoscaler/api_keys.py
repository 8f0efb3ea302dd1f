"""Turns what a service's sources of API keys hold into digests. Any fault closes the service."""

import base64
from collections.abc import Callable, Iterator
from typing import NamedTuple

from headrace_core.errors import HeadraceError
from headrace_core.kube.objects import Object
from manifests.kinds.inference_service.key_sources import KEY_RULE, KEY_SHAPE
from manifests.spec import KeySources
from serve.protocol import ApiKey, Priority, token_digest

MAX_KEYS = 1000
_PRIORITIES: dict[str, Priority] = {
    "": "normal",
    "priority=low": "low",
    "priority=normal": "normal",
    "priority=high": "high",
}


class BadKeys(HeadraceError):
    """Its message names a place and never what stands there."""


class Access(NamedTuple):
    keys: tuple[ApiKey, ...] | None = None  # None lets everyone in, and an empty tuple nobody
    problem: str = ""


def closed(why: str) -> Access:
    return Access((), f"it is closed to every key: {why}")


def closed_by_rejected_edit(refusal: str) -> Access:
    return closed(f"an edit that asks for keys is refused: {refusal}")


def read_access(
    sources: KeySources | None, secret: Callable[[str], Object], file: bytes | BadKeys = b""
) -> Access:
    """`secret` finds one by its name, or raises `BadKeys`."""
    if not sources:
        return Access()
    keys = [ApiKey(digest=digest) for digest in sources.digests]
    try:
        for name, entry in sources.secrets:
            keys += _some(_secret_keys(secret(name), name, entry), f"the Secret {name}")
        if isinstance(file, BadKeys):
            return closed(str(file))
        if sources.file:
            keys += _some(parse_keys(file, sources.file), sources.file)
    except BadKeys as error:
        return closed(str(error))
    unique = {key.digest: key for key in keys}
    if len(unique) > MAX_KEYS:
        return closed(f"it has more than the limit of {MAX_KEYS:,} keys")
    return Access(tuple(unique.values()))


def parse_keys(data: bytes, place: str) -> Iterator[ApiKey]:
    # What is not UTF-8 may stand in a comment, and is no part of any key.
    for number, line in enumerate(data.decode("utf-8-sig", "replace").split("\n"), 1):
        words = line.split()
        words = words[: next((i for i, w in enumerate(words) if w.startswith("#")), None)]
        if not words:
            continue
        key, rest = words[0], " ".join(words[1:])
        if not KEY_SHAPE.fullmatch(key):
            raise BadKeys(f"{place}, line {number}: {KEY_RULE}")
        if rest not in _PRIORITIES or key in _PRIORITIES:
            raise BadKeys(
                f"{place}, line {number}: expected a key, then priority=high, priority=low "
                "or nothing"
            )
        yield ApiKey(digest=token_digest(key), priority=_PRIORITIES[rest])


def _some(keys: Iterator[ApiKey], place: str) -> list[ApiKey]:
    if not (found := list(keys)):
        raise BadKeys(f"{place} holds no key")
    return found


def _secret_keys(secret: Object, name: str, only: str) -> Iterator[ApiKey]:
    try:
        entries = {
            entry: base64.b64decode("".join(str(text).split()), validate=True)
            for entry, text in (secret.get("data") or {}).items()
        }
        for entry, text in (secret.get("stringData") or {}).items():
            if isinstance(text, dict | list):
                raise BadKeys(f"the Secret {name}: each entry must be text, with one key a line")
            entries[entry] = str(text).encode()
    except (ValueError, AttributeError):
        raise BadKeys(f"the Secret {name} needs base64 under data, or stringData") from None
    if only and only not in entries:
        raise BadKeys(f"the Secret {name} has no entry {only}")
    for entry in [only] if only else sorted(entries):
        yield from parse_keys(entries[entry], f"the Secret {name}, entry {entry}")
