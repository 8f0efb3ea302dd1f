"""Reads a service's API keys from its Secrets and its key file, and keeps only their digests.

It fails closed: a source that is missing or has no key closes the service to all. A malformed line
spoils only its own key.
"""

from collections.abc import Callable, Iterator
from itertools import islice, takewhile

from autoscaler.fleets.interface import Access
from autoscaler.key_lines import parse_key_line
from headrace_core.errors import HeadraceError
from headrace_core.kube.objects import MalformedData, Object, decode_secret
from manifests.spec import KeySources
from serve.protocol import ApiKey

MAX_KEYS = 1000
_MAX_LINES = 10 * MAX_KEYS  # repeated and malformed ones included
_MAX_REPORTED_LINES = 3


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
    lines: list[ApiKey | str] = [ApiKey(digest=digest) for digest in sources.digests]
    try:
        for name, entry in sources.secrets:
            lines += _require_key(_secret_keys(get_secret(name), name, entry), f"the Secret {name}")
        if isinstance(file, BadKeys):
            return _closed(str(file))
        if sources.file:
            lines += _require_key(parse_keys(file, sources.file), sources.file)
    except BadKeys as error:
        return _closed(str(error))
    if not lines:  # see `keep_protected`
        lost = " and ".join(sources.env_from)
        return _closed(f"{lost} no longer sets its key; to open it, remove that from envFrom")
    keys = tuple(dict.fromkeys(line for line in lines if isinstance(line, ApiKey)))
    if len(keys) > MAX_KEYS:
        return _closed(f"it has more than the limit of {MAX_KEYS:,} keys")
    errors = _describe([line for line in lines if isinstance(line, str)])
    if not keys:
        return _closed(errors)
    return Access(keys, errors and f"a malformed line's key is refused: {errors}")


def parse_keys(data: bytes, source: str) -> Iterator[ApiKey | str]:
    """Yields the key of each line of a list, or what is wrong with it. `source` names the list."""
    # Bytes that are not UTF-8 are allowed in a comment, and can never be part of a valid key.
    for number, line in enumerate(data.decode("utf-8-sig", "replace").split("\n"), 1):
        if words := list(takewhile(lambda word: not word.startswith("#"), line.split())):
            try:
                yield parse_key_line(words)
            except ValueError as error:
                yield f"{source}, line {number}: {error}"


def _closed(reason: str) -> Access:
    return Access((), f"it is closed to every key: {reason}")


def _describe(errors: list[str]) -> str:
    more = len(errors) - _MAX_REPORTED_LINES
    return "; ".join([*errors[:_MAX_REPORTED_LINES], *([f"and {more:,} more"] if more > 0 else [])])


def _require_key(parsed: Iterator[ApiKey | str], source: str) -> list[ApiKey | str]:
    """Returns a source's lines, of which it reads no more than show that they are too many."""
    lines = list(islice(parsed, _MAX_LINES + 1))
    if not lines:
        raise BadKeys(f"{source} holds no key")
    if len(lines) > _MAX_LINES:
        raise BadKeys(f"{source} has more than the limit of {MAX_KEYS:,} keys")
    return lines


def _secret_keys(secret: Object, name: str, only_entry: str) -> Iterator[ApiKey | str]:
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
