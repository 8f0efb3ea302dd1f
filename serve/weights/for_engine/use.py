"""Describes how an engine will use a source: its flags, and the paths that they name."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Self

from manifests.parse.command_line import flag_value, paths_pattern, split_flags
from manifests.parse.vllm_config import config_flags
from serve.weights.selection import include_patterns

_MAX_PATH_CHARACTERS = 1024
# What may follow a path in a flag, such as the quote in `--speculative-config={"model": "PATH"}`.
_PATH_END = re.compile(r"""[\s"',:;}\]]|$""")


@dataclass(frozen=True)
class EngineUse:
    """All that decides which files of a source are needed."""

    engine: str  # vllm or transformers
    args: tuple[str, ...] = ()
    model_path: str = ""  # the model's folder or GGUF file in the source, if it is not at the top
    roots: tuple[str, ...] = ()  # the paths by which flags and variables name the source's folder
    variables: tuple[str, ...] = ()  # the values of the engine's environment
    include: tuple[str, ...] = ()  # patterns of files to fetch in any case

    @classmethod
    def in_environment(cls, engine: str, args: Sequence[str], model_path: str, *roots: str) -> Self:
        """Returns the use by an engine that has this process's variables."""
        variables = tuple(os.environ.values())
        return cls(engine, tuple(args), model_path, roots, variables, include_patterns())

    @property
    def is_vllm(self) -> bool:
        return self.engine == "vllm"

    @property
    def load_format(self) -> str:
        return (flag_value(self.args, "load-format") or "auto").lower()

    @property
    def ignore_patterns(self) -> list[str]:
        flags = [flag for flag in split_flags(self.args) if flag.name == "ignore-patterns"]
        return [pattern for flag in flags for pattern in flag.values]

    def has_flag(self, *names: str) -> bool:
        return flag_value(self.args, *names) not in (None, "false", "False")

    def with_config_file(self, content: bytes) -> Self:
        """Adds the flags in vLLM's `--config` file. Those of the command line win over them."""
        flags = config_flags(content).items()
        items = [item for name, values in flags for item in (f"--{name}", *values)]
        return replace(self, args=(*items, *self.args))


def named_paths(texts: Iterable[str], roots: Sequence[str], paths: Collection[str]) -> set[str]:
    """Returns those of `paths`, and of their folders, that the texts name under one of `roots`.

    The root itself is returned as "".
    """
    texts = [text for text in texts if any(root in text for root in roots)]
    if not texts:
        return set()
    known = {*paths, *(str(parent) for path in paths for parent in PurePosixPath(path).parents)}
    named = set()
    for text in texts:
        for root in paths_pattern(*roots).finditer(text):
            rest = text[root.end() : root.end() + _MAX_PATH_CHARACTERS]
            # A name may have a space or a comma in it, so the longest one that exists counts.
            ends = [end.start() for end in _PATH_END.finditer(rest)]
            candidates = (posixpath.normpath(f".{rest[:end]}") for end in reversed(ends))
            if path := next((path for path in candidates if path in known), None):
                named.add("" if path == "." else path)
    return named
