"""Implements the weight cache that a machine's replicas share.

    ROOT/v1/models/DIGEST/files/      a complete model; the folder appears by one rename
    ROOT/v1/models/DIGEST/index.json  the files' paths, sizes and versions; touched on each use
    ROOT/v1/models/DIGEST/unsynced    exists until the files have reached the disk
    ROOT/v1/models/DIGEST/archives.json  for a model image, its layers; DIGEST is then theirs
    ROOT/v1/partial/DIGEST/           a download in progress
    ROOT/v1/sources/HASH              the digest that a source last had
    ROOT/v1/locks/                    `flock` files, which the kernel unlocks when a process dies

There are three kinds of lock. Users of a model take DIGEST.use shared and eviction takes it
exclusive, so nothing in use is removed. DIGEST.fetch lets one process download while the others
wait. `space` lets one process at a time evict models and claim disk space.
"""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path

from headrace_core.errors import BadInput
from headrace_core.units import parse_quantity
from serve.cache_folder import cache_folder
from serve.weights.download import download, require_space, translate_disk_errors
from serve.weights.fsync import mark_unsynced, may_have_lost_writes, sync_in_background
from serve.weights.source import File, PackedSource, Progress, Source, digest_of, total_bytes

_FORMAT_VERSION = "v1"
_DEFAULT_MAX_SIZE = "200Gi"
_LOCK_POLL_S = 0.1
_ARCHIVES = "archives.json"


