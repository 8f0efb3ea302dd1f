"""Counts the CPUs that this process may use, which in a container are fewer than the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def available_cpus() -> int:
    """Returns the least of the CPU affinity and the cgroups' quotas, rounded up to a whole CPU."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([count, *map(math.ceil, cgroup_quotas(Path("/")))])


def cgroup_quotas(root: Path) -> Iterator[float]:
    """Yields the quota, in CPUs, of this process's cgroup and of each ancestor that has one.

    `root` is the folder that holds `proc` and `sys`.
    """
    for folder in _cgroup_folders(root):
        with suppress(OSError, ValueError):  # a file is missing, or says "max"
            if (folder / "cpu.max").exists():
                quota_us, period_us = map(int, (folder / "cpu.max").read_text().split())
            else:
                quota_us = int((folder / "cpu.cfs_quota_us").read_text())
                period_us = int((folder / "cpu.cfs_period_us").read_text())
            if quota_us > 0 and period_us > 0:  # cgroup v1 writes -1 for no limit
                yield quota_us / period_us


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yields the folders of this process's CPU cgroup and its ancestors, for cgroup v1 and v2.

    A container may be told its path on the host, and yet have its own cgroup mounted as the root.
    """
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                mounts = {""}
            elif "cpu" in controllers.split(","):
                mounts = {"cpu", controllers}
            else:
                continue
            group = PurePosixPath(path.lstrip("/"))
            for mount in mounts:
                yield from (root / "sys/fs/cgroup" / mount / g for g in (group, *group.parents))
