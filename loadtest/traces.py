"""Turns a trace of requests, or a series of rates, into workloads."""

import itertools
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from headrace_core.errors import BadInput
from loadtest import cells
from loadtest.trace_models import service_keys
from loadtest.trace_table import Row, Table, open_table
from loadtest.trace_units import UNITS_S, block_size, request_time_unit, series_time_unit
from loadtest.workload import (
    Lengths,
    LoadStep,
    ScheduledRequest,
    Workload,
    check_limits,
    from_requests,
    from_steps,
)
from manifests.spec import ServiceSpec
from serve.api.prefixes import stable_hash

_WHOLE = ""  # the key of a load that is not split among services


class TraceOptions(NamedTuple):
    """What a user states about a trace. Whatever is None follows from the data."""

    time_unit: str | None = None  # a key of `UNITS_S`
    block_tokens: int | None = None
    window_s: tuple[float, float] | None = None  # the part to use, from the trace's first time


class Trace(NamedTuple):
    """A trace that has been read, and what its user should know about how."""

    draw: Callable[[int], Workload]  # gives the workload for a seed
    warnings: list[str]


def read_trace(
    path: Path, lengths: Lengths, seed: int, rate_scale: float = 1, time_scale: float = 1
) -> Workload:
    """Returns one workload of a whole trace. `open_trace` also takes options and gives warnings."""
    return open_trace(path, lengths, rate_scale, time_scale, TraceOptions()).draw(seed)


def open_trace(
    path: Path, lengths: Lengths, rate_scale: float, time_scale: float, options: TraceOptions
) -> Trace:
    """Reads a trace in any of the formats. `lengths` is used only for a series of rates."""
    reader = _Reader(open_table(path), lengths, rate_scale, time_scale, options)
    return Trace(reader.read()[_WHOLE], reader.warnings)


def open_fleet_trace(
    path: Path,
    lengths: Lengths,
    rate_scale: float,
    time_scale: float,
    options: TraceOptions,
    services: Sequence[ServiceSpec],
) -> tuple[dict[str, Callable[[int], Workload]], list[str]]:
    """Reads a trace whose `model` column names the services, and returns any warnings too.

    Each service's key gets a function that draws its workload. A trace without that column is not
    split, and gives none.
    """
    table = open_table(path)
    if "model" not in table.columns:
        return {}, []
    reader = _Reader(table, lengths, rate_scale, time_scale, options, services)
    return reader.read(), reader.warnings


