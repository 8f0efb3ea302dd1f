"""Defines how something other than the store, such as another replica, supplies ranges."""

from collections.abc import Callable, Generator
from enum import Enum
from typing import NamedTuple, Protocol

from serve.weights.ranges import Range
from serve.weights.source import File


class Offer(NamedTuple):
    """A whole range. `chunks` runs in a worker's thread, and fails by HeadraceError or OSError."""

    chunks: Generator[bytes, None, None]
    crc32: int | None  # of the range as it came from the store, if that is known


class Advice(Enum):
    """What to do about a range for which there is no offer."""

    ORIGIN = "read it from the store now"
    LATER = "take another range first"


class Supplier(Protocol):
    """Is asked for each range before the store is."""

    def offer(self, part: Range) -> Offer | Advice:
        """Answers at once. It is called by one thread at a time, which is free to do as told."""

    def reject(self, part: Range, reason: str) -> None:
        """Is told that the last offer of this range failed, or that its bytes were bad."""


# Is called with a model's digest and its files, before any download.
SupplierFor = Callable[[str, list[File]], Supplier | None]
