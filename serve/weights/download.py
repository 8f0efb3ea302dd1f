"""Fetches files by parallel ranges, written straight into place, so memory stays flat."""

import ctypes
import errno
import itertools
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import psutil

from headrace_core.errors import HeadraceError
from headrace_core.units import format_bytes
from serve.memory import free_memory_bytes
from serve.weights.durable import sync_to_disk
from serve.weights.source import File, Source, StoreUnreachable, total_bytes
from serve.weights.splice import write_at

RANGE_BYTES = 32 << 20
# S3 limits the speed of each connection, so more are opened while the cores have time to spare.
# Once they have none, more only get in each other's way.
_FIRST_THREADS, THREADS = 8, 64
_BUSY_PERCENT = 75
_GROW_EVERY_S = 0.1
ATTEMPTS = 4
_FALLOCATE = getattr(ctypes.CDLL(None), "fallocate", None)  # Linux alone has it

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def require_space(folder: Path, needed_bytes: int, reclaimable_bytes: int = 0) -> None:
    free_bytes = shutil.disk_usage(folder).free + reclaimable_bytes
    if needed_bytes > free_bytes:
        raise HeadraceError(
            f"not enough disk space in {folder}: the weights need {format_bytes(needed_bytes)} "
            f"and {format_bytes(free_bytes)} is free"
        )


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if full else error.strerror or str(error)
        raise HeadraceError(f"cannot write to {folder}: {cause}") from None


def download(source: Source, files: Sequence[File], folder: Path, progress: Progress) -> None:
    """Fills `folder`, which nobody else may see until this returns."""
    progress(0, total_bytes(files))
    for file in files:
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    job = _Download(source, files, folder, progress)
    with ThreadPoolExecutor(THREADS, "download") as pool:
        try:
            workers = [pool.submit(job.work) for _ in range(_FIRST_THREADS)]
            psutil.cpu_percent()  # each call measures from the one before
            while len(workers) < THREADS and not wait(workers, _GROW_EVERY_S).done:
                if psutil.cpu_percent() < _BUSY_PERCENT:
                    workers += [pool.submit(job.work) for _ in workers]
            for worker in workers:
                worker.result()
        finally:
            job.stop.set()


def _ranges(files: Sequence[File]) -> Iterator[tuple[File, int, int]]:
    """The files take turns, because writers to one file wait for each other."""
    by_file = [
        [(file, at, min(at + RANGE_BYTES, file.size)) for at in range(0, file.size, RANGE_BYTES)]
        for file in files
    ]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_file)))


def _reserve(descriptor: int, start: int, end: int) -> None:
    """Writes cost less into blocks that exist. If this fails, the writes tell whether it matters.

    `os.posix_fallocate` would write to every block on a file system that cannot reserve.
    """
    if _FALLOCATE:
        _FALLOCATE(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(end - start))


class _Backlog:
    """Bounds what is written but not yet on disk, which a container's memory limit counts."""

    def __init__(self) -> None:
        self._most_bytes = free_memory_bytes() // 4
        self._bytes = 0
        self._paths: set[Path] = set()
        self._counting, self._syncing = threading.Lock(), threading.Lock()

    def add(self, path: Path, size: int) -> None:
        """From half the bound on one writer syncs, and the others go on until the bound."""
        with self._counting:
            self._bytes += size
            self._paths.add(path)
        if self._half_full and self._syncing.acquire(blocking=self._bytes > self._most_bytes):
            try:
                if self._half_full:
                    self._sync()
            finally:
                self._syncing.release()

    @property
    def _half_full(self) -> bool:
        return self._bytes > self._most_bytes // 2

    def _sync(self) -> None:
        with self._counting:
            size, paths, self._paths = self._bytes, self._paths, set()
        sync_to_disk(paths)
        with self._counting:
            self._bytes -= size


class _Download:
    def __init__(
        self, source: Source, files: Sequence[File], folder: Path, progress: Progress
    ) -> None:
        self._source, self._folder, self._progress = source, folder, progress
        self._ranges = _ranges(files)
        self._lock = threading.Lock()
        self._done_bytes, self._total_bytes = 0, total_bytes(files)
        self._backlog = _Backlog()
        self.stop = threading.Event()

    def work(self) -> None:
        try:
            while not self.stop.is_set():
                with self._lock:
                    task = next(self._ranges, None)
                if task is None:
                    return
                self._fetch(*task)
        except BaseException:
            self.stop.set()
            raise

    def _fetch(self, file: File, position: int, end: int) -> None:
        path = self._folder / file.path
        with path.open("r+b", buffering=0) as target:
            _reserve(target.fileno(), position, end)
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    for chunk in self._source.read(file, position, end):
                        if self.stop.is_set():
                            return
                        if position + len(chunk) > end:
                            raise HeadraceError(f"{file.path} is longer than it was listed")
                        write_at(target.fileno(), chunk, position)
                        position += len(chunk)
                        self._count(len(chunk))
                        self._backlog.add(path, len(chunk))
                    if position < end:
                        raise StoreUnreachable(f"{file.path} ended {end - position} bytes early")
                    break
                except StoreUnreachable as error:
                    if attempt == ATTEMPTS:
                        raise StoreUnreachable(f"{error} (tried {ATTEMPTS} times)") from None
                    if self.stop.wait(0.1 * 2**attempt):
                        return

    def _count(self, size: int) -> None:
        with self._lock:
            self._done_bytes += size
            self._progress(self._done_bytes, self._total_bytes)
