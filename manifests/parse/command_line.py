"""Splits a container's command line into flags, and finds the variables and paths in it.

It knows no flag by name. A flag may have dashes or underscores, and be `--a=b` or `--a b`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    """One flag of a command line, with the values that follow it."""

    name: str  # such as `max-model-len`; empty for the values before the first flag
    values: tuple[str, ...]
    raw_args: tuple[str, ...]  # the items that it came from, to pass on unchanged
    index: int  # the position of its first item, for error messages


def split_flags(args: Sequence[str]) -> list[Flag]:
    """Splits `args` into flags. Every item ends up in the `raw_args` of exactly one."""
    starts = [index for index, item in enumerate(args) if index == 0 or _is_flag(item)]
    flags = []
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        raw_args = tuple(args[start:end])
        if _is_flag(raw_args[0]):
            name, equals, value = raw_args[0].lstrip("-").partition("=")
            values = (value, *raw_args[1:]) if equals else raw_args[1:]
        else:
            name, values = "", raw_args
        flags.append(Flag(name.replace("_", "-"), values, raw_args, start))
    return flags


def flag_value(args: Sequence[str], *names: str) -> str | None:
    """Returns the value of the last flag with one of `names`: "" if it has none, None if absent."""
    for flag in reversed(split_flags(args)):
        if flag.name in names:
            return flag.values[0] if flag.values else ""
    return None


def without_flags(args: Sequence[str], *names: str) -> list[str]:
    """Returns `args` without the flags of these names and their values."""
    return [item for flag in split_flags(args) if flag.name not in names for item in flag.raw_args]


def expand_variables(text: str, variables: Mapping[str, str]) -> str:
    """Expands `$(NAME)` as Kubernetes does: an unknown name stays, and `$$` becomes one `$`."""

    def replacement(match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        return variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^()]*)\)", replacement, text)


def escape_variables(text: str) -> str:
    """Escapes text so that Kubernetes expands no `$(NAME)` in it."""
    return text.replace("$", "$$")


def paths_pattern(*paths: str) -> re.Pattern[str]:
    """Returns a pattern that finds these folders in a flag, also at the start of a longer path."""
    return re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, paths))})(?![\w.-])")


def _is_flag(item: str) -> bool:
    """Tells a flag from a value, which may be a negative number."""
    return item.startswith("-") and item.lstrip("-")[:1].isalpha()
