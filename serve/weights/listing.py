"""Lists a source and reads the small files that choose among the rest, or asks the cache."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.units import format_bytes
from serve.weights import verify
from serve.weights.cache import WeightCache
from serve.weights.download import MAX_FETCHES
from serve.weights.retry import Retries
from serve.weights.source import File, PackedSource, Select, Source, SourceChanged, StoreUnreachable

log = logging.getLogger(__name__)
CACHED_START_WAIT_S = 4.0  # for a store's listing, when a cached copy could serve instead
_MAX_SMALL_FILE_BYTES = 64 << 20

T = TypeVar("T")


def list_source(source: Source | PackedSource) -> list[File]:
    """Returns the source's files, or else its archives."""
    return source.list_archives() if isinstance(source, PackedSource) else source.list_files()


def list_or_use_cached(
    source: Source | PackedSource,
    select: Select,
    cache: WeightCache,
    retries: Retries,
    allow_stale: bool,
) -> tuple[list[File], bool]:
    """Returns a listing, and whether it is the cache's, since the store was slow to answer."""
    cached = _cached_listing(source, select, cache) if allow_stale else []
    if not cached:
        is_new = not cache.has_partial(source)
        return retries.call(partial(list_source, source), first_contact=is_new), False
    try:
        return call_with_deadline(partial(list_source, source), CACHED_START_WAIT_S), False
    except TimeoutError:
        cause = f"{source.name} was not listed within {CACHED_START_WAIT_S:g} s"
    except StoreUnreachable as error:
        cause = str(error)
    log.warning("%s; using the cached copy", cause)
    return cached, True


class UnlistedSource:
    """Stands for a source whose listing came from the cache, and so cannot be read by version."""

    def __init__(self, source: Source) -> None:
        self.name, self.identity = source.name, source.identity

    def list_files(self) -> NoReturn:
        raise SourceChanged(f"{self.name} does not answer, and its cached copy cannot be used")

    def read(self, file: File, start: int, end: int) -> NoReturn:
        self.list_files()

    def checksums(self, file: File) -> NoReturn:
        self.list_files()


def call_with_deadline(request: Callable[[], T], timeout_s: float) -> T:
    """Runs a request on a daemon thread, which is abandoned with a `TimeoutError` if it is late."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="listing", daemon=True).start()
    return result.result(timeout_s)


def _cached_listing(
    source: Source | PackedSource, select: Select, cache: WeightCache
) -> list[File]:
    """Returns the source's last listing, if the cache has all that `select` wants of it."""
    listing = cache.last_listing(source)
    if not listing or isinstance(source, PackedSource):
        return listing
    entries = cache.find(listing)

    def read(file: File) -> bytes:
        if file not in entries:
            raise HeadraceError(f"{file.path} is not cached")
        return read_from_folder(entries[file] / "files", file)

    with suppress(HeadraceError):
        if all(file in entries for file in select(listing, source.name, read)):
            return listing
    return []


def read_from_folder(folder: Path, file: File) -> bytes:
    _require_small(file)
    try:
        return (folder / file.path).read_bytes()
    except OSError as error:
        raise BadInput(f"{error.filename} cannot be read: {error.strerror}") from None


def read_from_store(
    source: Source, retries: Retries, cache: WeightCache | None, file: File
) -> bytes:
    """Returns a small file from the cache, or else from the store, checked against its hash."""
    _require_small(file)
    if cache and (entry := cache.find([file]).get(file)):
        with suppress(BadInput):  # it has just been evicted
            return read_from_folder(entry / "files", file)
    for _ in range(MAX_FETCHES):
        try:
            return retries.call(partial(_read_checked, source, file)) if file.size else b""
        except verify.BadFile as error:
            problem = error
    raise verify.BadFile(
        f"{file.path} of {source.name} was damaged in each of {MAX_FETCHES} downloads: {problem}"
    )


def _read_checked(source: Source, file: File) -> bytes:
    content = bytearray()
    for chunk in source.read(file, 0, file.size):
        content += chunk
        if len(content) > file.size:
            raise HeadraceError(f"{file.path} is longer than it was listed")
    if len(content) < file.size:
        raise StoreUnreachable(f"{file.path} ended {file.size - len(content)} bytes early")
    if checksum := verify.cheapest(source.checksums(file)):
        hasher = verify.Hasher(checksum, file.size)
        hasher.update(bytes(content))
        hasher.finish()
    return bytes(content)


def _require_small(file: File) -> None:
    if file.size > _MAX_SMALL_FILE_BYTES:
        raise BadInput(
            f"{file.path} has {format_bytes(file.size)}, and the limit for a model's index or "
            f"configuration is {format_bytes(_MAX_SMALL_FILE_BYTES)}"
        )
