"""Parses numbers and times as spreadsheets write them. A bad cell raises `ValueError`."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from dateutil import parser

_GROUPED_THOUSANDS = re.compile(r"\d{1,3}([,. '\u2019\xa0\u202f])\d{3}(\1\d{3})*")
_DAY_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_SERIAL_DAYS = (30_000, 80_000)  # spreadsheets count days from 1900; these are 1982 and 2119
_MIN_EPOCH_MS = 1e11


def parse_count(cell: str) -> int:
    """Parses a whole number. Any separator before three digits is a thousands separator here."""
    value = parse_number(re.sub(r"\D", "", cell) if _GROUPED_THOUSANDS.fullmatch(cell) else cell)
    if value % 1:
        raise ValueError(f"{cell!r} is not a whole number")
    return int(value)


def parse_number(cell: str, decimal_comma: bool = False) -> float:
    """Parses a number of 0 or more, with a decimal point or comma and thousands separators.

    `decimal_comma` settles cells that could be read either way, such as `2,500`.
    """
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


def time_parser(cells: Sequence[str], decimal_comma: bool) -> Callable[[str], float]:
    """Returns a function that parses a cell of this column of times into seconds.

    The column as a whole decides the format: dates, seconds, epoch milliseconds or serial days.
    """
    try:
        first, last = (parse_number(cell, decimal_comma) for cell in (cells[0], cells[-1]))
    except ValueError:
        if ":" in cells[0] or not cells[0][:1].isdigit():
            return _date_parser(cells)
        first = last = 0  # the caller will get the same error, and can name its line
    unit_s: float = 1
    # Read as seconds, serial days would be a trace of under half a minute that begins hours in.
    if _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and abs(last - first) < 31:
        unit_s = 86_400
    elif first > _MIN_EPOCH_MS:
        unit_s = 0.001
    return lambda cell: parse_number(cell, decimal_comma) * unit_s


def _date_parser(cells: Sequence[str]) -> Callable[[str], float]:
    """Returns a function that parses a date of this column into epoch seconds."""
    dates = {(int(m[1]), int(m[3]), m[2]) for cell in cells if (m := _DAY_MONTH.match(cell))}
    day_first = any(first > 12 or separator == "." for first, _, separator in dates)
    # If all times are on one day, the order of day and month changes no interval.
    unambiguous = day_first or len(dates) < 2 or any(second > 12 for _, second, _ in dates)

    def parse(cell: str) -> float:
        if not unambiguous:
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

    return parse
