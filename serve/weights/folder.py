"""Reads weights from a folder on this machine."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from headrace_core.errors import BadInput
from manifests.stores.folders import ClaimUri, FolderUri
from serve.weights.source import Checksum, File, SourceChanged
from serve.weights.verify import crc32_of, read_chunks


def refuse_claim(uri: ClaimUri) -> NoReturn:
    """Stands for the reader of a claim. In a pod, a claim is mounted and read as a folder."""
    raise BadInput(f"the claim {uri.claim} exists only in a cluster; here, name a folder")


class FolderSource:
    """Implements `Source` for a folder. A file's version is its modification time."""

    def __init__(self, uri: FolderUri) -> None:
        # `Path.expanduser` would raise for an unknown user.
        self.path = Path(os.path.expanduser(uri.path)).absolute()  # noqa: PTH111
        self.name = self.identity = str(self.path)

    def list_files(self) -> list[File]:
        if not self.path.is_dir():
            problem = "is a file; name its folder" if self.path.exists() else "does not exist"
            raise BadInput(f"{self.path} {problem}")
        try:
            files = list(self._walk())
        except OSError as error:
            raise BadInput(f"{error.filename} cannot be read: {error.strerror}") from None
        if not files:
            raise BadInput(f"{self.path} is empty")
        return files

    def _walk(self) -> Iterator[File]:
        """Yields every file, through symlinks, except those in hidden folders."""

        def reraise(error: OSError) -> None:
            raise error

        for folder, subfolders, names in os.walk(self.path, onerror=reraise, followlinks=True):
            subfolders[:] = [
                name for name in subfolders if not name.startswith(".") and name != "lost+found"
            ]
            for path in (Path(folder, name) for name in names):
                stat = path.stat()
                yield File(str(path.relative_to(self.path)), stat.st_size, str(stat.st_mtime_ns))

    def read(self, file: File, start: int, end: int) -> Iterator[bytes]:
        yield from read_chunks(self.path / file.path, start, end)
        # A shorter file would otherwise be taken for a broken connection, and waited for.
        if (self.path / file.path).stat().st_size != file.size:
            raise SourceChanged(f"cannot read {self.path / file.path}: it changed during the copy")

    def checksums(self, file: File) -> list[Checksum]:
        """Reads the file a second time, so that a copy can be checked."""
        return [Checksum("crc32", f"{crc32_of(self.path / file.path, 0, file.size):08x}")]
