"""Implements the weight cache that a machine's replicas share.

    ROOT/v1/models/DIGEST/files/      a complete model; the folder appears by one rename
    ROOT/v1/models/DIGEST/index.json  the files' paths, sizes and versions; touched on each use
    ROOT/v1/models/DIGEST/unsynced    exists until the files have reached the disk
    ROOT/v1/models/DIGEST/archives.json  for a model image, its layers; DIGEST is then theirs
    ROOT/v1/models/DIGEST/journal/    each range's CRC-32 and each file's check, if they are known
    ROOT/v1/partial/DIGEST/           a download that is in progress, or can be resumed
    ROOT/v1/partial/DIGEST/source     the HASH of the source that it is from
    ROOT/v1/sources/HASH              the digest that a source last had
    ROOT/v1/sources/HASH.json         that digest, and the listing from which its files were chosen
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
from typing import BinaryIO

from headrace_core.errors import BadInput
from headrace_core.units import parse_quantity
from serve.cache_folder import cache_folder
from serve.weights.disk import bytes_on_disk, require_space, translate_disk_errors
from serve.weights.download import download
from serve.weights.fsync import mark_unsynced, may_have_lost_writes, sync_in_background
from serve.weights.ranges import JOURNAL_FOLDER, Journal, Range
from serve.weights.retry import Retries
from serve.weights.source import File, PackedSource, Progress, Source, digest_of, total_bytes
from serve.weights.staging import is_abandoned, kept_for_resuming
from serve.weights.supplier import Supplier

_FORMAT_VERSION = "v1"
_DEFAULT_MAX_SIZE = "200Gi"
_LOCK_POLL_S = 0.1
_ARCHIVES = "archives.json"
_SOURCE = "source"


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
    def pin(
        self,
        source: Source,
        files: Sequence[File],
        progress: Progress,
        retries: Retries,
        supplier: Supplier | None,
    ) -> Iterator[Path]:
        """Yields a folder with these files, downloaded if need be, and keeps it from eviction."""
        entry = self._root / "models" / digest_of(files)

        def fetch_if_missing() -> None:
            if not _is_intact(entry, files):
                self._fetch(source, files, entry, progress, retries, supplier)

        with self._use(source, entry, total_bytes(files), progress, fetch_if_missing):
            yield entry / "files"

    @contextmanager
    def pin_unpacked(
        self, source: PackedSource, archives: Sequence[File], progress: Progress, retries: Retries
    ) -> Iterator[tuple[Path, list[File]]]:
        """Is `pin` for what these archives hold. It yields the folder and its files."""
        entry = self._root / "models" / digest_of(archives)

        def unpack_if_missing() -> None:
            if not _intact_files(entry):
                self._unpack(source, archives, entry, progress, retries)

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
            done_bytes = bytes_on_disk(self._root / "partial" / digest)
            progress(min(done_bytes, download_bytes), download_bytes)

        with self._lock(f"{digest}.use", fcntl.LOCK_SH):
            with translate_disk_errors(self._root):
                self._remove_abandoned()
                with self._lock(f"{digest}.fetch", fcntl.LOCK_EX, report_other_download):
                    complete()
                (entry / "index.json").touch()
                self._source_record(source).write_text(digest)
            sync_in_background(entry)
            progress(download_bytes, download_bytes)
            yield

    def record_listing(self, source: Source, listing: Sequence[File], digest: str) -> None:
        """Keeps the whole listing of a source, from which the entry `digest` was chosen."""
        record = {"digest": digest, "files": [astuple(file) for file in listing]}
        with translate_disk_errors(self._root):
            self._source_record(source).with_suffix(".json").write_text(json.dumps(record))

    def last_listing(self, source: Source | PackedSource) -> list[File]:
        """Returns the files that the source last had, or its archives if they are still cached."""
        try:
            digest = self._source_record(source).read_text()
        except OSError:
            return []
        with suppress(OSError, ValueError):
            record = json.loads(self._source_record(source).with_suffix(".json").read_text())
            if record["digest"] == digest:
                return [File(*row) for row in record["files"]]
        entry = self._root / "models" / digest
        files = _intact_files(entry)
        return files and (_read_index(entry, _ARCHIVES) or files)

    def has_partial(self, source: Source | PackedSource) -> bool:
        return bool(self._partials_of(source))

    def find(self, files: Sequence[File]) -> dict[File, Path]:
        """Returns, for each of these files that is cached, an entry that has it."""
        wanted = set(files)
        return {
            file: entry
            for entry in (self._root / "models").iterdir()
            for file in wanted.intersection(_read_index(entry))
            if _is_intact(entry, [file])
        }

    def held_ranges(self, digest: str, files: Sequence[File]) -> dict[Range, int | None]:
        """Returns the whole ranges of a partial or complete entry, each with any known CRC-32."""
        entry, partial = self._root / "models" / digest, self._root / "partial" / digest
        held: dict[Range, int | None] = {}
        for file in files:
            is_complete = _is_intact(entry, [file])
            for part, arrived in Journal(entry if is_complete else partial, file).read().items():
                if arrived.size == part.size:
                    held[part] = arrived.crc32
                elif is_complete:
                    held[part] = None
        return held

    def open_file(self, digest: str, file: File) -> BinaryIO:
        """Opens a file of a partial or complete entry, in which only held ranges may be read."""
        try:
            return (self._root / "partial" / digest / "files" / file.path).open("rb")
        except FileNotFoundError:
            return (self._root / "models" / digest / "files" / file.path).open("rb")

    def entries(self) -> Iterator[tuple[Path, list[File]]]:
        """Yields each complete entry and its files, and keeps it from eviction meanwhile."""
        for entry in sorted((self._root / "models").iterdir()):
            with self._lock(f"{entry.name}.use", fcntl.LOCK_SH):
                if files := _read_index(entry):
                    yield entry, files

    def _source_record(self, source: Source | PackedSource) -> Path:
        return self._root / "sources" / hashlib.sha256(source.identity.encode()).hexdigest()

    def _partials_of(self, source: Source | PackedSource) -> list[Path]:
        partials = []
        for partial in (self._root / "partial").iterdir():
            with suppress(OSError):
                if (partial / _SOURCE).read_text() == self._source_record(source).name:
                    partials.append(partial)
        return partials

    def _fetch(
        self,
        source: Source,
        files: Sequence[File],
        entry: Path,
        progress: Progress,
        retries: Retries,
        supplier: Supplier | None,
    ) -> None:
        partial = self._root / "partial" / entry.name
        with kept_for_resuming(partial):
            with self._lock("space", fcntl.LOCK_EX):
                for name in ("files", JOURNAL_FOLDER):
                    (partial / name).mkdir(parents=True, exist_ok=True)
                self._adopt_partials(source, files, partial)
                (partial / _SOURCE).write_text(self._source_record(source).name)
                missing = self._link_cached_files(files, partial)
                shutil.rmtree(entry, ignore_errors=True)  # its sound files have been linked
                _write_index(partial, [])
                model_bytes = total_bytes(files)
                self._free_space(model_bytes, model_bytes - bytes_on_disk(partial / "files"))
                _write_index(partial, files)
            mark_unsynced(partial)
            linked_bytes = model_bytes - total_bytes(missing)

            def report(done_bytes: int, missing_bytes: int) -> None:
                progress(linked_bytes + done_bytes, linked_bytes + missing_bytes)

            download(source, missing, partial, report, retries, supplier)
            partial.rename(entry)

    def _unpack(
        self,
        source: PackedSource,
        archives: Sequence[File],
        entry: Path,
        progress: Progress,
        retries: Retries,
    ) -> None:
        """Unpacks into an entry. Until its files are known, the archives stand for their size."""

        def make_room(needed_bytes: int) -> None:
            if shutil.disk_usage(self._root).free < needed_bytes:
                with self._lock("space", fcntl.LOCK_EX):
                    _write_index(partial, [])  # the estimate has proved too low
                    self._free_space(0, needed_bytes)

        partial = self._root / "partial" / entry.name
        for leftover in (partial, entry):
            shutil.rmtree(leftover, ignore_errors=True)
        with kept_for_resuming(partial):
            with self._lock("space", fcntl.LOCK_EX):
                (partial / "files").mkdir(parents=True)
                self._free_space(total_bytes(archives), total_bytes(archives))
                _write_index(partial, archives)
            mark_unsynced(partial)
            files = source.unpack(archives, partial / "files", progress, make_room, retries)
            _write_index(partial, archives, _ARCHIVES)
            with self._lock("space", fcntl.LOCK_EX):
                _write_index(partial, [])
                self._free_space(total_bytes(files), 0)
                _write_index(partial, files)
            partial.rename(entry)

    def _adopt_partials(self, source: Source, files: Sequence[File], partial: Path) -> None:
        """Takes the unchanged files from stopped downloads of this source, and removes the rest."""
        for other in self._partials_of(source):
            with self._unused(other) as is_unused:
                if is_unused:
                    for file in set(files).intersection(_read_index(other)):
                        if not (partial / "files" / file.path).exists():
                            _link(file, other, partial)
                    shutil.rmtree(other, ignore_errors=True)

    def _link_cached_files(self, files: Sequence[File], partial: Path) -> list[File]:
        """Hard-links the files that an entry has, and returns those that are still missing."""
        linked = {file for file, entry in self.find(files).items() if _link(file, entry, partial)}
        return [file for file in files if file not in linked]

    def _remove_abandoned(self) -> None:
        for partial in (self._root / "partial").iterdir():
            if is_abandoned(partial):
                self._try_evict(partial)

    def _free_space(self, model_bytes: int, download_bytes: int) -> None:
        """Evicts until a new model fits the size limit and the disk.

        Stopped downloads go first, and then the least recently used models. Only models that are
        in use can take the cache past its limit.
        """
        needed_bytes, running_bytes, stopped_sizes = download_bytes, 0, {}
        for partial, size in _listed_sizes(self._root / "partial").items():
            with self._unused(partial) as is_stopped:
                if is_stopped:
                    stopped_sizes[partial] = bytes_on_disk(partial)
                else:
                    running_bytes += size
                    needed_bytes += max(0, size - bytes_on_disk(partial))
        model_sizes = _listed_sizes(self._root / "models")
        sizes = stopped_sizes | model_sizes
        excess_bytes = sum(sizes.values()) + running_bytes + model_bytes - self._max_bytes
        # A model that would not fit even in an empty cache is no reason to empty it.
        require_space(self._root, needed_bytes, reclaimable_bytes=sum(sizes.values()))
        for entry in (*stopped_sizes, *sorted(model_sizes, key=_last_used_ns)):
            must_evict = excess_bytes > 0 or shutil.disk_usage(self._root).free < needed_bytes
            if must_evict and self._try_evict(entry):
                excess_bytes -= sizes[entry]
        require_space(self._root, needed_bytes)

    def _try_evict(self, entry: Path) -> bool:
        """Removes an entry unless it is in use. Returns whether it did."""
        with self._unused(entry) as is_unused:
            if is_unused:
                shutil.rmtree(entry, ignore_errors=True)
            return is_unused

    @contextmanager
    def _unused(self, entry: Path) -> Iterator[bool]:
        """Yields whether nobody uses an entry. If so, nobody can begin to meanwhile."""
        with (self._root / "locks" / f"{entry.name}.use").open("a") as file:
            yield _try_lock(file.fileno(), fcntl.LOCK_EX)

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


def _link(file: File, entry: Path, partial: Path) -> bool:
    """Gives `partial` an entry's file and its journal. Returns False if it cannot be linked."""
    path, link = partial / "files" / file.path, partial / "link"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.hardlink_to(entry / "files" / file.path)
        Journal(partial, file).copy_from(Journal(entry, file))
        link.replace(path)
        link.unlink(missing_ok=True)  # a rename between two links to one file does nothing
    except OSError:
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
