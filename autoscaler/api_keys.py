"""Reads a service's API keys from its Secrets and its key file, and keeps only their digests.

It fails closed: after any error in a source, the service accepts no key at all.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile

from autoscaler.fleets.interface import Access
from headrace_core.errors import HeadraceError
from headrace_core.kube.objects import MalformedData, Object, decode_secret
from manifests.kinds.inference_service.api_key_sources import API_KEY_PATTERN, API_KEY_RULE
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
    """A source of keys cannot be used. The message says where, and never quotes the content."""


def closed_by_rejected_edit(rejection: str) -> Access:
    """Closes a service whose manifest was edited to ask for other keys, and then rejected."""
    return _closed(f"an edit that asks for keys is refused: {rejection}")


def closed_by_unread_source(cause: str) -> Access:
    """Closes a service that may have a key in a source of its `envFrom` that cannot be read."""
    return _closed(f"envFrom may set a key, and {cause}")


def read_access(
    sources: KeySources | None, get_secret: Callable[[str], Object], file: bytes | BadKeys = b""
) -> Access:
    """Collects the keys from all of a service's sources.

    `get_secret` returns a Secret by its name, or raises `BadKeys`. `file` is the content of the key
    file, or the error from reading it.
    """
    if not sources:
        return Access()
    keys = [ApiKey(digest=digest) for digest in sources.digests]
    try:
        for name, entry in sources.secrets:
            keys += _require_keys(_secret_keys(get_secret(name), name, entry), f"the Secret {name}")
        if isinstance(file, BadKeys):
            return _closed(str(file))
        if sources.file:
            keys += _require_keys(parse_keys(file, sources.file), sources.file)
    except BadKeys as error:
        return _closed(str(error))
    if not keys:  # see `keep_protected`
        lost = " and ".join(sources.env_from)
        return _closed(f"{lost} no longer sets its key; to open it, remove that from envFrom")
    by_digest = {key.digest: key for key in keys}
    if len(by_digest) > MAX_KEYS:
        return _closed(f"it has more than the limit of {MAX_KEYS:,} keys")
    return Access(tuple(by_digest.values()))


def parse_keys(data: bytes, source: str) -> Iterator[ApiKey]:
    """Parses a list with one key on each line. `source` names the list in errors."""
    # Bytes that are not UTF-8 are allowed in a comment, and can never be part of a valid key.
    for number, line in enumerate(data.decode("utf-8-sig", "replace").split("\n"), 1):
        words = list(takewhile(lambda word: not word.startswith("#"), line.split()))
        if not words:
            continue
        key, options = words[0], " ".join(words[1:])
        if not API_KEY_PATTERN.fullmatch(key):
            raise BadKeys(f"{source}, line {number}: {API_KEY_RULE}")
        if options not in _PRIORITIES or key in _PRIORITIES:
            raise BadKeys(
                f"{source}, line {number}: expected a key, then priority=high, priority=low "
                "or nothing"
            )
        yield ApiKey(digest=token_digest(key), priority=_PRIORITIES[options])


def _closed(reason: str) -> Access:
    return Access((), f"it is closed to every key: {reason}")


def _require_keys(parsed: Iterator[ApiKey], source: str) -> list[ApiKey]:
    keys = list(parsed)
    if not keys:
        raise BadKeys(f"{source} holds no key")
    return keys


def _secret_keys(secret: Object, name: str, only_entry: str) -> Iterator[ApiKey]:
    """Yields the keys in one entry of a Secret, or in all of them if none is named."""
    try:
        entries = decode_secret(secret)
    except MalformedData as error:
        raise BadKeys(f"the Secret {name} {error}") from None
    if only_entry and only_entry not in entries:
        raise BadKeys(f"the Secret {name} has no entry {only_entry}")
    selected = [only_entry] if only_entry else sorted(entries)
    for entry in selected:
        yield from parse_keys(entries[entry], f"the Secret {name}, entry {entry}")
