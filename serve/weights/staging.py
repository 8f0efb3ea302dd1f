"""Keeps the folders of unfinished downloads: for the next try, and no longer than a day."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace_core.errors import HeadraceError
from serve.weights.disk import is_disk_full
from serve.weights.ranges import JOURNAL_FOLDER, Journal
from serve.weights.source import File

ABANDONED_AFTER_S = 24 * 3600
_PREFIX = ".headrace-"
_LOCK = "lock"


def is_abandoned(folder: Path) -> bool:
    """Returns whether nothing in the folder has been written for `ABANDONED_AFTER_S`."""
    try:
        written_s = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
    except OSError:  # somebody is at work in it
        return False
    return time.time() - written_s > ABANDONED_AFTER_S


@contextmanager
def kept_for_resuming(folder: Path) -> Iterator[None]:
    """Removes the folder after a failure, unless it holds ranges and the disk has room for them."""
    try:
        yield
    except BaseException as error:
        with suppress(OSError):
            journals = (folder / JOURNAL_FOLDER).glob("*.ranges")
            if is_disk_full(error) or not any(path.stat().st_size for path in journals):
                shutil.rmtree(folder)
        raise


@contextmanager
def staging_folder(target: Path, files: list[File]) -> Iterator[Path]:
    """Yields the hidden folder in which a pull of these files into `target` starts or goes on."""
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = _staging_path(target)
    for other in folder.parent.glob(_PREFIX + "[0-9a-f]" * 16):
        if other != folder and is_abandoned(other):
            with suppress(OSError, HeadraceError), _locked(other, target):
                shutil.rmtree(other)
    folder.mkdir(exist_ok=True)
    with _locked(folder, target), kept_for_resuming(folder):
        _remove_all_but(folder, files)
        yield folder
        shutil.rmtree(folder, ignore_errors=True)


def has_staging_folder(target: Path) -> bool:
    return os.path.isdir(_staging_path(target))  # noqa: PTH112  # it never raises


def _staging_path(target: Path) -> Path:
    """Returns where to download to: beside the target if possible, and otherwise inside it.

    It must be on the target's file system, so that files move by renaming.
    """
    name = _PREFIX + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    is_inside = os.path.ismount(target) or not os.access(target.parent, os.W_OK)
    return (target if is_inside and os.access(target, os.F_OK) else target.parent) / name


@contextmanager
def _locked(folder: Path, target: Path) -> Iterator[None]:
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HeadraceError(f"another pull into {target} is running") from None
        yield


def _remove_all_but(folder: Path, files: list[File]) -> None:
    """Removes what an earlier pull left of other files, and of other versions of these."""
    journals = {Journal(folder, file).name: file for file in files}
    kept = set()
    for path in list((folder / JOURNAL_FOLDER).glob("*")):
        if path.stem in journals:
            kept.add(folder / "files" / journals[path.stem].path)
        else:
            path.unlink()
    for path in sorted((folder / "files").rglob("*"), reverse=True):  # a folder after its files
        if not path.is_dir():
            if path not in kept:
                path.unlink()
        elif not any(path.iterdir()):
            path.rmdir()
