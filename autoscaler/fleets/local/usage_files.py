"""Stores the usage of `headrace up` as one file for each day."""

import asyncio
import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from headrace_core.errors import HeadraceError

_SUFFIX = ".json.gz"
_EXISTS = "exists"  # a file needs no version, since the lock admits one writer


class UsageFiles:
    """Implements `UsageStore`. Another `up` that runs at the same time gets a folder of its own."""

    save_every_s = 0.0
    replicas_outlive_it = False

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._locked: tuple[Path, IO[str]] | None = None

    async def dates(self) -> list[str]:
        with self._folder() as folder:
            return [file.name.removesuffix(_SUFFIX) for file in folder.glob(f"*{_SUFFIX}")]

    async def load(self, date: str) -> tuple[bytes, str] | None:
        with self._folder() as folder:
            file = folder / f"{date}{_SUFFIX}"
            return (file.read_bytes(), _EXISTS) if file.exists() else None

    async def save(self, date: str, data: bytes, version: str) -> str:
        with self._folder() as folder:
            await asyncio.to_thread(_replace, folder / f"{date}{_SUFFIX}", data)
        return _EXISTS

    async def delete(self, date: str) -> None:
        with self._folder() as folder:
            (folder / f"{date}{_SUFFIX}").unlink(missing_ok=True)

    def describe(self, date: str) -> str:
        with self._folder() as folder:
            return str(folder / f"{date}{_SUFFIX}")

    def close(self) -> None:
        if self._locked:
            self._locked[1].close()

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        try:
            self._locked = self._locked or _lock_first_free(self._parent)
            yield self._locked[0]
        except OSError as error:
            raise HeadraceError(f"{error.filename or self._parent}: {error.strerror}") from None


def _lock_first_free(parent: Path) -> tuple[Path, IO[str]]:
    for number in itertools.count(1):
        folder = parent / str(number)
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            lock.close()
    return folder, lock


def _replace(file: Path, data: bytes) -> None:
    temporary = file.with_suffix(".new")
    with temporary.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    temporary.replace(file)
