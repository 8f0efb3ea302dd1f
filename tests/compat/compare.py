"""Reads the release's fixtures and compares today's behaviour with them."""

from pathlib import Path

import yaml

FIXTURES = Path(__file__).parent / "release"
ANY = "<any>"  # in a fixture, a value that is not pinned: only its key is
_JSON_TYPES = {bool: "<boolean>", int: "<number>", float: "<number>", str: "<string>"}


def recorded(name):
    return yaml.load((FIXTURES / f"{name}.yaml").read_text(), yaml.CSafeLoader)


def breaks(old, new, path=""):
    """Lists what `new` has removed from `old` or changed in it. Additions are not breaks."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        kept = [key for key in old if key in new]
        return gone + [line for key in kept for line in breaks(old[key], new[key], f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list):
        lines = []
        for item in old:  # each is compared with its closest match, wherever that now stands
            matches = (breaks(item, other, f"{path}[]") for other in new)
            lines += min(matches, key=len, default=[f"{path} no longer has {item!r}"])
        return lines
    return [] if old in (ANY, new) else [f"{path} was {old!r}, and is {new!r}"]


def assert_compatible(old, new):
    lines = breaks(old, new)
    assert not lines, "this breaks users of the release:\n" + "\n".join(lines)


def shape(value):
    """Reduces JSON to its keys and types. A list is represented by its first item."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shape(item) for item in value[:1]]
    return _JSON_TYPES.get(type(value), ANY)


def unpinned(value, *keys):
    """Masks the values of these keys at any depth, such as messages that may be reworded."""
    if isinstance(value, dict):
        return {key: ANY if key in keys else unpinned(item, *keys) for key, item in value.items()}
    if isinstance(value, list):
        return [unpinned(item, *keys) for item in value]
    return value
