"""Reads traces: Azure's CSV and Mooncake's JSONL of requests, and CSV series of rates."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from headrace_core.errors import BadInput
from loadtest import cells
from loadtest.workload import (
    Lengths,
    LoadStep,
    ScheduledRequest,
    Workload,
    from_requests,
    from_steps,
)

MAX_FILE_BYTES = 1 << 30
_HEADER_WITHIN_LINES = 30
_COLUMNS = {
    "time": ("timestamp", "time", "ts", "times", "seconds", "datetime"),
    "prompt": ("contexttokens", "prompttokens", "inputtokens", "inputlength"),
    "output": ("generatedtokens", "outputtokens", "completiontokens", "outputlength"),
    "rate": ("raterps", "rate", "rps"),
}
T = TypeVar("T")


class _Table(NamedTuple):
    """The data rows of a CSV file, and where its columns are."""

    path: Path
    columns: dict[str, tuple[int, str]]  # by role: the position and the heading
    rows: list[tuple[int, list[str]]]  # each with its line number
    decimal_comma: bool

    def texts(self, role: str) -> list[str]:
        index = self.columns[role][0]
        return [row[index].strip() if index < len(row) else "" for _, row in self.rows]

    def values(self, role: str, parse: Callable[[str], T]) -> list[T]:
        """Parses a column. Raises `BadInput` with the line and heading of a bad cell."""
        values = []
        for (line, _), text in zip(self.rows, self.texts(role), strict=True):
            try:
                values.append(parse(text))
            except ValueError as error:
                raise BadInput(f"{self.path}:{line}: {self.columns[role][1]}: {error}") from None
        return values


def read_trace(
    path: Path, lengths: Lengths, seed: int, rate_scale: float = 1, time_scale: float = 1
) -> Workload:
    """Reads a trace in any of the formats. `lengths` is used only for a series of rates."""
    text = _read_text(path)
    if re.match(r"\s*\[\s*\{", text):
        raise BadInput(f"{path}:1: is a JSON array; write one request a line, as JSON Lines")
    if re.search(r"^[ \t]*\{", text[:4096], re.MULTILINE):
        requests = list(_json_requests(path, text))
    else:
        table = _read_table(path, text)
        if "rate" in table.columns:
            return from_steps(_rate_steps(table), lengths, seed, rate_scale, time_scale)
        times = table.values("time", cells.time_parser(table.texts("time"), table.decimal_comma))
        counts = (table.values(role, cells.parse_count) for role in ("prompt", "output"))
        requests = list(map(ScheduledRequest, times, *counts))
    first_s = min(request.at_s for request in requests)
    # A server gives at least one token, and a float of epoch seconds is exact to about 1 µs.
    requests = [
        ScheduledRequest(
            at_s=round(request.at_s - first_s, 5),
            prompt_tokens=max(1, request.prompt_tokens),
            output_tokens=max(1, request.output_tokens),
            blocks=request.blocks,
        )
        for request in requests
    ]
    return from_requests(sorted(requests), seed, rate_scale, time_scale)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path}: larger than the limit of 1 GiB for a trace")
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    if data.startswith((b"PK\3\4", b"\x1f\x8b")):
        raise BadInput(f"{path}: is a workbook or an archive; save or unpack it as CSV")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only titles and notes can hold more than ASCII, so their encoding does not matter.
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


def _json_requests(path: Path, text: str) -> Iterator[ScheduledRequest]:
    for line, row in enumerate(io.StringIO(text, newline=None), 1):
        if not row.strip() or row.startswith("#"):
            continue
        try:
            fields = {name.lower(): value for name, value in json.loads(row).items()}
            yield ScheduledRequest(
                at_s=_field(fields, "timestamp", cells.parse_number) / 1000,
                prompt_tokens=_field(fields, "input_length", cells.parse_count),
                output_tokens=_field(fields, "output_length", cells.parse_count),
                blocks=tuple(map(int, fields.get("hash_ids") or ())),
            )
        except KeyError as error:
            raise BadInput(f"{path}:{line}: the field {error} is missing") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise BadInput(f"{path}:{line}: not one request as a JSON object: {error}") from None


def _field(fields: dict[str, object], name: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(str(fields[name]))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _read_table(path: Path, text: str) -> _Table:
    """Tries each delimiter until one gives a known header near the top of the file."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            for header in itertools.islice(reader, _HEADER_WITHIN_LINES):
                if columns := _columns(header):
                    rows = [(reader.line_num, row) for row in reader if _is_data(row, header)]
                    if not rows:
                        raise BadInput(f"{path}: has a header and no rows")
                    commas = delimiter == ";" and any("," in "".join(row) for _, row in rows)
                    return _Table(path, columns, rows, decimal_comma=commas)
        except csv.Error as error:
            raise BadInput(f"{path}:{reader.line_num}: not CSV: {error}") from None
    raise BadInput(
        f"{path}:1: no header found; a trace has the columns TIMESTAMP, ContextTokens and "
        "GeneratedTokens, or t_s and rate_rps"
    )


def _columns(header: list[str]) -> dict[str, tuple[int, str]]:
    """Returns the position and heading of each role's column, or nothing if this is no header."""
    by_role = {
        role: (index, heading.strip())
        for index, heading in reversed(list(enumerate(header)))
        for role, names in _COLUMNS.items()
        if re.sub("[^a-z]", "", heading.lower()) in names
    }
    for roles in (("time", "prompt", "output"), ("time", "rate")):
        if all(role in by_role for role in roles):
            return {role: by_role[role] for role in roles}
    return {}


def _is_data(row: list[str], header: list[str]) -> bool:
    """Returns False for a blank row, a repeated header and a comment."""
    return bool("".join(row).strip()) and row != header and not row[0].startswith("#")


def _rate_steps(table: _Table) -> list[LoadStep]:
    """Turns a series of rates into steps. The last lasts as long as the one before it."""

    def parse_number(cell: str) -> float:
        return cells.parse_number(cell, table.decimal_comma)

    texts = table.texts("time")
    if ":" in texts[0]:
        times = table.values("time", cells.time_parser(texts, table.decimal_comma))
    else:
        times = table.values("time", parse_number)
    points = sorted(zip(times, table.values("rate", parse_number), table.rows, strict=True))
    if len(points) < 2:
        raise BadInput(f"{table.path}: a series of rates needs two rows, to tell their length")
    steps = []
    for (at_s, rate, _), (next_s, _, (line, _)) in itertools.pairwise(points):
        if at_s == next_s:
            raise BadInput(f"{table.path}:{line}: this time is given twice")
        steps.append(LoadStep(next_s - at_s, rate, rate))
    _, last_rate, _ = points[-1]
    return [*steps, LoadStep(steps[-1].seconds, last_rate, last_rate)]
