"""Gives a replica's compile cache to its siblings, and takes one from them.

A cache is a few folders. What is directly inside one is an *entry*, which is taken whole or not at
all, and never replaces one that is here.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, TypeAdapter

from serve.engines.compile_cache import CompileCache
from serve.protocol import ProtocolModel
from serve.replica.siblings.client import SiblingClient, SiblingFailed
from serve.replica.siblings.pacer import Pacer
from serve.replica.siblings.server import FilePart
from serve.weights.source import CHUNK_BYTES

log = logging.getLogger(__name__)
_MAX_FILES = 20_000
_MAX_BYTES = 2 << 30
_MAX_TAKE_S = 60  # past this, compiling is likely to be quicker
_STAGING_PREFIX = ".incoming-"
_ABANDONED_AFTER_S = 3600


def _inside_a_folder(path: str) -> str:
    if "\0" in path or {"", ".", ".."}.intersection(path.split("/")):
        raise ValueError("it leads out of the cache")
    return path


class CompiledFile(ProtocolModel):
    folder: str  # its name in the `CompileCache`
    path: Annotated[str, AfterValidator(_inside_a_folder)]
    size: int = Field(ge=0, le=_MAX_BYTES)
    sha256: str
    mtime_ns: int = Field(ge=0, lt=1 << 63)  # ninja rebuilds what is older than its sources

    @property
    def entry(self) -> tuple[str, str]:
        return self.folder, self.path.partition("/")[0]


_INDEX: TypeAdapter[list[CompiledFile]] = TypeAdapter(
    Annotated[list[CompiledFile], Field(max_length=_MAX_FILES)]
)


class OfferedCache:
    """A compile cache as it was when its engine had warmed up."""

    def __init__(self, cache: CompileCache, pacer: Pacer) -> None:
        self.key, self._folders = cache
        self._files: list[CompiledFile] = []
        total_bytes = 0
        for name, paths in _entries(cache):
            with suppress(OSError):  # another replica is writing it
                size = sum(path.stat().st_size for path in paths)
                if total_bytes + size <= _MAX_BYTES and len(self._files) + len(paths) <= _MAX_FILES:
                    self._files += [self._describe(name, path, pacer) for path in paths]
                    total_bytes += size
        self.index = _INDEX.dump_json(self._files)

    def open_file(self, number: int) -> FilePart:
        file = self._files[number]
        return FilePart((self._folders[file.folder] / file.path).open("rb"), 0, file.size)

    def _describe(self, name: str, path: Path, pacer: Pacer) -> CompiledFile:
        digest, stat = hashlib.sha256(), path.stat()
        with path.open("rb") as stream:
            for _ in range(0, stat.st_size, CHUNK_BYTES):
                with pacer.step():
                    digest.update(stream.read(CHUNK_BYTES))
        return CompiledFile(
            folder=name,
            path=path.relative_to(self._folders[name]).as_posix(),
            size=stat.st_size,
            sha256=digest.hexdigest(),
            mtime_ns=stat.st_mtime_ns,
        )


def _entries(cache: CompileCache) -> Iterator[tuple[str, list[Path]]]:
    """Yields the ordinary files of each entry, with the name of its folder."""
    for name, folder in cache.folders.items():
        for entry in sorted(folder.glob("*")):
            if not entry.is_symlink() and not entry.name.startswith(_STAGING_PREFIX):
                paths = sorted(entry.rglob("*")) if entry.is_dir() else [entry]
                yield name, [path for path in paths if path.is_file() and not path.is_symlink()]


def take_cache(cache: CompileCache, client: SiblingClient, url: str, index: bytes) -> int:
    """Fetches the entries of a sibling's index that are missing here, and returns how many."""
    files = _INDEX.validate_json(index)
    if sum(file.size for file in files) > _MAX_BYTES:
        raise ValueError("the cache is too large")
    entries: dict[tuple[str, str], dict[int, CompiledFile]] = {}
    for number, file in enumerate(files):
        entries.setdefault(file.entry, {})[number] = file
    for folder in cache.folders.values():
        _remove_abandoned(folder)
    taken, deadline_s = 0, time.monotonic() + _MAX_TAKE_S
    for (name, entry), numbered in entries.items():
        if name not in cache.folders or os.path.lexists(cache.folders[name] / entry):
            continue
        try:
            cache.folders[name].mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory("", _STAGING_PREFIX, cache.folders[name]) as staging:
                for number, file in numbered.items():
                    if time.monotonic() > deadline_s:
                        return taken
                    chunks = client.read(url, f"/compiled/{cache.key}/{number}", file.size)
                    _write(Path(staging, file.path), file, chunks)
                Path(staging, entry).rename(cache.folders[name] / entry)
            taken += 1
        except (SiblingFailed, OSError) as error:
            log.warning("%s/%s of a sibling's compile cache is left out: %s", name, entry, error)
    return taken


def _write(path: Path, file: CompiledFile, chunks: Iterator[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as target:
        for chunk in chunks:
            digest.update(chunk)
            target.write(chunk)
    if digest.hexdigest() != file.sha256:
        raise SiblingFailed(f"{file.path} does not match its SHA-256")
    os.utime(path, ns=(file.mtime_ns, file.mtime_ns))


def _remove_abandoned(folder: Path) -> None:
    for staging in folder.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):
            if time.time() - staging.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(staging)
