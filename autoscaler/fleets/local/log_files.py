"""Bounds the log files of local replicas, and reads their ends.

A replica writes to its file directly, so that it can outlive the autoscaler. A full file is
therefore copied and truncated, not renamed, and a line written in that instant may be lost.
"""

import os
from contextlib import suppress
from pathlib import Path

MAX_LOG_BYTES = 8 << 20
KEPT_BYTES = 1 << 20  # of a full file, and of a replica that has failed


def rotated_file(log_file: Path) -> Path:
    """Returns the file that holds the output from before the log was last truncated."""
    return log_file.with_name(f"{log_file.name}.1")


def rotate_if_full(log_file: Path) -> None:
    """Moves the end of a full log to its rotated file, and empties the log."""
    with suppress(FileNotFoundError):
        if log_file.stat().st_size > MAX_LOG_BYTES:
            kept = read_tail(log_file)
            os.truncate(log_file, 0)
            with suppress(OSError):  # the disk is full, which the truncation has just eased
                rotated_file(log_file).write_bytes(kept)


def read_tail(log_file: Path) -> bytes:
    """Returns at most `KEPT_BYTES` of a replica's latest output, from the start of a line."""
    size_bytes = KEPT_BYTES + 1
    tail = _last_bytes(log_file, size_bytes)
    tail = _last_bytes(rotated_file(log_file), size_bytes - len(tail)) + tail
    if len(tail) < size_bytes:
        return tail
    return tail.partition(b"\n")[2] or tail[1:]


def remove_log(log_file: Path) -> None:
    log_file.unlink(missing_ok=True)
    rotated_file(log_file).unlink(missing_ok=True)


def _last_bytes(file: Path, count: int) -> bytes:
    try:
        with file.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - count))
            return stream.read(count)
    except FileNotFoundError:
        return b""
