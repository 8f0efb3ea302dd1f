"""Decides how many connections a download uses. Each has a thread of its own.

S3 limits the speed of each connection, so they are doubled while the CPU has time to spare. Their
threads share the GIL, so once those fill a core, more only slow each other down.
"""

import resource
import threading
import time
from pathlib import Path

import psutil

from headrace_core.cpus import cgroup_quotas

INITIAL_CONNECTIONS = 2
MAX_CONNECTIONS = 128
_MAX_CORE_SHARE = 0.8
# On a busy machine the threads get little CPU, and many would get no more.
_BUSY_MACHINE_PERCENT, _CONNECTIONS_ON_BUSY_MACHINE = 90, 8
_DESCRIPTORS_EACH = 4  # a socket, the file, its journal, and one for the rest of the process


def max_connections() -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, descriptors // _DESCRIPTORS_EACH)


def has_room_for_more(connections: int, core_share: float, machine_percent: float) -> bool:
    """Returns whether the CPU has time for more connections, given a `CpuMeter`'s reading."""
    if machine_percent >= _BUSY_MACHINE_PERCENT and connections >= _CONNECTIONS_ON_BUSY_MACHINE:
        return False
    return core_share < _MAX_CORE_SHARE


class CpuMeter:
    """Measures the CPU of a download's own threads, since an engine may be loading beside them."""

    def __init__(self) -> None:
        self._core_cpus = min([1, *cgroup_quotas(Path("/"))])
        self._cpu_s_by_thread: dict[int, float] = {}
        self.restart()

    def restart(self) -> None:
        """Begins the span of the next readings, over which one pause of the disk says little."""
        self._began_s, self._began_cpu_s = time.monotonic(), self._cpu_s()
        psutil.cpu_percent()

    def count_this_thread(self) -> None:
        self._cpu_s_by_thread[threading.get_ident()] = time.thread_time()

    def read(self) -> tuple[float, float]:
        """Returns the share in use of a core or of a lower CPU limit, and the machine's percent."""
        cpus = (self._cpu_s() - self._began_cpu_s) / (time.monotonic() - self._began_s)
        return cpus / self._core_cpus, psutil.cpu_percent()

    def _cpu_s(self) -> float:
        return sum(self._cpu_s_by_thread.copy().values())
