"""Pulls weights by their URI: into the cache for a replica, or into a folder of the user's."""

import logging
import os
import pkgutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from headrace_core.errors import BadInput
from manifests.parse.uri import parse_uri
from serve.weights.cache import WeightCache
from serve.weights.download import download, require_space, translate_disk_errors
from serve.weights.folder import FolderSource
from serve.weights.selection import require_model, select_files
from serve.weights.source import (
    File,
    PackedSource,
    Progress,
    Source,
    SourceChanged,
    StoreUnreachable,
    digest_of,
    total_bytes,
)

log = logging.getLogger(__name__)
_MAX_LISTINGS = 3  # a source that keeps changing under a download is being written to

# Is called with a source's files and its name, and raises to reject them. That is before the
# download, unless the files are in archives.
ListingCheck = Callable[[list[File], str], None]


@dataclass(frozen=True)
class LocalWeights:
    """A model's folder on this machine, its files, and their digest."""

    folder: Path
    digest: str
    files: list[File]


def import_client(uri: str) -> None:
    """Imports the store's client library, which is the slow part of `open_source`.

    It reads no credentials, since they may change before a spare is used.
    """
    pkgutil.resolve_name(parse_uri(uri).reader)


def open_source(uri: str) -> Source | PackedSource:
    """Returns the reader that the table of stores names for an address."""
    address = parse_uri(uri)
    source: Source | PackedSource = pkgutil.resolve_name(address.reader)(address)
    return source


@contextmanager
def model_weights(
    uri: str, progress: Progress, check: ListingCheck = require_model, *, allow_stale: bool = True
) -> Iterator[LocalWeights]:
    """Yields a local copy of the weights, which the cache does not evict meanwhile.

    A local folder is used in place. A source that changes during the download is listed again.
    With `allow_stale`, the copy last used serves while the store is unreachable.
    """
    source = open_source(uri)
    with ExitStack() as stack:
        for attempt in range(1, _MAX_LISTINGS + 1):
            listing = _list_or_use_cached(source) if allow_stale else _list(source)
            try:
                folder, files = stack.enter_context(_local_copy(source, listing, progress, check))
                break
            except SourceChanged:
                if attempt == _MAX_LISTINGS:
                    raise
        yield LocalWeights(folder, digest_of(files), files)


@contextmanager
def _local_copy(
    source: Source | PackedSource, listing: list[File], progress: Progress, check: ListingCheck
) -> Iterator[tuple[Path, list[File]]]:
    """Yields a folder with the source's files, and those, which are checked as soon as known."""
    if isinstance(source, PackedSource):
        cache = WeightCache.from_environment()
        with cache.pin_unpacked(source, listing, progress) as (folder, files):
            check(files, source.name)
            yield folder, files
        return
    check(listing, source.name)
    if isinstance(source, FolderSource):
        yield source.path, listing
    else:
        with WeightCache.from_environment().pin(source, listing, progress) as folder:
            yield folder, listing


def _list(source: Source | PackedSource) -> list[File]:
    """Returns what there is to download: the files that are needed, or else the archives."""
    if isinstance(source, PackedSource):
        return source.list_archives()
    return select_files(source.list_files(), source.name)


def _list_or_use_cached(source: Source | PackedSource) -> list[File]:
    """Lists the source or, while its store is unreachable, returns the listing last cached."""
    try:
        return _list(source)
    except StoreUnreachable as error:
        files = WeightCache.from_environment().last_listing(source)
        if not files:
            raise
        log.warning("%s; using the cached copy", error)
        return files


def link_all(folders: Mapping[Path, Path]) -> None:
    """Fills each target with symlinks to the contents of its folder. Targets may be nested."""
    # All targets are made before any link, or a nested one could be made inside the cache.
    for target in folders:
        with translate_disk_errors(target):
            target.mkdir(parents=True, exist_ok=True)
    for target, folder in folders.items():
        with translate_disk_errors(target):
            _link_into(target, folder, folders.keys())


def _link_into(target: Path, folder: Path, all_targets: Collection[Path]) -> None:
    for path in list(target.iterdir()):
        if path.is_symlink():  # left by an earlier start
            path.unlink()
    for item in folder.iterdir():
        link = target / item.name
        if not link.exists():
            link.symlink_to(item)
        elif item.is_dir() and link not in all_targets and not link.is_mount():
            _link_into(link, item, all_targets)


def pull(uri: str, target: Path, progress: Progress) -> list[File]:
    """Copies a source into `target`. No file appears there until all have arrived."""
    source = open_source(uri)
    files = _list(source)
    target = target.resolve()
    if target.exists() and not target.is_dir():
        raise BadInput(f"{target} is a file; name a folder")
    with translate_disk_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        staging_parent = _staging_parent(target)
        require_space(staging_parent, total_bytes(files))
        with tempfile.TemporaryDirectory(prefix=".headrace-", dir=staging_parent) as staging:
            if isinstance(source, PackedSource):
                make_room = partial(require_space, staging_parent)
                files = source.unpack(files, Path(staging), progress, make_room)
            else:
                download(source, files, Path(staging), progress)
            for file in files:
                (target / file.path).parent.mkdir(parents=True, exist_ok=True)
                Path(staging, file.path).replace(target / file.path)
    return files


def _staging_parent(target: Path) -> Path:
    """Returns where to download to: beside the target if possible, and otherwise inside it.

    It must be on the target's file system, so that files move by renaming.
    """
    if target.exists() and (target.is_mount() or not os.access(target.parent, os.W_OK)):
        return target
    return target.parent
