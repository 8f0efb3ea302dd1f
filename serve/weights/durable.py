"""Lets a download be used while it is still on its way to the disk.

Until it has arrived, a mark in its folder names this boot. After a power cut the mark names an
earlier one, and so gives away files that have their full size but not their content.
"""

import logging
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import psutil

log = logging.getLogger(__name__)
MARK = "unsynced"


def sync_to_disk(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def mark_unsynced(folder: Path) -> None:
    (folder / MARK).write_text(_this_boot())
    sync_to_disk([folder / MARK, folder])


def sync_in_background(folder: Path) -> None:
    def sync() -> None:
        try:
            sync_to_disk(folder.rglob("*"))
            (folder / MARK).unlink()
        except FileNotFoundError:
            pass  # another user of the folder was quicker, or it has been evicted
        except OSError as error:
            log.warning("%s did not reach the disk: %s", folder, error.strerror)

    if (folder / MARK).exists():
        threading.Thread(target=sync, name="sync", daemon=True).start()


def may_be_torn(folder: Path) -> bool:
    try:
        return (folder / MARK).read_bytes() != _this_boot().encode()
    except FileNotFoundError:
        return False


def _this_boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return str(psutil.boot_time())
