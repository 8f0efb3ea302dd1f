"""Pulls weights by their URI: into the cache for a replica, or into a folder of the user's."""

import importlib
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from headrace_core.errors import BadInput
from manifests.parse.uri import ClaimUri, FolderUri, HubUri, S3Uri, parse_uri
from serve.weights.cache import WeightCache
from serve.weights.download import Progress, download, require_space, translate_disk_errors
from serve.weights.folder import FolderSource
from serve.weights.selection import require_model, select_files
from serve.weights.source import (
    File,
    Source,
    SourceChanged,
    StoreUnreachable,
    digest_of,
    total_bytes,
)

log = logging.getLogger(__name__)
_MAX_LISTINGS = 3  # a source that keeps changing under a download is being written to

# Is called with a source's files and its name before the download, and raises to reject them.
ListingCheck = Callable[[list[File], str], None]


@dataclass(frozen=True)
class LocalWeights:
    """A model's folder on this machine, and the digest of its listing."""

    folder: Path
    digest: str


def import_client(uri: str) -> None:
    """Imports the store's client library, which is the slow part of `open_source`.

    It reads no credentials, since they may change before a spare is used.
    """
    match parse_uri(uri):
        case S3Uri():
            importlib.import_module("serve.weights.s3")
        case HubUri():
            importlib.import_module("serve.weights.hub")


def open_source(uri: str) -> Source:
    # Imported here because each client library takes a good part of a second to load.
    match parse_uri(uri):
        case S3Uri() as s3:
            from serve.weights.s3 import S3Source

            return S3Source(s3)
        case HubUri() as hub:
            from serve.weights.hub import HubSource

            return HubSource(hub)
        case ClaimUri(claim):
            raise BadInput(f"the claim {claim} exists only in a cluster; here, name a folder")
        case FolderUri(path):
            return FolderSource(path)


@contextmanager
def model_weights(
    uri: str, progress: Progress, check: ListingCheck = require_model
) -> Iterator[LocalWeights]:
    """Yields a local copy of the weights, which the cache does not evict meanwhile.

    A local folder is used in place. A source that changes during the download is listed again.
    """
    source = open_source(uri)
    with ExitStack() as stack:
        for attempt in range(1, _MAX_LISTINGS + 1):
            files = _list_or_use_cached(source)
            check(files, source.name)
            if isinstance(source, FolderSource):
                folder = source.path
                break
            try:
                cache = WeightCache.from_environment()
                folder = stack.enter_context(cache.pin(source, files, progress))
                break
            except SourceChanged:
                if attempt == _MAX_LISTINGS:
                    raise
        yield LocalWeights(folder, digest_of(files))


def _list_or_use_cached(source: Source) -> list[File]:
    """Lists the source or, while its store is unreachable, returns the listing last cached."""
    try:
        return select_files(source.list_files(), source.name)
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
    files = select_files(source.list_files(), source.name)
    target = target.resolve()
    if target.exists() and not target.is_dir():
        raise BadInput(f"{target} is a file; name a folder")
    with translate_disk_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        staging_parent = _staging_parent(target)
        require_space(staging_parent, total_bytes(files))
        with tempfile.TemporaryDirectory(prefix=".headrace-", dir=staging_parent) as staging:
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
