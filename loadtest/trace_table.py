"""Opens a trace file, CSV or JSON Lines, and finds its columns by their headings."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from headrace_core.errors import BadInput
from loadtest.cells import may_group_thousands

MAX_FILE_BYTES = 2 << 30
_HEADER_WITHIN_LINES = 30
_HEADINGS_SHOWN = 12

Role = Literal["time", "prompt", "output", "blocks", "rate", "model"]
# Headings are compared by their letters alone. If a file has two for a role, the earlier one here
# is used. So generic names come last: a plain `time` beside a `start_time` may be a latency.
_HEADINGS: dict[Role, str] = {
    "time": "timestamp arrivaltimestamp arrivaltime arrivedat arrival datetime starttime createdat "
    "created timestamps ts requesttime offset time times seconds t",
    "prompt": "contexttokens prompttokens inputtokens inputlength requesttokens numprefilltokens "
    "numprompttokens numinputtokens promptsize promptlength promptlen inputlen inputtoks isl",
    "output": "generatedtokens outputtokens completiontokens outputlength responsetokens "
    "numdecodetokens numoutputtokens tokensize responselength outputlen outputtoks osl",
    "blocks": "hashids blockhashes",
    "rate": "raterps rps qps requestrate requestspersecond raterpm rpm requestsperminute rate",
    "model": "model modelname modelid",
}
_UNIT_SUFFIXES = {
    "ms": "ms|msec|millis|milliseconds",
    "us": "us|usec|micros|microseconds",
    "ns": "ns|nsec|nanos|nanoseconds",
    "s": "s|sec|secs|seconds",
    "min": "min|mins|minutes",
    "h": "h|hours",
}
_COMMENT = re.compile(r"#(?!#{3,}$|N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's error value
# A ServeGen client's file has no header: a time, a rate, a CV, a distribution and its parameters.
_SERVEGEN_ROW = re.compile(r"([\d.e+-]+,){2}[^,]*,(Gamma|Weibull|)(,[^,]*){2}\s*")
_SERVEGEN_HEADER = ["t_s", "rate_rps"]

Row = tuple[int, list[Any]]  # a line number, and the cells in the order of the header
T = TypeVar("T")


class Column(NamedTuple):
    """A column's position and heading, and the other headings that could have had its role."""

    position: int
    heading: str
    passed_over: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    """A trace's columns and rows. The rows are parsed anew for each pass, to save memory."""

    path: Path
    columns: dict[Role, Column]
    rows: Callable[[], Iterator[Row]]
    line_count: int
    is_json: bool = False
    decimal_comma: bool = False
    warning: str = ""

    def text(self, row: Row, role: Role) -> str:
        """Returns a cell as text, which is empty if the row ends before it."""
        position, cells = self.columns[role].position, row[1]
        return str(cells[position]).strip() if position < len(cells) else ""

    def model(self, row: Row) -> str:
        """Returns the name of a row's model, which is empty if it has none or JSON's null."""
        column = self.columns.get("model")
        if not column or row[1][column.position : column.position + 1] == [None]:
            return ""
        return self.text(row, "model")

    def value(self, row: Row, role: Role, parse: Callable[[str], T]) -> T:
        """Parses a cell. Raises `BadInput` with the line and heading of a bad one."""
        try:
            return parse(self.text(row, role))
        except ValueError as error:
            raise BadInput(f"{self.path}:{row[0]}: {self.columns[role].heading}: {error}") from None

    @property
    def column_warnings(self) -> list[str]:
        """Names the column that is used, for each role that several could have."""
        return [
            f"the {role} column is taken to be {column.heading!r}, and not "
            f"{' or '.join(map(repr, column.passed_over))}; rename the one that is not meant"
            for role, column in self.columns.items()
            if column.passed_over
        ]

    @property
    def heading_time_unit(self) -> str | None:
        """Returns the unit that the headings give the times, as `timestamp_ms` does."""
        prompt = self.columns.get("prompt")
        is_burstgpt = prompt is not None and _letters(prompt.heading) == "requesttokens"
        return _split_unit(self.columns["time"].heading)[1] or ("s" if is_burstgpt else None)

    @property
    def rate_period_s(self) -> float:
        """Returns the time that the rate column counts requests in."""
        return 60 if _letters(self.columns["rate"].heading).endswith(("rpm", "minute")) else 1


