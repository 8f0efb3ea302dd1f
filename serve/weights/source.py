"""Defines the interfaces of a source of weights, and the digest of its listing."""

import base64
import hashlib
import json
import re
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from headrace_core.errors import BadInput, HeadraceError

if TYPE_CHECKING:
    from serve.weights.retry import Retries

CHUNK_BYTES = 256 << 10  # a kill loses up to this much of each connection's work
MAX_REASON_CHARACTERS = 500  # of a store's own words in an error

Progress = Callable[[int, int], None]  # is called with the bytes done and the bytes in all
MakeRoom = Callable[[int], None]  # returns when the disk has so many bytes free, or raises


class StoreUnreachable(HeadraceError):
    """The store did not answer, or dropped the connection. A retry may succeed."""


class StoreSwitchedOff(StoreUnreachable):
    """A setting forbids asking the store. A cached copy may serve, but no retry can succeed."""


class StoreBusy(StoreUnreachable):
    """The store answered that it cannot serve now, and its headers may say for how long."""

    def __init__(self, message: str, headers: Mapping[str, str]) -> None:
        super().__init__(message)
        self.retry_after_s = parse_retry_after_s(headers, time.time())


def is_busy_status(status: int) -> bool:
    """Returns whether an HTTP status asks for a later try. 501 means that none will succeed."""
    return status in (408, 429) or (status >= 500 and status != 501)


def parse_retry_after_s(headers: Mapping[str, str], now_s: float) -> float:
    """Returns the wait that Retry-After or a used-up RateLimit asks for, or else 0."""
    fields = {name.lower(): value for name, value in headers.items()}
    text = fields.get("retry-after", "").strip()
    waits_s = [0.0]
    waits_s += map(float, re.findall(r"\br=0 *; *t=([0-9]{1,9})", fields.get("ratelimit", "")))
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        waits_s.append(float(text))
    else:
        with suppress(ValueError, OverflowError):
            waits_s.append(parsedate_to_datetime(text).timestamp() - now_s)
    return max(waits_s)


class BadCredentials(BadInput):
    """This process has no credentials that would let it see the model."""


class SourceChanged(HeadraceError):
    """A file is no longer the one that was listed."""


@dataclass(frozen=True, order=True)
class File:
    """One file of a listing. The cache stores these fields by position."""

    path: str  # relative, with forward slashes
    size: int
    version: str  # changes whenever the content does


ReadFile = Callable[[File], bytes]  # returns the whole of a small file
# Is called with a source's listing and its name, and returns the files to fetch.
Select = Callable[[list[File], str, ReadFile], list[File]]
Algorithm = Literal["crc32", "crc32c", "crc64nvme", "md5", "sha1", "sha256", "sha512", "git-sha1"]
DIGEST_BYTES = {
    "crc32": 4,
    "crc32c": 4,
    "crc64nvme": 8,
    "md5": 16,
    "sha1": 20,
    "sha256": 32,
    "sha512": 64,
    "git-sha1": 20,
}


@dataclass(frozen=True)
class Checksum:
    """A hash that a store gives for a file. The cache stores these fields by name."""

    algorithm: Algorithm
    hex: str
    part_bytes: int = 0  # if set, `hex` is the hash of the hashes of parts of this size, as in S3
    advice: str = ""  # what to do if the file never matches

    @classmethod
    def from_base64(cls, algorithm: Algorithm, text: str | None) -> "Checksum | None":
        """Decodes a header's value. Returns None if it is no hash of that kind."""
        try:
            digest = base64.b64decode(text or "", validate=True)
        except ValueError:
            return None
        return cls(algorithm, digest.hex()) if len(digest) == DIGEST_BYTES[algorithm] else None

    @classmethod
    def from_hex(cls, algorithm: Algorithm, text: str | None) -> "Checksum | None":
        """Is `from_base64` for hexadecimal digits."""
        if text and re.fullmatch(f"[0-9a-fA-F]{{{2 * DIGEST_BYTES[algorithm]}}}", text):
            return cls(algorithm, text.lower())
        return None


class Source(Protocol):
    """Lists and reads the files of one model in a store."""

    @property
    def name(self) -> str:
        """Returns the name that messages use."""

    @property
    def identity(self) -> str:
        """Returns a key that tells this source from one of the same name on another server."""

    def list_files(self) -> list[File]: ...

    def read(self, file: File, start: int, end: int) -> Generator[bytes, None, None]:
        """Yields the bytes from `start` up to `end`, of exactly the version that was listed.

        An empty chunk gives the caller a chance to stop. A caller that does so must close this.
        """

    def checksums(self, file: File) -> list[Checksum]:
        """Returns every hash that the store has of the version that was listed."""


@runtime_checkable
class PackedSource(Protocol):
    """Unpacks one model from archives, whose files are known only once they have been read."""

    check: str  # how its files are verified, in the words of `verify.describe_checks`

    @property
    def name(self) -> str:
        """Returns the name that messages use."""

    @property
    def identity(self) -> str:
        """Returns a key that tells this source from one of the same name on another server."""

    def list_archives(self) -> list[File]:
        """Returns the archives, whose versions together decide every file of the model."""

    def unpack(
        self,
        archives: Sequence[File],
        folder: Path,
        progress: Progress,
        make_room: MakeRoom,
        retries: "Retries",
    ) -> list[File]:
        """Writes the model's files into an empty folder, and returns them."""


def digest_of(files: Sequence[File]) -> str:
    """Returns the hash of a listing. It names a model in the cache, so it must never change."""
    listing = [[file.path, file.size, file.version] for file in sorted(files)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def total_bytes(files: Sequence[File]) -> int:
    return sum(file.size for file in files)
