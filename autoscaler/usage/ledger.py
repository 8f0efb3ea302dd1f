"""Keeps the days whose usage is changing in memory, and writes them to a store."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from itertools import groupby
from typing import Protocol

from autoscaler.usage.day import UsageDay, date_of
from headrace_core.errors import HeadraceError
from serve.protocol import DAY_S, UsageBatch

KEPT_DAYS = 90


class ChangedElsewhere(HeadraceError):
    """Another autoscaler has written a day since this one read it."""


class UsageStore(Protocol):
    """Holds the bytes of each day, by its date. Its methods raise `HeadraceError`."""

    save_every_s: float
    replicas_outlive_it: bool  # they go on holding their GPUs while no autoscaler runs

    async def dates(self) -> list[str]: ...

    async def load(self, date: str) -> tuple[bytes, str] | None:
        """Returns a day's bytes, and the version that `save` needs to replace them."""

    async def save(self, date: str, data: bytes, version: str) -> str:
        """Writes a day, of which `version` is empty if it is new. Returns its new version."""

    async def delete(self, date: str) -> None: ...

    def describe(self, date: str) -> str:
        """Names the place of a day, for an error message."""


class Ledger:
    """Reads each day once, when it is first needed. Its methods raise `HeadraceError`."""

    def __init__(self, store: UsageStore) -> None:
        self._store = store
        self._days: dict[int, UsageDay] = {}
        self._versions: dict[int, str] = {}
        self._unsaved: set[int] = set()
        self._gpus_day: int | None = None  # the day on which GPUs were last counted

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    async def day(self, number: int) -> UsageDay:
        if number not in self._days:
            self._days[number], self._versions[number] = await self._read(number)
        return self._days[number]

    async def add(self, boot_id: str, batch: UsageBatch) -> None:
        for number, rows in groupby(sorted(batch.rows), key=lambda row: row.day):
            if (await self.day(number)).add(boot_id, batch.number, rows):
                self._unsaved.add(number)

    async def hold_gpus(self, gpus: Mapping[str, int], unix_s: float) -> None:
        """Notes which GPUs the services hold now."""
        today = await self.day(int(unix_s // DAY_S))
        is_continuous = self._gpus_day is not None or self._store.replicas_outlive_it
        if self._gpus_day != today.number and not today.gpus_since_s and is_continuous:
            yesterday = await self.day(today.number - 1)
            today.hold_gpus(yesterday.gpus, today.number * DAY_S)
            if today.gpus:
                self._unsaved.add(today.number)
        if not is_continuous:  # their time ended with the last write, not now
            for day in (await self.day(await self._last_stored(today.number)), today):
                if day.gpus:
                    day.gpus = {}
                    self._unsaved.add(day.number)
        self._gpus_day = today.number
        if gpus != today.gpus or (gpus and not self._store.replicas_outlive_it):
            today.hold_gpus(gpus, unix_s)
            self._unsaved.add(today.number)

    async def save(self, today: int) -> None:
        """Writes the days that have changed. With a day's first write, it deletes the oldest."""
        for number in sorted(self._unsaved):
            data = await asyncio.to_thread(self._days[number].to_bytes)
            version = self._versions[number]
            self._versions[number] = await self._store.save(date_of(number), data, version)
            self._unsaved.discard(number)
            if not version:
                for date in await self._store.dates():
                    if date < date_of(today - KEPT_DAYS):
                        await self._store.delete(date)
        self._days = {number: day for number, day in self._days.items() if number >= today - 1}

    async def days(self, first: int, today: int) -> AsyncIterator[UsageDay]:
        """Yields the days that have usage, without keeping those that it has to read."""
        stored = set(await self._store.dates())
        for number in range(max(first, today - KEPT_DAYS), today + 1):
            if number in self._days:
                yield self._days[number]
            elif date_of(number) in stored:
                yield (await self._read(number))[0]
            await asyncio.sleep(0)

    async def _last_stored(self, today: int) -> int:
        stored = set(await self._store.dates())
        numbers = range(today, today - KEPT_DAYS - 1, -1)
        return next((number for number in numbers if date_of(number) in stored), today)

    async def _read(self, number: int) -> tuple[UsageDay, str]:
        date = date_of(number)
        if not (stored := await self._store.load(date)):
            return UsageDay(number), ""
        try:
            return await asyncio.to_thread(UsageDay.from_bytes, number, stored[0]), stored[1]
        except HeadraceError as error:
            raise HeadraceError(
                f"{error}; restore or delete {self._store.describe(date)}"
            ) from None
