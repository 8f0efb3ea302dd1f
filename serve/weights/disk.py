"""Checks the disk's space, names its errors, and bounds what is waiting to be written to it."""

import ctypes
import errno
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace_core.errors import HeadraceError
from headrace_core.units import format_bytes
from serve.memory import free_memory_bytes
from serve.weights.fsync import sync_to_disk

_FALLOCATE = getattr(ctypes.CDLL(None), "fallocate", None)  # only Linux has it


def require_space(folder: Path, needed_bytes: int, reclaimable_bytes: int = 0) -> None:
    free_bytes = shutil.disk_usage(folder).free + reclaimable_bytes
    if needed_bytes > free_bytes:
        raise HeadraceError(
            f"not enough disk space in {folder}: the weights need {format_bytes(needed_bytes)} "
            f"and {format_bytes(free_bytes)} is free"
        )


@contextmanager
def translate_disk_errors(folder: Path) -> Iterator[None]:
    """Turns an `OSError` into an error that names the folder and the cause."""
    try:
        yield
    except OSError as error:
        cause = "the disk is full" if is_disk_full(error) else error.strerror or str(error)
        raise HeadraceError(f"cannot write to {folder}: {cause}") from None


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def bytes_on_disk(folder: Path) -> int:
    """Counts allocated blocks, not file sizes, since ranges arrive out of order and leave holes."""
    try:
        return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())
    except OSError:  # the download has finished, and its folder was renamed
        return 0


class DirtyPageLimiter:
    """Bounds the bytes that are written but not yet on disk, which count towards a memory limit."""

    def __init__(self) -> None:
        self._max_bytes = free_memory_bytes() // 4
        self._dirty_bytes = 0
        self._dirty_paths: set[Path] = set()
        self._count_lock = threading.Lock()
        self._sync_lock = threading.Lock()

    def add(self, path: Path, written_bytes: int) -> None:
        """Counts a write. Past half the bound one writer syncs, and past the bound all wait."""
        with self._count_lock:
            self._dirty_bytes += written_bytes
            self._dirty_paths.add(path)
        if not self._needs_sync:
            return
        if self._sync_lock.acquire(blocking=self._dirty_bytes > self._max_bytes):
            try:
                if self._needs_sync:  # another writer may have synced meanwhile
                    self._sync()
            finally:
                self._sync_lock.release()

    @property
    def _needs_sync(self) -> bool:
        return self._dirty_bytes > self._max_bytes // 2

    def _sync(self) -> None:
        with self._count_lock:
            synced_bytes = self._dirty_bytes
            paths, self._dirty_paths = self._dirty_paths, set()
        sync_to_disk(paths)
        with self._count_lock:
            self._dirty_bytes -= synced_bytes


def preallocate(descriptor: int, start: int, end: int) -> None:
    """Allocates a range's disk blocks, which makes the writes to it cheaper.

    A failure is ignored: if it matters, the writes fail too. `os.posix_fallocate` is not used,
    because it writes to every block on a file system that cannot preallocate.
    """
    if _FALLOCATE:
        _FALLOCATE(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(end - start))