@dataclass
class _Reader:
    """Reads a table as one load for each of `services`, or without any as one load in all."""

    table: Table
    lengths: Lengths
    rate_scale: float
    time_scale: float
    options: TraceOptions
    services: Sequence[ServiceSpec] = ()
    warnings: list[str] = field(default_factory=list)

    def read(self) -> dict[str, Callable[[int], Workload]]:
        """Returns, by service, a function that draws the workload for a seed."""
        table, is_series = self.table, "rate" in self.table.columns
        if not is_series and not self.options.window_s:
            self._require_within_limits(table.line_count - 1, 0, "")  # before minutes of parsing
        times_s, time_doubt = _read_times_s(table, self.options.time_unit)
        self._warn(table.warning, *table.column_warnings, time_doubt)
        draws = (self._read_series if is_series else self._read_recording)(times_s, time_doubt)
        return {
            key: partial(draw, rate_scale=self.rate_scale, time_scale=self.time_scale)
            for key, draw in draws.items()
        }

    def _read_series(self, times_s: Sequence[float], doubt: str) -> dict[str, partial[Workload]]:
        rates = _read_rates(self.table, times_s)
        models = {model for by_model in rates.values() for model in by_model}
        if len(models) > 1 and not self.services:
            self._warn(f"the rates of its {len(models)} models are added")
        periods = list(_periods_within(sorted(rates), *self._window_s))
        if not periods:
            raise self._empty_window(times_s)
        period_s = self.table.rate_period_s
        count = sum(seconds * sum(rates[at_s].values()) / period_s for at_s, seconds in periods)
        self._require_within_limits(count, sum(seconds for _, seconds in periods), doubt)
        row_keys = self._keys_of(self.table.rows())
        key_of = dict(zip(map(self.table.model, self.table.rows()), row_keys, strict=False))
        steps: dict[str, list[LoadStep]] = {key: [] for key in self._keys}
        for at_s, seconds in periods:
            totals = dict.fromkeys(steps, 0.0)
            for model, rate in sorted(rates[at_s].items()):
                totals[key_of[model]] += rate
            for key, total in totals.items():
                steps[key].append(LoadStep(seconds, total / period_s, total / period_s))
        return {key: partial(from_steps, some, self.lengths) for key, some in steps.items()}

    def _read_recording(self, times_s: Sequence[float], doubt: str) -> dict[str, partial[Workload]]:
        start_s, end_s = self._window_s
        chosen = bytes(start_s <= time_s < end_s for time_s in times_s)
        if not any(chosen):
            raise self._empty_window(times_s)
        self._require_within_limits(sum(chosen), min(end_s, max(times_s)) - start_s, doubt)

        def rows() -> Iterator[Row]:
            # The rows after the window are not parsed again.
            until_last = itertools.islice(self.table.rows(), chosen.rindex(1) + 1)
            return itertools.compress(until_last, chosen)

        row_keys = self._keys_of(rows())
        timed_rows = zip(itertools.compress(times_s, chosen), rows(), strict=True)
        requests, warnings = _read_requests(self.table, timed_rows, self.options.block_tokens)
        self._warn(*warnings)
        by_key: dict[str, list[ScheduledRequest]] = {key: [] for key in self._keys}
        for key, request in zip(row_keys, requests, strict=False):
            by_key[key].append(request)
        return {key: partial(from_requests, sorted(some)) for key, some in by_key.items()}

    @property
    def _window_s(self) -> tuple[float, float]:
        return self.options.window_s or (0, math.inf)

    @property
    def _keys(self) -> list[str]:
        return [service.key for service in self.services] or [_WHOLE]

    def _keys_of(self, rows: Iterator[Row]) -> Iterable[str]:
        if self.services:
            return service_keys(self.table, rows, self.services)
        return itertools.repeat(_WHOLE)

    def _warn(self, *warnings: str) -> None:
        self.warnings += [f"{self.table.path}: {warning}" for warning in warnings if warning]

    def _empty_window(self, times_s: Sequence[float]) -> BadInput:
        return BadInput(
            f"{self.table.path}: has no row in that window; its last is at {max(times_s):,.0f} s"
        )

    def _require_within_limits(self, requests: float, duration_s: float, doubt: str) -> None:
        scaled = requests * self.rate_scale * self.time_scale
        try:
            check_limits(scaled, duration_s * self.time_scale, len(self._keys))
        except BadInput as error:
            advice = f"{error}, or choose a part, as with --trace-window 0-1h"
            raise BadInput(f"{self.table.path}: {advice}{f' ({doubt})' if doubt else ''}") from None


def _read_times_s(table: Table, stated_unit: str | None) -> tuple[Sequence[float], str]:
    """Returns each row's time after the earliest, and any doubt about their unit."""
    times: Sequence[float]
    if dated := _read_dates_s(table, stated_unit):
        unit, (times, doubt) = "s", dated
    else:
        times = _parse_times(table, partial(cells.parse_number, decimal_comma=table.decimal_comma))
        if stated_unit:
            unit, doubt = stated_unit, ""
        elif "rate" in table.columns:
            unit, doubt = series_time_unit(times, table.heading_time_unit)
        else:
            unit, doubt = request_time_unit(times, table.heading_time_unit, table.is_json)
    first, unit_s = min(times), UNITS_S[unit]
    # A float of epoch seconds is exact to about 1 µs.
    return array("d", (round((time - first) * unit_s, 5) for time in times)), doubt


