"""Command-line flags as manifests write them: dashes or underscores, `--a=b` or `--a b`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    name: str  # with dashes between its words and none in front; empty for a stray value
    values: tuple[str, ...]
    written: tuple[str, ...]  # the items it came from, to pass on unchanged
    index: int


def split_flags(args: Sequence[str]) -> list[Flag]:
    starts = [i for i, item in enumerate(args) if i == 0 or _is_flag(item)]
    flags = []
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        written = tuple(args[start:end])
        if not _is_flag(written[0]):
            flags.append(Flag("", written, written, start))
            continue
        name, equals, value = written[0].lstrip("-").partition("=")
        values = (value, *written[1:]) if equals else written[1:]
        flags.append(Flag(name.replace("_", "-"), values, written, start))
    return flags


def flag_value(args: Sequence[str], *names: str) -> str | None:
    """The value given last under any of `names`; empty for a flag without one."""
    found = [flag for flag in split_flags(args) if flag.name in names]
    return "".join(found[-1].values[:1]) if found else None


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As Kubernetes does: `$(NAME)` if there is such a variable, and `$$` for one `$`."""
    return re.sub(
        r"\$\$|\$\(([^()]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text
    )


def paths_pattern(*paths: str) -> re.Pattern[str]:
    """Finds these folders in a flag, also at the start of a longer path."""
    return re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, paths))})(?![\w.-])")


def _is_flag(item: str) -> bool:
    return item.startswith("-") and item.lstrip("-")[:1].isalpha()