def open_table(path: Path) -> Table:
    """Reads a file of requests or of rates. Raises `BadInput`, which names what it has instead."""
    data = _read_bytes(path)
    start = _lines(data).read(4096)
    if start.startswith("version https://git-lfs"):
        raise BadInput(f"{path}: is a Git LFS pointer, not the trace; fetch it with git lfs pull")
    if re.match(r"\s*\[\s*\{", start):
        raise BadInput(f"{path}:1: is a JSON array; write one request a line, as JSON Lines")
    if re.search(r"^[ \t]*\{", start, re.MULTILINE):
        return _json_table(path, data)
    return _csv_table(path, data)


def _read_bytes(path: Path) -> bytes:
    too_large = BadInput(f"{path}: larger than the limit of 2 GiB for a trace")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: cannot be unpacked: {error}") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    if data.startswith((b"PK\3\4", b"\x1f\x8b", b"PAR1")):
        raise BadInput(f"{path}: is a workbook, an archive or Parquet; save or unpack it as CSV")
    return data


def _lines(data: bytes) -> io.TextIOWrapper:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only titles and notes can hold more than ASCII, so their encoding does not matter.
    return io.TextIOWrapper(io.BytesIO(data), "utf-16" if utf16 else "utf-8-sig", "replace")


def _json_table(path: Path, data: bytes) -> Table:
    """Takes the first object's fields for the header. Blocks and the model may be left out."""

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(_lines(data), 1):
            if not text.strip() or text.startswith("#"):
                continue
            try:
                fields = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{path}:{line}: not one JSON object a line: {error}") from None
            if not isinstance(fields, dict):
                raise BadInput(f"{path}:{line}: not one JSON object a line")
            yield line, fields

    first_line, first = next(objects())
    header = list(first) if "blocks" in _roles(list(first)) else [*first, "hash_ids"]
    columns = _columns(header)
    if not columns:
        raise _unknown_header(path, first_line, list(first))
    required = [columns[role].heading for role in columns if role not in ("blocks", "model")]

    def rows() -> Iterator[Row]:
        for line, written in objects():
            fields = {name.lower(): value for name, value in written.items()}
            for name in required:
                if name.lower() not in fields:
                    raise BadInput(f"{path}:{line}: the field {name!r} is missing")
            yield line, [fields.get(name.lower()) for name in header]

    return Table(path, columns, rows, data.count(b"\n"), is_json=True)


