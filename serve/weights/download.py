"""Downloads files as parallel byte ranges, written straight into place, in constant memory."""

import ctypes
import errno
import itertools
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import psutil

from headrace_core.backoff import Backoff
from headrace_core.cpus import available_cpus
from headrace_core.errors import HeadraceError
from headrace_core.units import format_bytes
from serve.memory import free_memory_bytes
from serve.weights.fsync import sync_to_disk
from serve.weights.source import File, Progress, Source, StoreUnreachable, total_bytes

RANGE_BYTES = 32 << 20
# S3 limits the speed of each connection, so the threads are doubled while the CPU has time to
# spare. Once it has none, more threads only slow each other down.
_INITIAL_THREADS = 8
MAX_THREADS = 64
_MAX_CPU_PERCENT = 75
_GROWTH_INTERVAL_S = 0.1
MAX_ATTEMPTS = 4  # for each range
RETRY_BACKOFF = Backoff(first_s=0.2, max_s=0.8)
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
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full"
        else:
            cause = error.strerror or str(error)
        raise HeadraceError(f"cannot write to {folder}: {cause}") from None


def download(source: Source, files: Sequence[File], folder: Path, progress: Progress) -> None:
    """Downloads the files into `folder`, which nobody else may read until this returns."""
    progress(0, total_bytes(files))
    for file in files:
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    downloader = _Downloader(source, files, folder, progress)
    with ThreadPoolExecutor(MAX_THREADS, "download") as pool:
        try:
            workers = [pool.submit(downloader.run_worker) for _ in range(_INITIAL_THREADS)]
            cpu = _CpuMeter()
            while len(workers) < MAX_THREADS and not wait(workers, _GROWTH_INTERVAL_S).done:
                if cpu.busy_percent() < _MAX_CPU_PERCENT:
                    workers += [pool.submit(downloader.run_worker) for _ in workers]
            for worker in workers:
                worker.result()
        finally:
            downloader.stop.set()


class _CpuMeter:
    """Measures how busy the CPUs are that this process may use."""

    def __init__(self) -> None:
        self._process, self._cpus = psutil.Process(), available_cpus()
        self.busy_percent()

    def busy_percent(self) -> float:
        """Returns the use since the last call. A container can be at its limit on an idle host."""
        return max(psutil.cpu_percent(), self._process.cpu_percent() / self._cpus)


class _Downloader:
    """Hands the ranges of one download to its worker threads, and counts their progress."""

    def __init__(
        self, source: Source, files: Sequence[File], folder: Path, progress: Progress
    ) -> None:
        self._source = source
        self._folder = folder
        self._progress = progress
        self._ranges = _split_into_ranges(files)
        self._lock = threading.Lock()
        self._done_bytes, self._total_bytes = 0, total_bytes(files)
        self._dirty_pages = DirtyPageLimiter()
        self.stop = threading.Event()

    def run_worker(self) -> None:
        """Fetches ranges until none is left. A failure stops the other workers too."""
        try:
            while not self.stop.is_set():
                with self._lock:
                    next_range = next(self._ranges, None)
                if next_range is None:
                    return
                self._fetch_range(*next_range)
        except BaseException:
            self.stop.set()
            raise

    def _fetch_range(self, file: File, start: int, end: int) -> None:
        """Fetches one range. A retry continues from the last byte that was written."""
        path = self._folder / file.path
        position = start
        with path.open("r+b") as target:
            preallocate(target.fileno(), start, end)
            target.seek(start)
            for attempt in range(1, MAX_ATTEMPTS + 1):
                try:
                    for chunk in self._source.read(file, position, end):
                        if self.stop.is_set():
                            return
                        if position + len(chunk) > end:
                            raise HeadraceError(f"{file.path} is longer than it was listed")
                        target.write(chunk)
                        position += len(chunk)
                        self._report_progress(len(chunk))
                        self._dirty_pages.add(path, len(chunk))
                    if position < end:
                        raise StoreUnreachable(f"{file.path} ended {end - position} bytes early")
                    return
                except StoreUnreachable as error:
                    if attempt == MAX_ATTEMPTS:
                        raise StoreUnreachable(f"{error} (tried {MAX_ATTEMPTS} times)") from None
                    if self.stop.wait(RETRY_BACKOFF.delay_s(attempt)):
                        return

    def _report_progress(self, new_bytes: int) -> None:
        with self._lock:
            self._done_bytes += new_bytes
            self._progress(self._done_bytes, self._total_bytes)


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


def _split_into_ranges(files: Sequence[File]) -> Iterator[tuple[File, int, int]]:
    """Yields (file, start, end) round-robin over the files, as writers to one file contend."""
    starts_by_file = [range(0, file.size, RANGE_BYTES) for file in files]
    for starts in itertools.zip_longest(*starts_by_file):
        for file, start in zip(files, starts, strict=True):
            if start is not None:
                yield file, start, min(start + RANGE_BYTES, file.size)


def preallocate(descriptor: int, start: int, end: int) -> None:
    """Allocates a range's disk blocks, which makes the writes to it cheaper.

    A failure is ignored: if it matters, the writes fail too. `os.posix_fallocate` is not used,
    because it writes to every block on a file system that cannot preallocate.
    """
    if _FALLOCATE:
        _FALLOCATE(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(end - start))
