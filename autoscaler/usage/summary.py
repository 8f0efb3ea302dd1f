"""Sums days of usage into the rows that `headrace usage` shows."""

from collections import defaultdict
from collections.abc import AsyncIterable
from typing import Any

from autoscaler.usage.day import UsageDay, date_of

_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


async def token_rows(days: AsyncIterable[UsageDay], by_day: bool) -> list[dict[str, Any]]:
    sums: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(_COUNTS))
    async for day in days:
        date = (date_of(day.number),) if by_day else ()
        for (namespace, service, key), counts in day.rows.items():
            row = sums[*date, key, namespace, service]
            row[:] = map(sum, zip(row, counts, strict=True))
    columns = (*(("day",) if by_day else ()), "key", "namespace", "service", *_COUNTS)
    return [dict(zip(columns, (*row, *sums[row]), strict=True)) for row in sorted(sums)]


async def gpu_rows(
    days: AsyncIterable[UsageDay], by_day: bool, unix_s: float
) -> list[dict[str, Any]]:
    seconds: dict[tuple[str, ...], float] = defaultdict(float)
    async for day in days:
        date = (date_of(day.number),) if by_day else ()
        for service, gpu_seconds in day.gpu_seconds_until(unix_s).items():
            seconds[*date, *service.split("/")] += gpu_seconds
    columns = (*(("day",) if by_day else ()), "namespace", "service", "gpu_hours")
    return [
        dict(zip(columns, (*row, round(seconds[row] / 3600, 6)), strict=True))
        for row in sorted(seconds)
    ]