def _csv_table(path: Path, data: bytes) -> Table:
    """Tries each delimiter until one gives a known header near the top of the file."""

    def records(delimiter: str) -> Iterator[Row]:
        reader = csv.reader(_lines(data), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                yield reader.line_num, cells
        except csv.Error as error:
            raise BadInput(f"{path}:{reader.line_num}: not CSV: {error}") from None

    def rows(delimiter: str, header_line: int, header: list[str]) -> Iterator[Row]:
        return (row for row in records(delimiter) if row[0] > header_line and _is_data(row, header))

    line_count = data.count(b"\n")
    widest: Row = (1, [])
    for delimiter in ",;\t|":
        for line, header in itertools.islice(records(delimiter), _HEADER_WITHIN_LINES):
            if columns := _columns(header):
                body = partial(rows, delimiter, line, header)
                if not any(body()):
                    raise BadInput(f"{path}: has a header and no rows")
                table = Table(path, columns, body, line_count)
                return _with_decimal_mark(table) if delimiter == ";" else table
            if len(header) > len(widest[1]):
                widest = line, header
    if _SERVEGEN_ROW.fullmatch(_lines(data).readline(4096)):
        return Table(path, _columns(_SERVEGEN_HEADER), partial(rows, ",", 0, []), line_count)
    raise _unknown_header(path, *widest)


def _with_decimal_mark(table: Table) -> Table:
    """Decides whether a file with semicolons has decimal commas, as most such files do."""
    ambiguous, has_decimal_point = "", False
    for row in table.rows():
        if "," in "".join(row[1]):
            return replace(table, decimal_comma=True)
        for role in (role for role in table.columns if role not in ("blocks", "model")):
            cell = table.text(row, role)
            if not may_group_thousands(cell):
                has_decimal_point |= "." in cell
            elif role in ("time", "rate"):
                ambiguous = ambiguous or cell
            elif not cell.endswith(".000"):  # tokens are whole, so this point groups thousands
                return replace(table, decimal_comma=True)
    if has_decimal_point or not ambiguous:
        return table
    warning = (
        f"the point in {ambiguous} is read as a decimal point; remove any thousands separators"
    )
    return replace(table, warning=warning)


def _is_data(row: Row, header: list[str]) -> bool:
    """Returns False for a blank row, a repeated header and a comment."""
    _, cells = row
    return bool("".join(cells).strip()) and cells != header and not _COMMENT.match(cells[0])


def _columns(header: Sequence[str]) -> dict[Role, Column]:
    """Returns the columns of requests or else of rates, or nothing if this is no such header."""
    found = _roles(header)
    layouts: list[tuple[set[Role], set[Role]]] = [
        ({"time", "prompt", "output"}, {"blocks", "model"}),
        ({"time", "rate"}, {"model"}),
    ]
    for required, optional in layouts:
        if required <= found.keys():
            return {role: found[role] for role in found if role in required | optional}
    return {}


def _roles(header: Sequence[str]) -> dict[Role, Column]:
    """Returns the best column for each role that a heading is known for."""
    found = {}
    for role, known in _HEADINGS.items():
        names = [_split_unit(text)[0] if role == "time" else _letters(text) for text in header]
        matches = [i for name in known.split() for i, other in enumerate(names) if other == name]
        if matches:
            heading, *others = (header[position].strip() for position in matches)
            found[role] = Column(matches[0], heading, tuple(others))
    return found


def _split_unit(heading: str) -> tuple[str, str | None]:
    """Splits a heading such as `arrivalTimeMs` or `time (s)` into its letters and its unit."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", re.sub("[\xb5\u03bc]", "u", heading))
    words = re.findall("[a-z]+", spaced.lower())
    for unit, suffixes in _UNIT_SUFFIXES.items():
        if len(words) > 1 and words[-1] in suffixes.split("|"):
            return "".join(word for word in words[:-1] if word not in ("in", "unix", "epoch")), unit
    return "".join(word for word in words if word not in ("unix", "epoch", "utc")), None


def _letters(heading: str) -> str:
    return re.sub("[^a-z]", "", heading.lower())


def _unknown_header(path: Path, line: int, header: Iterable[str]) -> BadInput:
    headings = [heading.strip() for heading in header if heading.strip()]
    if not headings:
        return BadInput(f"{path}: is empty")
    shown = ", ".join(repr(heading[:40]) for heading in headings[:_HEADINGS_SHOWN])
    needs: dict[Role, str] = {
        "time": "the arrival time (timestamp)",
        "prompt": "the prompt's tokens (input_length)",
        "output": "the output's tokens (output_length)",
    }
    missing = " or ".join(need for role, need in needs.items() if role not in _roles(headings))
    return BadInput(
        f"{path}:{line}: no header found that a trace has: of {shown}, none is known for "
        f"{missing}. Name the columns so, or t_s and rate_rps for a series of rates"
    )
