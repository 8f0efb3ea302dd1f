"""Turns a trace of requests, or a series of rates, into workloads."""

import itertools
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from headrace_core.errors import BadInput
from loadtest import cells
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
from serve.api.prefixes import stable_hash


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
    table = open_table(path)
    is_series = "rate" in table.columns
    start_s, end_s = options.window_s or (0, math.inf)

    def require_within_limits(requests: float, duration_s: float, doubt: str) -> None:
        try:
            check_limits(requests * rate_scale * time_scale, duration_s * time_scale)
        except BadInput as error:
            advice = f"{error}, or choose a part, as with --trace-window 0-1h"
            raise BadInput(f"{path}: {advice}{f' ({doubt})' if doubt else ''}") from None

    if not is_series and not options.window_s:
        require_within_limits(table.line_count - 1, 0, "")  # before minutes are spent on parsing
    times_s, time_doubt = _read_times_s(table, options.time_unit)
    if is_series:
        all_steps, warnings = _read_steps(table, times_s)
        steps = list(_steps_within(all_steps, start_s, end_s))
        count = sum(step.seconds * step.first_rate for step in steps)
        duration_s, is_empty = sum(step.seconds for step in steps), not steps
    else:
        chosen = bytes(start_s <= time_s < end_s for time_s in times_s)
        count = sum(chosen)
        duration_s, is_empty = min(end_s, max(times_s)) - start_s, not count
    if is_empty:
        raise BadInput(f"{path}: has no row in that window; its last is at {max(times_s):,.0f} s")
    require_within_limits(count, duration_s, time_doubt)
    if is_series:
        draw = partial(from_steps, steps, lengths)
    else:
        # The times come first, so that the rows after the window are not parsed again.
        rows = zip(times_s[: chosen.rindex(1) + 1], table.rows(), strict=False)
        requests, warnings = _read_requests(
            table, itertools.compress(rows, chosen), options.block_tokens
        )
        draw = partial(from_requests, requests)
    return Trace(
        partial(draw, rate_scale=rate_scale, time_scale=time_scale),
        [f"{path}: {warning}" for warning in (table.warning, time_doubt, *warnings) if warning],
    )


def _read_times_s(table: Table, stated_unit: str | None) -> tuple[Sequence[float], str]:
    """Returns each row's time after the earliest, and any doubt about their unit."""
    parse: Callable[[str], float]
    has_dates = cells.is_date(table.text(next(table.rows()), "time"))
    if has_dates:
        parse = cells.date_parser(table.text(row, "time") for row in table.rows())
    else:
        parse = partial(cells.parse_number, decimal_comma=table.decimal_comma)
    times = array("d", (table.value(row, "time", parse) for row in table.rows()))
    if has_dates:
        unit, doubt = "s", "times are dates, so --trace-time-unit is ignored" if stated_unit else ""
    elif stated_unit:
        unit, doubt = stated_unit, ""
    elif "rate" in table.columns:
        unit, doubt = series_time_unit(times, table.heading_time_unit)
    else:
        unit, doubt = request_time_unit(times, table.heading_time_unit, table.is_json)
    first, unit_s = min(times), UNITS_S[unit]
    # A float of epoch seconds is exact to about 1 µs.
    return array("d", (round((time - first) * unit_s, 5) for time in times)), doubt


def _read_requests(
    table: Table, rows: Iterator[tuple[float, Row]], stated_block_tokens: int | None
) -> tuple[list[ScheduledRequest], list[str]]:
    """Returns the requests of timed rows, in order and from time zero, and any warnings."""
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
    scheduled = (
        ScheduledRequest(
            at_s=round(request.at_s - first_s, 5),
            prompt_tokens=max(1, request.prompt_tokens),
            output_tokens=max(1, request.output_tokens),
            blocks=request.blocks,
            block_tokens=block_tokens,
        )
        for request in requests
    )
    return sorted(scheduled), warnings


def _parse_blocks(cell: str) -> tuple[int, ...]:
    """Parses a list of block ids, which are numbers or digests. JSON's null is no blocks."""
    ids = [] if cell == "None" else re.findall(r"[^\s,;|\[\]()'\"]+", cell)
    plain_ids = (id.removesuffix(".0") for id in ids)
    return tuple(int(id) if id.isdecimal() else stable_hash(id) for id in plain_ids)


def _read_steps(table: Table, times_s: Sequence[float]) -> tuple[list[LoadStep], list[str]]:
    """Returns rates as steps, the last as long as the one before it, and any warnings."""
    parse = partial(cells.parse_number, decimal_comma=table.decimal_comma)
    rates: defaultdict[float, dict[str, float]] = defaultdict(dict)  # by time, then by model
    for at_s, row in zip(times_s, table.rows(), strict=True):
        model = table.text(row, "model") if "model" in table.columns else ""
        if model in rates[at_s]:
            raise BadInput(f"{table.path}:{row[0]}: this time is given twice")
        rates[at_s][model] = table.value(row, "rate", parse)
    if len(rates) < 2:
        raise BadInput(f"{table.path}: a series of rates needs two rows, to tell their length")
    starts_s, period_s = sorted(rates), table.rate_period_s
    lengths_s = [next_s - at_s for at_s, next_s in itertools.pairwise(starts_s)]
    totals = [sum(rates[at_s].values()) / period_s for at_s in starts_s]
    steps = list(map(LoadStep, [*lengths_s, lengths_s[-1]], totals, totals))
    models = {model for by_model in rates.values() for model in by_model}
    return steps, [f"the rates of its {len(models)} models are added"] if len(models) > 1 else []


def _steps_within(steps: Sequence[LoadStep], start_s: float, end_s: float) -> Iterator[LoadStep]:
    """Yields the parts of steady steps that lie between two times."""
    at_s = 0.0
    for step in steps:
        seconds = step.seconds - max(0, start_s - at_s) - max(0, at_s + step.seconds - end_s)
        if seconds > 0:
            yield step._replace(seconds=seconds)
        at_s += step.seconds
