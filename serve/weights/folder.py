"""Reads weights from a folder on this machine."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NoReturn

from headrace_core.errors import BadInput
from manifests.stores.folders import ClaimUri, FolderUri
from manifests.stores.gguf import is_gguf, whole_name
from serve.weights.for_engine.names import is_leftover
from serve.weights.source import Checksum, File, SourceChanged
from serve.weights.verify import crc32_of, read_chunks


def refuse_claim(uri: ClaimUri) -> NoReturn:
    """Stands for the reader of a claim. In a pod, a claim is mounted and read as a folder."""
    raise BadInput(f"the claim {uri.claim} exists only in a cluster; here, name a folder")


class FolderSource:
    """Implements `Source` for a folder or a GGUF file. A version is a modification time."""

    def __init__(self, uri: FolderUri) -> None:
        # `Path.expanduser` would raise for an unknown user.
        self.path = Path(os.path.expanduser(uri.path)).absolute()  # noqa: PTH111
        self.name = self.identity = str(self.path)
        self._gguf = self.path.name if is_gguf(self.name) and self.path.is_file() else ""
        if self._gguf:
            self.path = self.path.parent

    def list_files(self) -> list[File]:
        if not self.path.is_dir():
            problem = "is a file; name its folder" if self.path.exists() else "does not exist"
            raise BadInput(f"{self.path} {problem}")
        try:
            files = list(self._gguf_parts() if self._gguf else self._walk())
        except OSError as error:
            raise BadInput(f"{error.filename} cannot be read: {error.strerror}") from None
        if not files:
            raise BadInput(f"{self.path} is empty")
        return files

    def _gguf_parts(self) -> Iterator[File]:
        for path in self.path.glob("*.gguf"):
            if whole_name(path.name) == whole_name(self._gguf):
                yield self._file(path)

    def _walk(self) -> Iterator[File]:
        """Yields every file, through symlinks, except those in hidden folders."""

        def reraise(error: OSError) -> None:
            # A trainer leaves links to what it has removed, and folders that only it may read.
            path = Path(error.filename).relative_to(self.path)
            if not path.parts or not (is_leftover(str(path)) or is_leftover(f"{path}/")):
                raise error

        for folder, subfolders, names in os.walk(self.path, onerror=reraise, followlinks=True):
            subfolders[:] = [
                name for name in subfolders if not name.startswith(".") and name != "lost+found"
            ]
            for name in names:
                try:
                    yield self._file(Path(folder, name))
                except OSError as error:
                    reraise(error)

    def _file(self, path: Path) -> File:
        stat = path.stat()
        return File(str(path.relative_to(self.path)), stat.st_size, str(stat.st_mtime_ns))

    def read(self, file: File, start: int, end: int) -> Generator[bytes, None, None]:
        yield from read_chunks(self.path / file.path, start, end)
        # A shorter file would otherwise be taken for a broken connection, and waited for.
        if (self.path / file.path).stat().st_size != file.size:
            raise SourceChanged(f"cannot read {self.path / file.path}: it changed during the copy")

    def checksums(self, file: File) -> list[Checksum]:
        """Reads the file a second time, so that a copy can be checked."""
        return [Checksum("crc32", f"{crc32_of(self.path / file.path, 0, file.size):08x}")]
