"""The weight cache that a machine's replicas share.

    ROOT/v1/models/DIGEST/files/      a whole model; the folder appears by one rename
    ROOT/v1/models/DIGEST/index.json  its files' paths, sizes and versions; touched on each use
    ROOT/v1/models/DIGEST/unsynced    there until the files have reached the disk
    ROOT/v1/partial/DIGEST/           a download under way
    ROOT/v1/sources/HASH              the digest that a source last had
    ROOT/v1/locks/                    `flock` files, which the kernel frees when a holder dies

Users hold DIGEST.use shared and eviction needs it exclusive, so nothing in use is removed.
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
from serve.weights.download import Progress, disk_errors, download, require_space
from serve.weights.durable import mark_unsynced, may_be_torn, sync_in_background
from serve.weights.source import File, Source, digest_of, total_bytes

FORMAT = "v1"
DEFAULT_CAP = "200Gi"


class Cache:
    def __init__(self, root: Path, cap_bytes: int) -> None:
        self._root = root / FORMAT
        self._cap_bytes = cap_bytes
        with disk_errors(root):
            for name in ("models", "partial", "sources", "locks"):
                (self._root / name).mkdir(parents=True, exist_ok=True)

    @classmethod
    def from_environment(cls) -> "Cache":
        try:
            cap = parse_quantity(os.environ.get("HEADRACE_CACHE_SIZE") or DEFAULT_CAP)
        except ValueError as error:
            raise BadInput(f"HEADRACE_CACHE_SIZE: {error}") from None
        return cls(cache_folder() / "weights", int(cap))

    @contextmanager
    def hold(self, source: Source, files: Sequence[File], progress: Progress) -> Iterator[Path]:
        """The folder with these files, fetched if need be, and safe from eviction meanwhile."""
        digest = digest_of(files)
        entry = self._root / "models" / digest
        total = total_bytes(files)

        def watch_other_download() -> None:
            progress(min(total, _bytes_on_disk(self._root / "partial" / digest)), total)

        with self._lock(f"{digest}.use", fcntl.LOCK_SH):
            with disk_errors(self._root):
                with self._lock(f"{digest}.fetch", fcntl.LOCK_EX, watch_other_download):
                    if not _is_whole(entry, files):
                        self._fetch(source, files, entry, progress)
                (entry / "index.json").touch()
                self._source_record(source).write_text(digest)
            sync_in_background(entry)
            progress(total, total)
            yield entry / "files"

    def last_listing(self, source: Source) -> list[File] | None:
        """What the source held when it was last used, if that is still here."""
        with suppress(OSError):
            entry = self._root / "models" / self._source_record(source).read_text()
            if (files := _index(entry)) and _is_whole(entry, files):
                return files
        return None

    def _source_record(self, source: Source) -> Path:
        return self._root / "sources" / hashlib.sha256(source.identity.encode()).hexdigest()

    def _fetch(
        self, source: Source, files: Sequence[File], entry: Path, progress: Progress
    ) -> None:
        partial = self._root / "partial" / entry.name
        for leftover in (partial, entry):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            with self._lock("space", fcntl.LOCK_EX):
                (partial / "files").mkdir(parents=True)
                missing = self._link_known(files, partial / "files")
                self._make_room(total_bytes(files), total_bytes(missing))
                (partial / "index.json").write_text(json.dumps([astuple(f) for f in files]))
            mark_unsynced(partial)
            linked_bytes = total_bytes(files) - total_bytes(missing)
            download(
                source,
                missing,
                partial / "files",
                lambda done, total: progress(linked_bytes + done, linked_bytes + total),
            )
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _link_known(self, files: Sequence[File], folder: Path) -> list[File]:
        """Reuses files that another entry has, and returns the rest."""
        missing = set(files)
        for entry in (self._root / "models").iterdir():
            for file in missing.intersection(_index(entry)):
                with suppress(OSError):
                    if _is_whole(entry, [file]):
                        (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                        (folder / file.path).hardlink_to(entry / "files" / file.path)
                        missing.remove(file)
        return sorted(missing)

    def _make_room(self, model_bytes: int, download_bytes: int) -> None:
        """Evicts the least recently used. Only what is in use can take the cache past its cap."""
        for abandoned in (self._root / "partial").iterdir():
            self._evict(abandoned)
        under_way = {p: total_bytes(_index(p)) for p in (self._root / "partial").iterdir()}
        needed_bytes = download_bytes + sum(
            max(0, size - _bytes_on_disk(partial)) for partial, size in under_way.items()
        )
        sizes = {entry: total_bytes(_index(entry)) for entry in (self._root / "models").iterdir()}
        excess_bytes = sum(sizes.values()) + sum(under_way.values()) + model_bytes - self._cap_bytes
        # A model that would not fit even in an empty cache is no reason to empty it.
        require_space(self._root, needed_bytes, reclaimable_bytes=sum(sizes.values()))
        for entry in sorted(sizes, key=_last_used):
            crowded = excess_bytes > 0 or shutil.disk_usage(self._root).free < needed_bytes
            if crowded and self._evict(entry):
                excess_bytes -= sizes[entry]
        require_space(self._root, needed_bytes)

    def _evict(self, entry: Path) -> bool:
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
        with disk_errors(self._root):
            file = (self._root / "locks" / name).open("a")
        with file:
            while while_waiting:
                with suppress(BlockingIOError):
                    fcntl.flock(file, mode | fcntl.LOCK_NB)
                    break
                while_waiting()
                time.sleep(0.1)
            else:
                fcntl.flock(file, mode)
            yield


def _index(entry: Path) -> list[File]:
    try:
        return [File(*row) for row in json.loads((entry / "index.json").read_text())]
    except (OSError, ValueError):
        return []


def _is_whole(entry: Path, files: Sequence[File]) -> bool:
    try:
        sized = all((entry / "files" / file.path).stat().st_size == file.size for file in files)
        return sized and not may_be_torn(entry)
    except OSError:
        return False


def _last_used(entry: Path) -> int:
    index = entry / "index.json"
    return index.stat().st_mtime_ns if index.exists() else 0


def _bytes_on_disk(folder: Path) -> int:
    """Counts blocks, because ranges arrive out of order and leave holes."""
    try:
        return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())
    except OSError:  # it was published meanwhile
        return 0
