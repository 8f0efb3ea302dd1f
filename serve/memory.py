"""The memory that this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_memory_bytes(limit_bytes: int | None = None) -> int:
    limits = [psutil.virtual_memory().available, *filter(None, [limit_bytes])]
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _cgroup_limit_files() -> Iterator[Path]:
    """Of our cgroup and all above it. In a container only the top one may exist."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (Path(path), *Path(path).parents):
                if controllers == "memory":
                    yield Path(f"/sys/fs/cgroup/memory{group}/memory.limit_in_bytes")
                elif not controllers:
                    yield Path(f"/sys/fs/cgroup{group}/memory.max")
