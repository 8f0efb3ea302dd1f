"""Checks a file against its store's hash or, where there is none, against its own header."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import anycrc
from zlib_ng import zlib_ng  # its CRC-32 takes a tenth of the time of most systems' zlib

from headrace_core.errors import HeadraceError
from serve.weights.source import CHUNK_BYTES, DIGEST_BYTES, Algorithm, Checksum

BY_NOTHING = "nothing"  # a folder that is used in place
BY_SIZE = "size"
BY_HEADER = "safetensors header"
BY_LAYER = "layer digest"
_CHEAPEST_FIRST = ("crc32", "crc32c", "crc64nvme", "sha256", "sha1", "git-sha1", "sha512", "md5")
_STRONGEST_FIRST = ("sha512", "sha256", "sha1", "git-sha1", "md5", "crc64nvme", "crc32c", "crc32")
_CRC_FUNCTIONS = {
    "crc32": zlib_ng.crc32,
    "crc32c": anycrc.Model("CRC32-ISCSI").calc,
    "crc64nvme": anycrc.Model("CRC64-NVME").calc,
}
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit


class BadFile(HeadraceError):
    """A file's bytes are not what its hash or its header says."""


class CutShort(BadFile):
    """A safetensors file ends before its header says that it does."""


@dataclass(frozen=True)
class Check:
    """How a file was verified. The cache stores these fields by name."""

    method: str
    checksum: Checksum | None = None


def describe_checks(checks: Mapping[str, str]) -> str:
    """Counts the files by how they were verified, as in `2 by sha256, 1 by size`."""
    counts = Counter(checks.values()).most_common()
    return ", ".join(f"{count} by {method}" for method, count in counts)


def cheapest(checksums: Sequence[Checksum]) -> Checksum | None:
    """Returns the hash that finds accidental damage at the least cost."""
    return min(checksums, key=lambda c: _CHEAPEST_FIRST.index(c.algorithm), default=None)


def strongest(checksums: Sequence[Checksum]) -> Checksum | None:
    """Returns the hash that is hardest to forge."""
    return min(checksums, key=lambda c: _STRONGEST_FIRST.index(c.algorithm), default=None)


class _Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def digest(self) -> bytes: ...


class _Crc:
    """Gives a CRC function the interface of `hashlib`."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._value = algorithm, 0

    def update(self, data: bytes, /) -> None:
        self._value = _CRC_FUNCTIONS[self._algorithm](data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(DIGEST_BYTES[self._algorithm], "big")


def new_hash(algorithm: Algorithm, file_bytes: int) -> _Hash:
    if algorithm in _CRC_FUNCTIONS:
        return _Crc(algorithm)
    if algorithm == "git-sha1":
        return hashlib.sha1(b"blob %d\0" % file_bytes, usedforsecurity=False)
    return hashlib.new(algorithm, usedforsecurity=False)


class Hasher:
    """Hashes a file's bytes, given in order, in the way that one checksum was made."""

    def __init__(self, checksum: Checksum, file_bytes: int) -> None:
        self.checksum, self.position = checksum, 0
        self._file_bytes = file_bytes
        self._whole = new_hash(checksum.algorithm, file_bytes)
        self._part = new_hash(checksum.algorithm, file_bytes)

    def update(self, data: bytes) -> None:
        if not (part_bytes := self.checksum.part_bytes):
            self._whole.update(data)
            self.position += len(data)
            return
        while data:
            room_bytes = part_bytes - self.position % part_bytes
            piece, data = data[:room_bytes], data[room_bytes:]
            self._part.update(piece)
            self.position += len(piece)
            if len(piece) == room_bytes or self.position == self._file_bytes:
                self._whole.update(self._part.digest())
                self._part = new_hash(self.checksum.algorithm, self._file_bytes)

    def read_to(self, path: Path, end: int) -> None:
        """Hashes the file from where it last stopped."""
        for chunk in read_chunks(path, self.position, end):
            self.update(chunk)

    def finish(self) -> Check:
        return compare(self.checksum, self._whole.digest().hex())


def compare(checksum: Checksum, actual_hex: str) -> Check:
    """Returns the check that a file with this hash has passed, or raises `BadFile`."""
    method = checksum.algorithm + (" of parts" if checksum.part_bytes else "")
    if actual_hex != checksum.hex:
        advice = f"; {checksum.advice}" if checksum.advice else ""
        raise BadFile(f"its {method} is {actual_hex}, and the store gives {checksum.hex}{advice}")
    return Check(method, checksum)


def check_hash(path: Path, size: int, checksum: Checksum) -> Check:
    hasher = Hasher(checksum, size)
    hasher.read_to(path, size)
    return hasher.finish()


def check_structure(path: Path) -> Check:
    """Checks a safetensors file's header against its size. Other formats state no size."""
    if path.suffix != ".safetensors":
        return Check(BY_SIZE)
    size = path.stat().st_size
    with path.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if not 0 < header_bytes <= _MAX_HEADER_BYTES or stream.peek(1)[:1] != b"{":
            raise BadFile("it has no safetensors header")
        if 8 + header_bytes > size:
            raise CutShort(f"it has {size:,} bytes, and ends inside its safetensors header")
        try:
            tensors = json.loads(stream.read(header_bytes))
            ends = [int(t["data_offsets"][1]) for n, t in tensors.items() if n != "__metadata__"]
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise BadFile("its safetensors header does not parse") from None
    stated_bytes = 8 + header_bytes + max(ends, default=0)
    if stated_bytes != size:
        problem = f"it has {size:,} bytes, and its safetensors header needs {stated_bytes:,}"
        raise CutShort(problem) if size < stated_bytes else BadFile(problem)
    return Check(BY_HEADER)


def read_chunks(path: Path, start: int, end: int) -> Iterator[bytes]:
    """Yields a file's bytes from `start` up to `end`, or to its own end if that comes first."""
    with path.open("rb", buffering=0) as stream:
        stream.seek(start)
        while chunk := stream.read(min(CHUNK_BYTES, end - start)):
            start += len(chunk)
            yield chunk


def crc32_of(path: Path, start: int, end: int) -> int:
    value = 0
    for chunk in read_chunks(path, start, end):
        value = zlib_ng.crc32(chunk, value)
    return value


def join_crc32(pieces: Iterable[tuple[int, int]]) -> int:
    """Returns the CRC-32 of pieces laid end to end, from the size and the CRC-32 of each."""
    value = 0
    for size, crc32 in pieces:
        value = zlib_ng.crc32_combine(value, crc32, size)
    return value
