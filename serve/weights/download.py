"""Fetches files by parallel ranges, written straight into place, so memory stays flat."""

import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from manifests.errors import HeadraceError
from manifests.quantity import show_bytes
from serve.weights.source import File, Source, Unreachable, total_bytes

RANGE_BYTES = 32 << 20
THREADS = 8
ATTEMPTS = 4

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def require_space(folder: Path, needed_bytes: int, reclaimable_bytes: int = 0) -> None:
    free_bytes = shutil.disk_usage(folder).free + reclaimable_bytes
    if needed_bytes > free_bytes:
        raise HeadraceError(
            f"not enough disk space in {folder}: the weights need {show_bytes(needed_bytes)} "
            f"and {show_bytes(free_bytes)} is free"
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
            for worker in [pool.submit(job.work) for _ in range(THREADS)]:
                worker.result()
        finally:
            job.stop.set()


class _Download:
    def __init__(
        self, source: Source, files: Sequence[File], folder: Path, progress: Progress
    ) -> None:
        self._source, self._folder, self._progress = source, folder, progress
        self._ranges = (
            (file, start, min(start + RANGE_BYTES, file.size))
            for file in files
            for start in range(0, file.size, RANGE_BYTES)
        )
        self._lock = threading.Lock()
        self._done_bytes, self._total_bytes = 0, total_bytes(files)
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
        with (self._folder / file.path).open("r+b") as target:
            target.seek(position)
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    for chunk in self._source.read(file, position, end):
                        if self.stop.is_set():
                            return
                        if position + len(chunk) > end:
                            raise HeadraceError(f"{file.path} is longer than it was listed")
                        position += target.write(chunk)
                        self._count(len(chunk))
                    if position < end:
                        raise Unreachable(f"{file.path} ended {end - position} bytes early")
                    break
                except Unreachable as error:
                    if attempt == ATTEMPTS:
                        raise Unreachable(f"{error} (tried {ATTEMPTS} times)") from None
                    if self.stop.wait(0.1 * 2**attempt):
                        return
            # Unwritten pages count against a container's memory, and a file that is published
            # must survive a power cut.
            target.flush()
            os.fsync(target.fileno())

    def _count(self, size: int) -> None:
        with self._lock:
            self._done_bytes += size
            self._progress(self._done_bytes, self._total_bytes)
