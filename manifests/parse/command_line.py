"""Splits a container's command line into flags, and finds the variables and paths in it.

As in vLLM, a flag may have dashes or underscores, be `--a=b` or `--a b`, and be abbreviated.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

API_KEY_FLAG = "api-key"
API_KEY_VARIABLE = "VLLM_API_KEY"
# The flags that Headrace reads, each with the shortest start that no other flag of vLLM's has.
SHORTEST_ABBREVIATIONS = {
    API_KEY_FLAG: "api-k",
    "served-model-name": "ser",
    "lora-modules": "lora-m",
    "revision": "rev",
    "tensor-parallel-size": "ten",
    "pipeline-parallel-size": "pi",
    "max-num-seqs": "max-num-se",
    "host": "ho",
    "port": "por",
    "uds": "ud",
}


@dataclass(frozen=True)
class Flag:
    """One flag of a command line, with the values that follow it."""

    name: str  # such as `max-model-len`; empty for the values before the first flag
    values: tuple[str, ...]
    raw_args: tuple[str, ...]  # the items that it came from, to pass on unchanged
    index: int  # the position of its first item, for error messages


def split_flags(args: Sequence[str]) -> list[Flag]:
    """Splits `args` into flags. Every item ends up in the `raw_args` of exactly one."""
    starts = [index for index, item in enumerate(args) if index == 0 or is_flag(item)]
    flags = []
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        raw_args = tuple(args[start:end])
        if is_flag(raw_args[0]):
            name = flag_name(raw_args[0])
            _, equals, value = raw_args[0].partition("=")
            values = (value, *raw_args[1:]) if equals else raw_args[1:]
        else:
            name, values = "", raw_args
        flags.append(Flag(name, values, raw_args, start))
    return flags


def flag_name(item: str) -> str:
    """Returns the full name of the flag in an item, such as `api-key` for `--api_k=x`."""
    name = item.lstrip("-").partition("=")[0].replace("_", "-")
    for full_name, shortest in SHORTEST_ABBREVIATIONS.items():
        if name.startswith(shortest) and full_name.startswith(name):
            return full_name
    return name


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
    return replace_references(text, variables.get)


def replace_references(text: str, value_of: Callable[[str], str | None]) -> str:
    """Is `expand_variables` for a function, which returns None for an unknown name."""

    def replacement(match: re.Match[str]) -> str:
        value = "$" if match[0] == "$$" else value_of(match[1])
        return match[0] if value is None else value

    # No reference starts after the last `)`, and a search for its end there would be quadratic.
    head, closer, tail = text.rpartition(")")
    return re.sub(r"\$\$|\$\(([^)]*)\)", replacement, head + closer) + tail.replace("$$", "$")


def escape_variables(text: str) -> str:
    """Escapes text so that Kubernetes expands no `$(NAME)` in it."""
    return text.replace("$", "$$")


def paths_pattern(*paths: str) -> re.Pattern[str]:
    """Returns a pattern that finds these folders in a flag, also at the start of a longer path."""
    return re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, paths))})(?![\w.-])")


def is_flag(item: str) -> bool:
    """Tells a flag from a value, which may be a negative number."""
    return item.startswith("-") and item.lstrip("-")[:1].isalpha()
