"""Defines one day's usage, and the format in which it is stored: gzipped JSON with a version."""

import gzip
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta

import msgspec

from headrace_core.errors import HeadraceError
from serve.protocol import DAY_S, UsageRow

VERSION = 1
# These keep a day within the 1 MiB of a ConfigMap. A namespace with few rows always gets more.
MAX_ROWS, MIN_ROWS_OF_NAMESPACE = 10_000, 20
OTHER = "(other)"  # the service and the key of what has no row of its own


class _Stored(msgspec.Struct):
    version: int
    rows: list[tuple[str, str, str, int, int, int, int]] = []
    batches: dict[str, int] = {}
    gpu_seconds: dict[str, float] = {}
    gpus: dict[str, int] = {}
    gpus_since_s: float = 0


@dataclass
class UsageDay:
    """The usage of one day in UTC. Services go by `namespace/name`."""

    number: int  # since 1970
    # By namespace, service and key: requests, and prompt, cached and completion tokens.
    rows: dict[tuple[str, str, str], list[int]] = field(default_factory=dict)
    batches: dict[str, int] = field(default_factory=dict)  # the last added, by gateway boot
    # GPU time is the sum so far and the GPUs held since, so a settled fleet needs no write.
    gpu_seconds: dict[str, float] = field(default_factory=dict)
    gpus: dict[str, int] = field(default_factory=dict)
    gpus_since_s: float = 0

    def add(self, boot_id: str, batch_number: int, rows: Iterable[UsageRow]) -> bool:
        """Adds a batch's rows of this day, and returns false if they had been added before."""
        if batch_number <= self.batches.get(boot_id, 0):
            return False
        self.batches[boot_id] = batch_number
        for _, namespace, service, key, *counts in rows:
            sums = self.rows.get((namespace, service, key)) or self._new_row(
                namespace, service, key
            )
            for index, count in enumerate(counts):
                sums[index] += count
        return True

    def hold_gpus(self, gpus: Mapping[str, int], unix_s: float) -> None:
        """Notes which GPUs the services hold from now on."""
        self.gpu_seconds = self.gpu_seconds_until(unix_s)
        self.gpus, self.gpus_since_s = dict(gpus), max(unix_s, self.gpus_since_s)

    def gpu_seconds_until(self, unix_s: float) -> dict[str, float]:
        elapsed_s = max(0, min(unix_s, (self.number + 1) * DAY_S) - self.gpus_since_s)
        return self.gpu_seconds | {
            service: self.gpu_seconds.get(service, 0) + gpus * elapsed_s
            for service, gpus in self.gpus.items()
        }

    def tokens_by_team(self) -> Counter[str]:
        """Returns the tokens that count towards daily limits, by `namespace/name`."""
        tokens = Counter[str]()
        for (namespace, _, key), (_, prompt, _, completion) in self.rows.items():
            tokens[f"{namespace}/{key}"] += prompt + completion
        return tokens

    def to_bytes(self) -> bytes:
        rows = [(*row, *counts) for row, counts in self.rows.items()]
        stored = {"version": VERSION, "rows": rows, "batches": self.batches}
        stored |= {"gpu_seconds": self.gpu_seconds, "gpus": self.gpus}
        return gzip.compress(msgspec.json.encode(stored | {"gpus_since_s": self.gpus_since_s}), 6)

    @classmethod
    def from_bytes(cls, number: int, data: bytes) -> "UsageDay":
        """Parses what `to_bytes` wrote. Raises `HeadraceError`."""
        try:
            stored = msgspec.json.decode(gzip.decompress(data), type=_Stored)
            if stored.version != VERSION:
                raise ValueError(f"its version is {stored.version}, and this reads {VERSION}")
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise HeadraceError(f"the usage of {date_of(number)} cannot be read: {error}") from None
        rows = {row[:3]: list(row[3:]) for row in stored.rows}
        return cls(
            number, rows, stored.batches, stored.gpu_seconds, stored.gpus, stored.gpus_since_s
        )

    def _new_row(self, namespace: str, service: str, key: str) -> list[int]:
        if len(self.rows) >= MAX_ROWS and (
            (namespace, OTHER, OTHER) in self.rows
            or sum(row[0] == namespace for row in self.rows) >= MIN_ROWS_OF_NAMESPACE
        ):
            service = key = OTHER
        return self.rows.setdefault((namespace, service, key), [0, 0, 0, 0])


def date_of(day_number: int) -> str:
    """Returns a day's date, such as `2027-01-31`."""
    return (date(1970, 1, 1) + timedelta(day_number)).isoformat()
