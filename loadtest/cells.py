"""Numbers and times as spreadsheets write them. Faults raise `ValueError` with the cause."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from dateutil import parser

_GROUPED = re.compile(r"\d{1,3}([,. '\u2019\xa0\u202f])\d{3}(\1\d{3})*")
_DAY_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_SERIAL_DAYS = (30_000, 80_000)  # spreadsheets count days from 1900; these are 1982 and 2119
_EPOCH_MS_FROM = 1e11


def count(cell: str) -> int:
    """A whole number has no decimals, so here any separator before three digits groups them."""
    value = number(re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell)
    if value % 1:
        raise ValueError(f"{cell!r} is not a whole number")
    return int(value)


def number(cell: str, decimal_comma: bool = False) -> float:
    text = re.sub(r"[ '\u2019\xa0\u202f]", "", cell)
    if "," in text and "." in text:
        decimal_comma = text.rindex(",") > text.rindex(".")
    elif "," in text and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        decimal_comma = True
    if "," in text or (decimal_comma and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text)):
        text = text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", "")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e15:
        raise ValueError(f"{cell!r} is not a number of 0 or more")
    return value


def clock_for(cells: Sequence[str], decimal_comma: bool) -> Callable[[str], float]:
    """Reads one cell as seconds. The whole column decides what its cells mean."""
    try:
        first, last = (number(cell, decimal_comma) for cell in (cells[0], cells[-1]))
    except ValueError:
        if ":" in cells[0] or not cells[0][:1].isdigit():
            return _date_reader(cells)
        first = last = 0  # the caller meets the same fault, and knows its line
    # As seconds, such a column would be a trace of under half a minute that begins after hours.
    serial = _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and abs(last - first) < 31
    unit_s = 86_400 if serial else 0.001 if first > _EPOCH_MS_FROM else 1
    return lambda cell: number(cell, decimal_comma) * unit_s


def _date_reader(cells: Sequence[str]) -> Callable[[str], float]:
    dates = {(int(m[1]), int(m[3]), m[2]) for cell in cells if (m := _DAY_MONTH.match(cell))}
    day_first = any(first > 12 or mark == "." for first, _, mark in dates)
    # Within one day the order changes no interval.
    known = day_first or len(dates) < 2 or any(second > 12 for _, second, _ in dates)

    def read(cell: str) -> float:
        if not known:
            raise ValueError(f"{cell!r} may be day/month or month/day; write dates as 2023-11-16")
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            if not re.search(r"\d:\d\d:\d\d", cell):
                raise ValueError(
                    f"{cell!r} is not a time with hours, minutes and seconds"
                ) from None
            try:
                moment = parser.parse(cell, dayfirst=day_first and bool(_DAY_MONTH.match(cell)))
            except (ValueError, OverflowError):
                raise ValueError(f"{cell!r} is not a time like 2023-11-16 18:15:46.68") from None
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()

    return read
