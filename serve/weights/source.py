"""What every store of weights offers."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from headrace_core.errors import HeadraceError
from serve.weights.splice import Piped

CHUNK_BYTES = 1 << 20


class StoreUnreachable(HeadraceError):
    """The store did not answer, or broke off. Asking again may help."""


class SourceChanged(HeadraceError):
    """A file is no longer the one that was listed."""


@dataclass(frozen=True, order=True)
class File:
    path: str  # relative, with forward slashes
    size: int
    version: str  # changes whenever the content does


class Source(Protocol):
    @property
    def name(self) -> str:
        """For messages."""

    @property
    def identity(self) -> str:
        """Tells this source from one of the same name on another server."""

    def list_files(self) -> list[File]: ...

    def read(self, file: File, start: int, end: int) -> Iterator[bytes | Piped]:
        """Bytes `start` up to `end` of exactly the listed version."""


def digest_of(files: Sequence[File]) -> str:
    listing = [[file.path, file.size, file.version] for file in sorted(files)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def total_bytes(files: Sequence[File]) -> int:
    return sum(file.size for file in files)
