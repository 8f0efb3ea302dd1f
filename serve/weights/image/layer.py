"""Streams one layer's archive, and keeps the content of the files that it has under /models.

No name from an archive is used on disk here: each file is stored under a key of our own.
"""

import gzip
import io
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, cast

from serve.weights.image.overlay import MAX_ENTRIES, BadContent, Entry, affects_model, split_path
from serve.weights.source import CHUNK_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_MAGIC = b"\x2a\x4d\x18"  # after a first byte that varies
_TAR_BUFFER_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 20  # tarfile reads a member's extended header into memory whole
_MAX_LINK_CHARACTERS = 4096
_ARCHIVE_ERRORS = (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError)

# Is called with a file's size and its content. It stores that, and returns its key.
Keep = Callable[[int, IO[bytes]], str]


def read_layer(chunks: Iterator[bytes], keep: Keep) -> list[Entry]:
    """Returns a layer's entries that affect /models. It reads `chunks` to their end."""
    stream = io.BufferedReader(_ChunkReader(chunks), CHUNK_BYTES)
    problem = ""
    try:
        entries = list(_read_entries(_BoundedReader(_decompressed(stream)), keep))
    except (*_ARCHIVE_ERRORS, ValueError, RecursionError) as error:
        problem = f"a layer is no tar archive, plain or in gzip or zstd: {error}"
    for _ in chunks:  # its digest is checked at its end, and a mismatch is the truer cause
        pass
    if problem:
        raise BadContent(f"{problem}; build an image with the model in /models")
    return entries


def _decompressed(stream: "io.BufferedReader[_ChunkReader]") -> io.BufferedIOBase:
    """Tells the compression by the first bytes, since builders do mislabel layers."""
    start = stream.peek(4)[:4]
    if start.startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=stream)
    if start == _ZSTD_MAGIC or start[1:] == _ZSTD_SKIPPABLE_MAGIC:
        return zstd.ZstdFile(stream)
    return stream


def _read_entries(stream: "_BoundedReader", keep: Keep) -> Iterator[Entry]:
    count = 0
    with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|", bufsize=_TAR_BUFFER_BYTES) as tar:
        for member in iter(tar.next, None):
            if member.size < 0 or len(member.linkname) > _MAX_LINK_CHARACTERS:
                raise tarfile.ReadError("a header is malformed")
            stream.limit = member.offset_data + member.size + _MAX_HEADER_BYTES
            parts = split_path(member.name)
            if not affects_model(parts):
                continue
            if (count := count + 1) > MAX_ENTRIES:
                raise BadContent(f"it has more than the limit of {MAX_ENTRIES:,} files")
            if member.isreg():
                content = cast(IO[bytes], tar.extractfile(member))
                yield Entry(parts, "file", keep(member.size, content))
            elif member.issym() or member.islnk():
                yield Entry(parts, "symlink" if member.issym() else "hardlink", member.linkname)
            else:
                yield Entry(parts, "folder" if member.isdir() else "other")


class _ChunkReader(io.RawIOBase):
    """Makes a file of an iterator of chunks. Only its last read is short."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        filled = 0
        while filled < len(buffer):
            self._rest = self._rest or memoryview(next(self._chunks, b""))
            if not self._rest:
                break
            size = min(len(buffer) - filled, len(self._rest))
            buffer[filled : filled + size], self._rest = self._rest[:size], self._rest[size:]
            filled += size
        return filled


class _BoundedReader:
    """Refuses to read past `limit`, which is moved on for each member of the archive."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream, self._position = stream, 0
        self.limit = _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if self._position > self.limit:
            raise tarfile.ReadError("a header is over the limit of 1 MiB")
        data = self._stream.read(size)
        self._position += len(data)
        return data