def _read_dates_s(table: Table, stated_unit: str | None) -> tuple[Sequence[float], str] | None:
    """Returns each row's time and any doubt about it, or None if the times are numbers."""
    first = table.text(next(table.rows()), "time")
    if not cells.is_date(first):
        if stated_unit:
            return None
        try:
            times_s = _parse_times(table, cells.parse_compact_date)
        except BadInput:
            return None
        return times_s, f"times such as {first} are read as dates; --trace-time-unit states a unit"
    parse = cells.date_parser(table.text(row, "time") for row in table.rows())
    times_s = _parse_times(table, parse)
    doubts = ["times are dates, so --trace-time-unit is ignored"] if stated_unit else []
    if cells.is_time_of_day(first) and any(days := cells.days_passed(times_s)):
        times_s = array("d", (t + day * UNITS_S["d"] for t, day in zip(times_s, days, strict=True)))
        doubts.append("times have no date, and are read as passing midnight")
    return times_s, "; ".join(doubts)


def _parse_times(table: Table, parse: Callable[[str], float]) -> Sequence[float]:
    return array("d", (table.value(row, "time", parse) for row in table.rows()))


def _read_requests(
    table: Table, rows: Iterator[tuple[float, Row]], stated_block_tokens: int | None
) -> tuple[list[ScheduledRequest], list[str]]:
    """Returns a request for each timed row, the earliest at time zero, and any warnings."""
    requests = [
        ScheduledRequest(
            at_s=at_s,
            prompt_tokens=table.value(row, "prompt", cells.parse_count),
            output_tokens=table.value(row, "output", cells.parse_count),
            blocks=table.value(row, "blocks", _parse_blocks) if "blocks" in table.columns else (),
        )
        for at_s, row in rows
    ]
    try:
        block_tokens, block_doubt = block_size(requests, stated_block_tokens)
    except ValueError as error:
        raise BadInput(f"{table.path}: {error}") from None
    warnings = [block_doubt]
    if empty := sum(not (request.prompt_tokens and request.output_tokens) for request in requests):
        warnings.append(
            f"{empty:,} of {len(requests):,} requests have a length of 0, as failed ones do; "
            "they still arrive, with a length of 1"
        )
    first_s = min(request.at_s for request in requests)
    scheduled = [
        ScheduledRequest(
            at_s=round(request.at_s - first_s, 5),
            prompt_tokens=max(1, request.prompt_tokens),
            output_tokens=max(1, request.output_tokens),
            blocks=request.blocks,
            block_tokens=block_tokens,
        )
        for request in requests
    ]
    return scheduled, warnings


def _parse_blocks(cell: str) -> tuple[int, ...]:
    """Parses a list of block ids, which are numbers or digests. JSON's null is no blocks."""
    ids = [] if cell == "None" else re.findall(r"[^\s,;|\[\]()'\"]+", cell)
    plain_ids = (id.removesuffix(".0") for id in ids)
    return tuple(int(id) if id.isdecimal() else stable_hash(id) for id in plain_ids)


def _read_rates(table: Table, times_s: Sequence[float]) -> dict[float, dict[str, float]]:
    """Returns a series' rates as they are written, by time and then by model."""
    parse = partial(cells.parse_number, decimal_comma=table.decimal_comma)
    rates: defaultdict[float, dict[str, float]] = defaultdict(dict)
    for at_s, row in zip(times_s, table.rows(), strict=True):
        model = table.model(row)
        if model in rates[at_s]:
            raise BadInput(f"{table.path}:{row[0]}: this time is given twice")
        rates[at_s][model] = table.value(row, "rate", parse)
    if len(rates) < 2:
        raise BadInput(f"{table.path}: a series of rates needs two rows, to tell their length")
    return rates


def _periods_within(
    times_s: Sequence[float], start_s: float, end_s: float
) -> Iterator[tuple[float, float]]:
    """Yields each time of a series, with the seconds of its period that lie between two times.

    The last period is as long as the one before it.
    """
    lengths_s = [next_s - at_s for at_s, next_s in itertools.pairwise(times_s)]
    for at_s, length_s in zip(times_s, [*lengths_s, lengths_s[-1]], strict=True):
        seconds = length_s - max(0, start_s - at_s) - max(0, at_s + length_s - end_s)
        if seconds > 0:
            yield at_s, seconds
