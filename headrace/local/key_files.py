"""Follows files of API keys, without taking one that is being written for what it says."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from autoscaler.api_keys import BadKeys
from manifests.parse.documents import MAX_FILE_BYTES

STILL_POLLS = 5  # a second, at the pace of `up`


@dataclass
class _File:
    taken: bytes | str  # its content, or why it has none
    seen: bytes | str
    still_polls: int = 0


class KeyFiles:
    def __init__(self) -> None:
        self._files: dict[Path, _File] = {}

    def poll(self, paths: Collection[Path]) -> bool:
        """Follows exactly these from now on. Whether what one of them holds has changed."""
        known, self._files, changed = self._files, {}, False
        for path in paths:
            now = _read(path)
            file = self._files[path] = known.get(path) or _File(now, now)
            file.still_polls, file.seen = file.still_polls + 1 if now == file.seen else 0, now
            if file.still_polls >= STILL_POLLS and file.taken != now:
                file.taken, changed = now, True
        return changed

    def content(self, path: Path) -> bytes | BadKeys:
        taken = self._files[path].taken
        return taken if isinstance(taken, bytes) else BadKeys(f"{path} {taken}")


def _read(path: Path) -> bytes | str:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            return "is not a file"
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return data if len(data) <= MAX_FILE_BYTES else "is larger than the limit of 1 MiB"
