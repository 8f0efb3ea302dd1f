"""Pulls weights by their URI: into the cache for a replica, or into a folder of the user's."""

import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from headrace_core.errors import BadInput
from manifests.parse.uri import parse_uri
from serve.weights import verify
from serve.weights.cache import WeightCache
from serve.weights.disk import bytes_on_disk, require_space, translate_disk_errors
from serve.weights.download import download
from serve.weights.folder import FolderSource
from serve.weights.for_engine.names import is_leftover
from serve.weights.listing import (
    UnlistedSource,
    list_or_use_cached,
    list_source,
    read_from_folder,
    read_from_store,
)
from serve.weights.ranges import Journal
from serve.weights.retry import OnWait, Retries, ignore_wait
from serve.weights.selection import require_model, select_files
from serve.weights.source import (
    File,
    PackedSource,
    Progress,
    ReadFile,
    Select,
    Source,
    SourceChanged,
    digest_of,
    total_bytes,
)
from serve.weights.staging import has_staging_folder, staging_folder
from serve.weights.supplier import SupplierFor

_MAX_LISTINGS = 3  # a source that keeps changing under a download is being written to

# Is called with a source's files and its name, and raises to reject them. That is before the
# download, unless the files are in archives.
CheckFiles = Callable[[list[File], str], None]


@dataclass(frozen=True)
class LocalWeights:
    """A model's folder on this machine, its files, and their digest."""

    folder: Path
    digest: str
    files: list[File]
    left_out: list[File]  # the rest of the source's listing
    checks: dict[str, str]  # how each file was verified, by its path


def _select_for_any_engine(listing: list[File], source_name: str, read: ReadFile) -> list[File]:
    return select_files(listing, source_name)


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
    uri: str,
    progress: Progress,
    check: CheckFiles = require_model,
    *,
    select: Select = _select_for_any_engine,
    on_wait: OnWait = ignore_wait,
    supplier_for: SupplierFor | None = None,
    allow_stale: bool = True,
    opens_all: bool = False,
) -> Iterator[LocalWeights]:
    """Yields a verified local copy of the weights, which the cache does not evict meanwhile.

    A local folder is used in place. A source that changes during the download is listed again.
    With `allow_stale`, the copy last used serves while the store is unreachable.
    Without `opens_all`, the files may include a trainer's leftovers, which need not be whole.
    """
    source, retries = open_source(uri), Retries(on_wait)
    with ExitStack() as stack:

        def local_copy() -> LocalWeights:
            if isinstance(source, FolderSource):
                listing = source.list_files()
                files = select(listing, source.name, partial(read_from_folder, source.path))
                check(files, source.name)
                return _local_weights(source.path, listing, files, lambda file: verify.BY_NOTHING)
            cache = WeightCache.from_environment()
            listing, is_stale = list_or_use_cached(source, select, cache, retries, allow_stale)
            if isinstance(source, PackedSource):
                unpacked = cache.pin_unpacked(source, listing, progress, retries)
                folder, listing = stack.enter_context(unpacked)
                files = select(listing, source.name, partial(read_from_folder, folder))
                check(files, source.name)
                return _local_weights(folder, listing, files, lambda file: source.check)
            store = UnlistedSource(source) if is_stale else source
            files = select(listing, source.name, partial(read_from_store, store, retries, cache))
            check(files, source.name)
            supplier = supplier_for(digest_of(files), files) if supplier_for else None
            folder = stack.enter_context(cache.pin(store, files, progress, retries, supplier))
            cache.record_listing(source, listing, digest_of(files))
            return _local_weights(folder, listing, files, partial(_recorded_check, folder.parent))

        for attempt in range(1, _MAX_LISTINGS + 1):
            try:
                weights = local_copy()
                break
            except SourceChanged:
                if attempt == _MAX_LISTINGS:
                    raise
        yield check_headers(weights, source.name, opens_all)


def _local_weights(
    folder: Path, listing: list[File], files: list[File], check_of: Callable[[File], str]
) -> LocalWeights:
    left_out = sorted(set(listing).difference(files))
    checks = {file.path: check_of(file) for file in files}
    return LocalWeights(folder, digest_of(files), files, left_out, checks)


def _recorded_check(folder: Path, file: File) -> str:
    check = Journal(folder, file).read_check()
    return check.method if check else verify.BY_SIZE


def check_headers(weights: LocalWeights, source_name: str, opens_all: bool) -> LocalWeights:
    """Rejects a file that was cut short before it was stored, which its hash cannot show."""
    checks = dict(weights.checks)
    for file in weights.files:
        try:
            has_header = verify.check_structure(weights.folder / file.path).method != verify.BY_SIZE
        except verify.CutShort as error:
            if is_leftover(file.path) and not opens_all:
                continue
            raise BadInput(
                f"{file.path} of {source_name} is cut short: {error}; copy it there again"
            ) from None
        except (verify.BadFile, OSError):
            continue  # a custom server may have another use for the name
        if has_header and checks[file.path] in (verify.BY_SIZE, verify.BY_NOTHING):
            checks[file.path] = verify.BY_HEADER
    return replace(weights, checks=checks)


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


def pull(
    uri: str,
    target: Path,
    progress: Progress,
    *,
    select: Select = _select_for_any_engine,
    on_wait: OnWait = ignore_wait,
) -> LocalWeights:
    """Copies a source into `target`, going on from an earlier pull that did not finish.

    No file appears there until all have arrived and been verified.
    """
    source, retries = open_source(uri), Retries(on_wait)
    target = target.resolve()
    is_new = not has_staging_folder(target)
    files = listing = retries.call(partial(list_source, source), first_contact=is_new)
    if not isinstance(source, PackedSource):
        files = select(listing, source.name, partial(read_from_store, source, retries, None))
    if target.exists() and not target.is_dir():
        raise BadInput(f"{target} is a file; name a folder")
    with translate_disk_errors(target), staging_folder(target, files) as staging:
        folder = staging / "files"
        folder.mkdir(exist_ok=True)
        require_space(staging.parent, total_bytes(files) - bytes_on_disk(folder))
        if isinstance(source, PackedSource):
            make_room = partial(require_space, staging.parent)
            listing = source.unpack(files, folder, progress, make_room, retries)
            files = select(listing, source.name, partial(read_from_folder, folder))
            weights = _local_weights(target, listing, files, lambda file: source.check)
        else:
            download(source, files, staging, progress, retries)
            weights = _local_weights(target, listing, files, partial(_recorded_check, staging))
        for file in files:
            (target / file.path).parent.mkdir(parents=True, exist_ok=True)
            (folder / file.path).replace(target / file.path)
    return weights