class WeightCache:
    """Stores models by the digest of their listing, and evicts the least recently used."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root / _FORMAT_VERSION
        self._max_bytes = max_bytes
        with translate_disk_errors(root):
            for name in ("models", "partial", "sources", "locks"):
                (self._root / name).mkdir(parents=True, exist_ok=True)

    @classmethod
    def from_environment(cls) -> "WeightCache":
        try:
            max_bytes = parse_quantity(os.environ.get("HEADRACE_CACHE_SIZE") or _DEFAULT_MAX_SIZE)
        except ValueError as error:
            raise BadInput(f"HEADRACE_CACHE_SIZE: {error}") from None
        return cls(cache_folder() / "weights", int(max_bytes))

    @contextmanager
    def pin(self, source: Source, files: Sequence[File], progress: Progress) -> Iterator[Path]:
        """Yields a folder with these files, downloaded if need be, and keeps it from eviction."""
        entry = self._root / "models" / digest_of(files)

        def fetch_if_missing() -> None:
            if not _is_intact(entry, files):
                self._fetch(source, files, entry, progress)

        with self._use(source, entry, total_bytes(files), progress, fetch_if_missing):
            yield entry / "files"

    @contextmanager
    def pin_unpacked(
        self, source: PackedSource, archives: Sequence[File], progress: Progress
    ) -> Iterator[tuple[Path, list[File]]]:
        """Is `pin` for what these archives hold. It yields the folder and its files."""
        entry = self._root / "models" / digest_of(archives)

        def unpack_if_missing() -> None:
            if not _intact_files(entry):
                self._unpack(source, archives, entry, progress)

        with self._use(source, entry, total_bytes(archives), progress, unpack_if_missing):
            yield entry / "files", _read_index(entry)

    @contextmanager
    def _use(
        self,
        source: Source | PackedSource,
        entry: Path,
        download_bytes: int,
        progress: Progress,
        complete: Callable[[], None],
    ) -> Iterator[None]:
        """Keeps an entry from eviction, after one process at a time has called `complete`."""
        digest = entry.name

        def report_other_download() -> None:
            done_bytes = _bytes_on_disk(self._root / "partial" / digest)
            progress(min(done_bytes, download_bytes), download_bytes)

        with self._lock(f"{digest}.use", fcntl.LOCK_SH):
            with translate_disk_errors(self._root):
                with self._lock(f"{digest}.fetch", fcntl.LOCK_EX, report_other_download):
                    complete()
                (entry / "index.json").touch()
                self._source_record(source).write_text(digest)
            sync_in_background(entry)
            progress(download_bytes, download_bytes)
            yield

    def last_listing(self, source: Source | PackedSource) -> list[File] | None:
        """Returns the files or archives that the source last had, if they are still cached."""
        with suppress(OSError):
            entry = self._root / "models" / self._source_record(source).read_text()
            if files := _intact_files(entry):
                return _read_index(entry, _ARCHIVES) or files
        return None

    def _source_record(self, source: Source | PackedSource) -> Path:
        return self._root / "sources" / hashlib.sha256(source.identity.encode()).hexdigest()

    def _fetch(
        self, source: Source, files: Sequence[File], entry: Path, progress: Progress
    ) -> None:
        with self._partial(entry) as partial:
            with self._lock("space", fcntl.LOCK_EX):
                (partial / "files").mkdir(parents=True)
                missing = self._link_cached_files(files, partial / "files")
                self._free_space(total_bytes(files), total_bytes(missing))
                _write_index(partial, files)
            mark_unsynced(partial)
            linked_bytes = total_bytes(files) - total_bytes(missing)
            download(
                source,
                missing,
                partial / "files",
                lambda done, total: progress(linked_bytes + done, linked_bytes + total),
            )

    def _unpack(
        self, source: PackedSource, archives: Sequence[File], entry: Path, progress: Progress
    ) -> None:
        """Unpacks into an entry. Until its files are known, the archives stand for their size."""

        def make_room(needed_bytes: int) -> None:
            if shutil.disk_usage(self._root).free < needed_bytes:
                with self._lock("space", fcntl.LOCK_EX):
                    _write_index(partial, [])  # the estimate has proved too low
                    self._free_space(0, needed_bytes)

        with self._partial(entry) as partial:
            with self._lock("space", fcntl.LOCK_EX):
                (partial / "files").mkdir(parents=True)
                self._free_space(total_bytes(archives), total_bytes(archives))
                _write_index(partial, archives)
            mark_unsynced(partial)
            files = source.unpack(archives, partial / "files", progress, make_room)
            _write_index(partial, archives, _ARCHIVES)
            with self._lock("space", fcntl.LOCK_EX):
                _write_index(partial, [])
                self._free_space(total_bytes(files), 0)
                _write_index(partial, files)

    @contextmanager
    def _partial(self, entry: Path) -> Iterator[Path]:
        """Yields a path in partial/, and renames it to `entry` once it has been filled."""
        partial = self._root / "partial" / entry.name
        for leftover in (partial, entry):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            yield partial
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _link_cached_files(self, files: Sequence[File], folder: Path) -> list[File]:
        """Hard-links the files that another entry has, and returns those that are still missing."""
        missing = set(files)
        for entry in (self._root / "models").iterdir():
            for file in missing.intersection(_read_index(entry)):
                with suppress(OSError):
                    if _is_intact(entry, [file]):
                        (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                        (folder / file.path).hardlink_to(entry / "files" / file.path)
                        missing.remove(file)
        return sorted(missing)

    def _free_space(self, model_bytes: int, download_bytes: int) -> None:
        """Evicts the least recently used models until a new one fits the size limit and the disk.

        Only models that are in use can take the cache past its limit.
        """
        for partial in (self._root / "partial").iterdir():
            self._try_evict(partial)  # which succeeds for those whose process has died
        partial_sizes = _listed_sizes(self._root / "partial")
        model_sizes = _listed_sizes(self._root / "models")
        needed_bytes = download_bytes + sum(
            max(0, size - _bytes_on_disk(partial)) for partial, size in partial_sizes.items()
        )
        cached_bytes = sum(model_sizes.values())
        excess_bytes = cached_bytes + sum(partial_sizes.values()) + model_bytes - self._max_bytes
        # A model that would not fit even in an empty cache is no reason to empty it.
        require_space(self._root, needed_bytes, reclaimable_bytes=cached_bytes)
        for entry in sorted(model_sizes, key=_last_used_ns):
            must_evict = excess_bytes > 0 or shutil.disk_usage(self._root).free < needed_bytes
            if must_evict and self._try_evict(entry):
                excess_bytes -= model_sizes[entry]
        require_space(self._root, needed_bytes)

    def _try_evict(self, entry: Path) -> bool:
        """Removes an entry unless it is in use. Returns whether it did."""
        try:
            with self._lock(f"{entry.name}.use", fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(entry, ignore_errors=True)
        except BlockingIOError:
            return False
        return True

    @contextmanager
    def _lock(
        self, name: str, mode: int, while_waiting: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Takes a file lock. With `while_waiting`, it polls and calls that between tries."""
        with translate_disk_errors(self._root):
            file = (self._root / "locks" / name).open("a")
        with file:
            if while_waiting is None:
                fcntl.flock(file, mode)
            else:
                while not _try_lock(file.fileno(), mode):
                    while_waiting()
                    time.sleep(_LOCK_POLL_S)
            yield


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_index(entry: Path, files: Sequence[File], name: str = "index.json") -> None:
    (entry / name).write_text(json.dumps([astuple(file) for file in files]))


def _read_index(entry: Path, name: str = "index.json") -> list[File]:
    try:
        return [File(*row) for row in json.loads((entry / name).read_text())]
    except (OSError, ValueError):
        return []


def _listed_sizes(folder: Path) -> dict[Path, int]:
    """Returns the bytes that each entry of the folder has when complete, by its index."""
    return {entry: total_bytes(_read_index(entry)) for entry in folder.iterdir()}


def _is_intact(entry: Path, files: Sequence[File]) -> bool:
    """Returns whether the entry has these files at their full size, and none can have lost data."""
    try:
        sizes_match = all((entry / "files" / f.path).stat().st_size == f.size for f in files)
        return sizes_match and not may_have_lost_writes(entry)
    except OSError:
        return False


def _intact_files(entry: Path) -> list[File]:
    """Returns the files of an entry's index, or none if any of them is damaged."""
    files = _read_index(entry)
    return files if _is_intact(entry, files) else []


def _last_used_ns(entry: Path) -> int:
    index = entry / "index.json"
    return index.stat().st_mtime_ns if index.exists() else 0


def _bytes_on_disk(folder: Path) -> int:
    """Counts allocated blocks, not file sizes, since ranges arrive out of order and leave holes."""
    try:
        return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())
    except OSError:  # the download has finished, and its folder was renamed
        return 0
