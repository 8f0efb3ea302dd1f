"""Flushes a download to disk in the background, so that it can be used at once.

Until the flush has finished, a marker file in its folder holds the id of this boot. After a power
cut the marker names an earlier boot, which exposes files that have their size but not their data.
"""

import logging
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import psutil

log = logging.getLogger(__name__)
UNSYNCED_MARKER = "unsynced"


def sync_to_disk(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def mark_unsynced(folder: Path) -> None:
    (folder / UNSYNCED_MARKER).write_text(_boot_id())
    sync_to_disk([folder / UNSYNCED_MARKER, folder])


def sync_in_background(folder: Path) -> None:
    """Starts a thread that flushes a marked folder and then removes its marker."""

    def sync() -> None:
        try:
            sync_to_disk(folder.rglob("*"))
            (folder / UNSYNCED_MARKER).unlink()
        except FileNotFoundError:
            pass  # another user of the folder was first, or it has been evicted
        except OSError as error:
            log.warning("%s did not reach the disk: %s", folder, error.strerror)

    if (folder / UNSYNCED_MARKER).exists():
        threading.Thread(target=sync, name="sync", daemon=True).start()


def may_have_lost_writes(folder: Path) -> bool:
    """Returns whether the machine restarted before the folder had been flushed."""
    try:
        return (folder / UNSYNCED_MARKER).read_bytes() != _boot_id().encode()
    except FileNotFoundError:
        return False


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return str(psutil.boot_time())
