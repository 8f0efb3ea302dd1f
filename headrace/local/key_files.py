"""Watches files of API keys. A change is debounced, so that a half-written file is never used."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from autoscaler.api_keys import BadKeys
from manifests.parse.documents import MAX_FILE_BYTES

DEBOUNCE_POLLS = 5  # for which new content must stay the same: a second, at the pace of `up`
_Content = bytes | str  # a file's bytes, or why it cannot be read


@dataclass
class _WatchedFile:
    accepted: _Content
    latest: _Content
    unchanged_polls: int = 0


class KeyFileWatcher:
    """Holds the content that each key file had when it last stopped changing."""

    def __init__(self) -> None:
        self._files: dict[Path, _WatchedFile] = {}

    def poll(self, paths: Collection[Path]) -> bool:
        """Reads these files, forgets all others, and returns whether new content was accepted."""
        self._files = {path: file for path, file in self._files.items() if path in paths}
        changed = False
        for path in paths:
            content = _read(path)
            file = self._files.setdefault(path, _WatchedFile(accepted=content, latest=content))
            if content == file.latest:
                file.unchanged_polls += 1
            else:
                file.latest, file.unchanged_polls = content, 0
            if file.unchanged_polls >= DEBOUNCE_POLLS and file.accepted != content:
                file.accepted, changed = content, True
        return changed

    def content(self, path: Path) -> bytes | BadKeys:
        """Returns the accepted content of a polled file, or the error of reading it."""
        content = self._files[path].accepted
        return content if isinstance(content, bytes) else BadKeys(f"{path} {content}")


def _read(path: Path) -> _Content:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            return "is not a file"
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return data if len(data) <= MAX_FILE_BYTES else "is larger than the limit of 1 MiB"
