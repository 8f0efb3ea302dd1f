"""Defines the interfaces of a source of weights, and the digest of its listing."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from headrace_core.errors import HeadraceError

CHUNK_BYTES = 1 << 20

Progress = Callable[[int, int], None]  # is called with the bytes done and the bytes in all
MakeRoom = Callable[[int], None]  # returns when the disk has so many bytes free, or raises


class StoreUnreachable(HeadraceError):
    """The store did not answer, or dropped the connection. A retry may succeed."""


class SourceChanged(HeadraceError):
    """A file is no longer the one that was listed."""


@dataclass(frozen=True, order=True)
class File:
    """One file of a listing. The cache stores these fields by position."""

    path: str  # relative, with forward slashes
    size: int
    version: str  # changes whenever the content does


class Source(Protocol):
    """Lists and reads the files of one model in a store."""

    @property
    def name(self) -> str:
        """Returns the name that messages use."""

    @property
    def identity(self) -> str:
        """Returns a key that tells this source from one of the same name on another server."""

    def list_files(self) -> list[File]: ...

    def read(self, file: File, start: int, end: int) -> Iterator[bytes]:
        """Yields the bytes from `start` up to `end`, of exactly the version that was listed."""


@runtime_checkable
class PackedSource(Protocol):
    """Unpacks one model from archives, whose files are known only once they have been read."""

    @property
    def name(self) -> str:
        """Returns the name that messages use."""

    @property
    def identity(self) -> str:
        """Returns a key that tells this source from one of the same name on another server."""

    def list_archives(self) -> list[File]:
        """Returns the archives, whose versions together decide every file of the model."""

    def unpack(
        self, archives: Sequence[File], folder: Path, progress: Progress, make_room: MakeRoom
    ) -> list[File]:
        """Writes the model's files into an empty folder, and returns them."""


def digest_of(files: Sequence[File]) -> str:
    """Returns the hash of a listing. It names a model in the cache, so it must never change."""
    listing = [[file.path, file.size, file.version] for file in sorted(files)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def total_bytes(files: Sequence[File]) -> int:
    return sum(file.size for file in files)
