"""Unpacks a model whose address names one tar or zip archive, as KServe does."""

import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from gzip import BadGzipFile
from pathlib import Path
from typing import IO

from headrace_core.errors import BadInput
from serve.cache_folder import cache_folder
from serve.weights import verify
from serve.weights.disk import DirtyPageLimiter, bytes_on_disk, require_space
from serve.weights.download import download
from serve.weights.ranges import Journal
from serve.weights.retry import Retries
from serve.weights.selection import is_archive, require_safe_paths
from serve.weights.source import CHUNK_BYTES, File, MakeRoom, Progress, Source, digest_of
from serve.weights.staging import staging_folder

_MAX_FILES = 100_000
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, BadGzipFile, zlib.error, lzma.LZMAError, EOFError),
    RuntimeError,  # a zip archive that is encrypted, or compressed in an unknown way
)


def unpacked_if_archive(source: Source) -> "Source | ArchiveSource":
    return ArchiveSource(source) if is_archive(source.name) else source


class ArchiveSource:
    """Implements `PackedSource`. The archive itself is downloaded as any file is."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.name, self.identity = source.name, source.identity
        self.check = verify.BY_SIZE

    def list_archives(self) -> list[File]:
        archives = self._source.list_files()
        if len(archives) > 1:
            raise BadInput(f"{self.name} is a folder with the name of an archive; rename it")
        require_safe_paths({archives[0].path}, self.name)
        return archives

    def unpack(
        self,
        archives: Sequence[File],
        folder: Path,
        progress: Progress,
        make_room: MakeRoom,
        retries: Retries,
    ) -> list[File]:
        (archive,) = archives
        # The download is kept apart from `folder`, which does not outlive a failure.
        with staging_folder(
            cache_folder() / "archives" / digest_of(archives), [archive]
        ) as staging:
            require_space(staging, archive.size - bytes_on_disk(staging))
            download(self._source, archives, staging, progress, retries)
            if check := Journal(staging, archive).read_check():
                self.check = f"the archive's {check.method}"
            try:
                return self._extract(
                    staging / "files" / archive.path, archive, folder, progress, make_room
                )
            except (*_DAMAGE, BadInput) as error:
                problem = error  # raised outside, so that the useless download is not kept
        raise BadInput(f"{self.name} cannot be unpacked: {problem}")

    def _extract(
        self, path: Path, archive: File, folder: Path, progress: Progress, make_room: MakeRoom
    ) -> list[File]:
        files: dict[str, File] = {}
        dirty_pages = DirtyPageLimiter()
        members = _zip_members(path) if path.suffix == ".zip" else _tar_members(path)
        for count, (name, size, content) in enumerate(members, 1):
            if count > _MAX_FILES:
                raise BadInput(f"it has more than the limit of {_MAX_FILES:,} files")
            name = posixpath.normpath(name)
            require_safe_paths({name}, "it")
            make_room(size)
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                target = (folder / name).open("wb")
            except (FileExistsError, NotADirectoryError, IsADirectoryError):
                raise BadInput(f"{name} clashes with another of its files") from None
            with target, closing(content):
                while chunk := content.read(CHUNK_BYTES):
                    target.write(chunk)
                    dirty_pages.add(folder / name, len(chunk))
                    progress(archive.size, archive.size)  # which raises if the pull is to stop
            files[name] = File(name, size, f"{archive.version} {count}")
        if not files:
            raise BadInput("it is empty")
        return sorted(files.values())


def _zip_members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, member.file_size, archive.open(member)


def _tar_members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yields the files. A link to another of them becomes a copy, and any other is dropped."""
    with tarfile.open(path) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)
            except (KeyError, RecursionError):
                continue
            if content:
                size = member.size if member.isfile() else content.seek(0, 2)
                content.seek(0)
                yield member.name, size, content
        while archive.fileobj.read(CHUNK_BYTES):  # gzip checks its CRC only at the very end
            pass
