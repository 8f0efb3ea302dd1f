"""Gives a view of one folder of a listing, whose small files can be read before the download."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Self

from serve.weights.for_engine.names import is_leftover
from serve.weights.source import File, ReadFile


@dataclass(frozen=True)
class ListedFolder:
    """The files under one folder of a source, by their paths relative to that folder."""

    files: dict[str, File]
    source_name: str
    read: ReadFile
    prefix: str = ""  # the folder's path in the source and a slash; empty at the top

    @classmethod
    def of(cls, listing: Sequence[File], source_name: str, read: ReadFile) -> Self:
        return cls({file.path: file for file in sorted(listing)}, source_name, read)

    @property
    def name(self) -> str:
        """Returns the name that messages use."""
        return f"{self.prefix} of {self.source_name}" if self.prefix else self.source_name

    def under(self, subfolder: str) -> Self:
        """Returns a subfolder, or this folder for an empty path."""
        prefix = f"{subfolder}/" if subfolder else ""
        files = {
            path.removeprefix(prefix): file
            for path, file in self.files.items()
            if path.startswith(prefix)
        }
        return replace(self, files=files, prefix=self.prefix + prefix)

    def without(self, patterns: Sequence[str]) -> Self:
        """Returns this folder without the files that match any of these patterns."""
        files = {
            path: file
            for path, file in self.files.items()
            if not any(fnmatchcase(path, pattern) for pattern in patterns)
        }
        return replace(self, files=files)

    def as_listing(self) -> list[File]:
        """Returns the files as a source of this folder alone would list them."""
        return [replace(file, path=path) for path, file in self.files.items()]

    def glob(self, pattern: str) -> list[str]:
        """Returns the names that match at the folder's top level, without the leftovers."""
        return [
            path
            for path in self.files
            if "/" not in path and fnmatchcase(path, pattern) and not is_leftover(path)
        ]

    def read_json(self, path: str) -> Any:
        """Returns what a file holds, or None if it is absent or is not JSON."""
        try:
            return json.loads(self.read(self.files[path])) if path in self.files else None
        except (ValueError, RecursionError):
            return None

    def read_object(self, path: str) -> dict[str, Any]:
        """Returns the JSON object in a file, or an empty one."""
        content = self.read_json(path)
        return content if isinstance(content, dict) else {}
