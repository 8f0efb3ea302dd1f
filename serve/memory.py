"""Measures how much memory this process may use, within its container's limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_memory_bytes(limit_bytes: int | None = None) -> int:
    """Returns the least of the machine's available memory, the cgroup limits and `limit_bytes`."""
    limits_bytes = psutil.virtual_memory().available, container_limit_bytes(), limit_bytes
    return min(filter(None, limits_bytes))


def container_limit_bytes() -> int | None:
    """Returns the lowest memory limit of this process's cgroups, if one is under the machine's."""
    limits_bytes = []
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # the file is missing, or says "max"
            limits_bytes.append(int(file.read_text()))
    machine_bytes = psutil.virtual_memory().total
    return min((limit for limit in limits_bytes if limit < machine_bytes), default=None)


def _cgroup_limit_files() -> Iterator[Path]:
    """Yields the limit files of this process's cgroup and its ancestors, for cgroup v1 and v2.

    In a container, only the root's file may exist.
    """
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (Path(path), *Path(path).parents):
                if controllers == "memory":
                    yield Path(f"/sys/fs/cgroup/memory{group}/memory.limit_in_bytes")
                elif not controllers:
                    yield Path(f"/sys/fs/cgroup{group}/memory.max")
