"""The two ways down: into the cache for a replica, or into a folder of the user's."""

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
from serve.weights.cache import Cache
from serve.weights.download import Progress, disk_errors, download, require_space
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
_LISTINGS = 3  # a source that keeps changing under a download is being written to


@dataclass(frozen=True)
class LocalWeights:
    folder: Path
    digest: str


def import_client(uri: str) -> None:
    """The slow part of `open_source`. It reads no credentials, which may yet change."""
    if module := {S3Uri: "s3", HubUri: "hub"}.get(type(parse_uri(uri))):
        importlib.import_module(f"serve.weights.{module}")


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
    uri: str, progress: Progress, accept: Callable[[list[File], str], None] = require_model
) -> Iterator[LocalWeights]:
    """A model on this machine, kept there meanwhile. `accept` may refuse its listing."""
    source = open_source(uri)
    with ExitStack() as held:
        for listings_left in reversed(range(_LISTINGS)):
            files = _list_or_recall(source)
            accept(files, source.name)
            if isinstance(source, FolderSource):
                folder = source.path
                break
            try:
                folder = held.enter_context(Cache.from_environment().hold(source, files, progress))
                break
            except SourceChanged:
                if not listings_left:
                    raise
        yield LocalWeights(folder, digest_of(files))


def link_all(folders: Mapping[Path, Path]) -> None:
    """Shows cached folders at fixed paths, which may lie inside one another."""
    for target in folders:  # all before any link, or a path could lead into the cache
        with disk_errors(target):
            target.mkdir(parents=True, exist_ok=True)
    for target, folder in folders.items():
        with disk_errors(target):
            _link_into(target, folder, folders.keys())


def _link_into(target: Path, folder: Path, taken: Collection[Path]) -> None:
    for old in filter(Path.is_symlink, list(target.iterdir())):  # from an earlier start
        old.unlink()
    for item in folder.iterdir():
        link = target / item.name
        if not link.exists():
            link.symlink_to(item)
        elif item.is_dir() and link not in taken and not link.is_mount():
            _link_into(link, item, taken)


def _list_or_recall(source: Source) -> list[File]:
    try:
        return select_files(source.list_files(), source.name)
    except StoreUnreachable as error:
        if not (files := Cache.from_environment().last_listing(source)):
            raise
        log.warning("%s; using the cached copy", error)
        return files


def pull(uri: str, target: Path, progress: Progress) -> list[File]:
    """Copies a source into `target`. No file appears there until all have arrived."""
    source = open_source(uri)
    files = select_files(source.list_files(), source.name)
    target = target.resolve()
    if target.exists() and not target.is_dir():
        raise BadInput(f"{target} is a file; name a folder")
    with disk_errors(target):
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
    """Beside the target if possible, but on its file system, so that files move by renaming."""
    if target.exists() and (target.is_mount() or not os.access(target.parent, os.W_OK)):
        return target
    return target.parent
