"""Pulls 20 GiB from MinIO over TLS, verified, inside a cgroup that allows 256 MiB of memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.speed.pull import SIZE_BYTES
from benchmarks.speed.row import CannotRun, Figure
from benchmarks.speed.store import MIB, minio_over_tls, push_shards, transfer
from tests.testbed.product import HEADRACE

LIMIT_BYTES = 256 * MIB


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    size_bytes, target = 10 * SIZE_BYTES, scratch / "pulled"
    with _memory_cgroup(LIMIT_BYTES) as procs_file, minio_over_tls(scratch):
        uri = push_shards(scratch, size_bytes)
        join_cgroup = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', procs_file]
        command = [*join_cgroup, *HEADRACE, "pull", uri, target]
        transfers = [transfer(command, target, size_bytes) for _ in range(runs)]
    yield Figure("speed", "MiB/s", [t.mib_per_s for t in transfers])
    yield Figure("resident", "MB", [t.resident_mb for t in transfers])


@contextmanager
def _memory_cgroup(limit_bytes: int) -> Iterator[Path]:
    """Makes a cgroup and yields its `cgroup.procs`. It is nested in ours, whose limits hold."""
    try:
        rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        cgroups = {controllers: path for _, controllers, path in rows}
        if "memory" in cgroups:
            parent, limit = f"/sys/fs/cgroup/memory{cgroups['memory']}", "memory.limit_in_bytes"
        else:
            parent, limit = f"/sys/fs/cgroup{cgroups['']}", "memory.max"
        group = Path(parent, f"headrace-speed-{os.getpid()}")
        group.mkdir()
    except OSError as error:
        raise CannotRun(f"it needs root on Linux, to make a cgroup: {error}") from None
    try:
        if not (group / limit).exists():
            raise CannotRun(f"{parent} does not give its children the memory controller")
        (group / limit).write_text(str(limit_bytes))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()
