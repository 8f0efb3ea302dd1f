"""Defines what a replica knows of an engine that compiles kernels and graphs while it loads."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable


class CompileCache(NamedTuple):
    """The folders that an engine compiles into. They are valid for any replica with this key."""

    key: str
    folders: dict[str, Path]  # by a name that is the same on every replica


@runtime_checkable
class CompilingEngine(Protocol):
    """An engine whose load ends with a warm-up, which a compile cache shortens."""

    on_warm_up: Callable[[], None]  # it calls this once the weights are in memory

    def use_compile_cache(self, weights: str) -> CompileCache:
        """Chooses the cache for these weights, before `load`. It blocks, for up to seconds."""
