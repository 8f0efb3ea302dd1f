"""Unpacks a model image: several layers at a time, in constant memory."""

import itertools
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import IO

from headrace_core.errors import BadInput
from manifests.stores.image import MODEL_FOLDER, ImageUri
from serve.weights.disk import DirtyPageLimiter, preallocate
from serve.weights.image.layer import read_layer
from serve.weights.image.manifest import list_layers, machine_platform
from serve.weights.image.overlay import BadContent, Entry, model_files
from serve.weights.image.registry import Registry
from serve.weights.retry import PullStopped, Retries
from serve.weights.selection import select_files
from serve.weights.source import CHUNK_BYTES, File, MakeRoom, Progress, total_bytes
from serve.weights.verify import BY_LAYER

_PARALLEL_LAYERS = 8


class ImageSource:
    """Implements `PackedSource` for an image. Its archives are the image's layers."""

    check = BY_LAYER

    def __init__(self, uri: ImageUri) -> None:
        uri = uri.completed()
        self._uri, self._registry = uri, Registry(uri)
        self.name = str(uri)
        self.identity = f"{machine_platform()} {uri}"

    def list_archives(self) -> list[File]:
        return list_layers(self._uri, self._registry.manifest)

    def unpack(
        self,
        archives: Sequence[File],
        folder: Path,
        progress: Progress,
        make_room: MakeRoom,
        retries: Retries,
    ) -> list[File]:
        progress(0, total_bytes(archives))
        with tempfile.TemporaryDirectory(prefix=".layers-", dir=folder) as scratch:
            unpacker = _Unpacker(
                self._registry, archives, Path(scratch), progress, make_room, retries
            )
            try:
                keys = model_files(unpacker.run())
            except BadContent as error:
                raise BadInput(f"{self.name} cannot be unpacked: {error}") from None
            if not keys:
                raise BadInput(
                    f"{self.name} has no files in /{MODEL_FOLDER}; build it with the model there, "
                    f"as by `COPY model/ /{MODEL_FOLDER}/`"
                )
            listing = [File(path, *unpacker.contents[key]) for path, key in keys.items()]
            files = select_files(listing, self.name)
            _move_into(folder, {file: Path(scratch, keys[file.path]) for file in files}, make_room)
        return files


def _move_into(folder: Path, contents: dict[File, Path], make_room: MakeRoom) -> None:
    """Moves each file's content to its path. Files that were links to each other share theirs."""
    moved: dict[Path, Path] = {}
    for file, content in contents.items():
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        if content not in moved:
            moved[content] = content.rename(path)
            continue
        try:
            path.hardlink_to(moved[content])
        except OSError:  # not every file system has hard links
            make_room(file.size)
            shutil.copyfile(moved[content], path)


class _Unpacker:
    """Downloads layers in threads, and writes their files into a flat folder under numbers."""

    def __init__(
        self,
        registry: Registry,
        layers: Sequence[File],
        folder: Path,
        progress: Progress,
        make_room: MakeRoom,
        retries: Retries,
    ) -> None:
        self._registry, self._layers, self._retries = registry, layers, retries
        self._folder, self._progress, self._make_room = folder, progress, make_room
        self._done_bytes, self._total_bytes = 0, total_bytes(layers)
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._dirty_pages = DirtyPageLimiter()
        self.contents: dict[str, tuple[int, str]] = {}  # each file's size and version, by its key

    def run(self) -> list[list[Entry]]:
        """Returns the entries of each layer. The first failure stops the others, and is raised."""
        with ThreadPoolExecutor(_PARALLEL_LAYERS, "layer") as pool:
            try:
                futures = [pool.submit(self._read, layer) for layer in self._layers]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
                return [future.result() for future in futures]
            finally:
                self._stop.set()

    def _read(self, layer: File) -> list[Entry]:
        numbers = itertools.count()

        def keep(size: int, content: IO[bytes]) -> str:
            number = next(numbers)
            key = f"{layer.path}-{number}"
            self._write(self._folder / key, size, content)
            self.contents[key] = size, f"{layer.version} {number}"
            return key

        self._raise_if_stopped()
        with closing(self._registry.blob(layer, self._retries, self._stop)) as chunks:
            return read_layer(self._counted(chunks), keep)

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._raise_if_stopped()
            with self._lock:
                self._done_bytes += len(chunk)
                self._progress(self._done_bytes, self._total_bytes)
            yield chunk

    def _write(self, path: Path, size: int, content: IO[bytes]) -> None:
        with path.open("xb") as target:
            with self._lock:  # so that two layers do not count on the same free space
                self._make_room(size)
                preallocate(target.fileno(), 0, size)
            while chunk := content.read(CHUNK_BYTES):
                self._raise_if_stopped()
                target.write(chunk)
                self._dirty_pages.add(path, len(chunk))

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise PullStopped
