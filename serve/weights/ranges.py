"""Splits files into byte ranges, and records on disk how much of each range has arrived."""

import hashlib
import itertools
import json
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import NamedTuple

from serve.weights.source import Checksum, File
from serve.weights.verify import Check

RANGE_BYTES = 16 << 20
JOURNAL_FOLDER = "journal"
_RECORD = struct.Struct("<QI?3x")  # 16 bytes, so that none lies across two disk sectors


class Range(NamedTuple):
    """The bytes of a file from `start` up to `end`."""

    file: File
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Arrived(NamedTuple):
    """How many of a range's first bytes are written, their CRC-32, and whether a supplier's."""

    size: int = 0
    crc32: int = 0
    supplied: bool = False


def ranges_of(file: File) -> list[Range]:
    starts = range(0, file.size, RANGE_BYTES)
    return [Range(file, start, min(start + RANGE_BYTES, file.size)) for start in starts]


def split_into_ranges(files: Sequence[File]) -> list[Range]:
    """Returns the ranges round-robin over the files, as writers to one file contend."""
    rounds = itertools.zip_longest(*map(ranges_of, files))
    return [part for parts in rounds for part in parts if part]


class Journal:
    """Records what has arrived of one version of one file, and how the whole was verified.

    It is never flushed. A reader trusts a record only once the bytes have matched its CRC-32.
    """

    def __init__(self, folder: Path, file: File) -> None:
        key = json.dumps([*astuple(file), RANGE_BYTES])
        self.name = hashlib.sha256(key.encode()).hexdigest()
        self._file = file
        self._ranges_path = folder / JOURNAL_FOLDER / f"{self.name}.ranges"
        self._check_path = self._ranges_path.with_suffix(".check")

    def read(self) -> dict[Range, Arrived]:
        """Returns what has arrived of each range, in the file's order."""
        parts, records = ranges_of(self._file), b""
        with suppress(OSError):
            records = self._ranges_path.read_bytes()
        size = len(parts) * _RECORD.size
        rows = map(Arrived._make, _RECORD.iter_unpack(records[:size].ljust(size, b"\0")))
        return {
            part: arrived if arrived.size <= part.size else Arrived()
            for part, arrived in zip(parts, rows, strict=True)
        }

    @contextmanager
    def writing(self, part: Range) -> Iterator[Callable[[Arrived], object]]:
        """Yields a function that replaces the range's record."""
        offset = part.start // RANGE_BYTES * _RECORD.size
        descriptor = os.open(self._ranges_path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            yield lambda arrived: os.pwrite(descriptor, _RECORD.pack(*arrived), offset)
        finally:
            os.close(descriptor)

    def read_check(self) -> Check | None:
        try:
            fields = json.loads(self._check_path.read_text())
            return Check(fields["method"], fields["checksum"] and Checksum(**fields["checksum"]))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write_check(self, check: Check | None) -> None:
        if check:
            self._check_path.write_text(json.dumps(asdict(check)))
        else:
            self._check_path.unlink(missing_ok=True)

    def copy_from(self, other: "Journal") -> None:
        self.clear()
        with suppress(FileNotFoundError):
            shutil.copyfile(other._ranges_path, self._ranges_path)
        self.write_check(other.read_check())

    def clear(self) -> None:
        self.write_check(None)
        self._ranges_path.unlink(missing_ok=True)
