"""Parses numbers and times as spreadsheets write them. A bad cell raises `ValueError`."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import accumulate, pairwise

from dateutil import parser

_GROUPED_THOUSANDS = re.compile(r"\d{1,3}([,. '\u2019\xa0\u202f])\d{3}(\1\d{3})*")
_DAY_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
# From the day alone down to milliseconds, as in 20240510, 20240510120000 or 20240510120000.25.
_COMPACT_DATE = re.compile(
    r"(20\d\d)(\d\d)(\d\d)(?:[ _-]?(\d\d)(?:(\d\d)(?:(\d\d)(?:[.,](\d+)|(\d{3}))?)?)?)?"
)
_TIME_OF_DAY = re.compile(r"T?\d{1,2}:\d\d:\d\d([.,]\d+)?\s*([AP]M)?\s*(Z|UTC|[+-][\d:]+)?", re.I)
_DAY_S = 86_400
_MAX_DISORDER_S = 3600  # a log in order of requests' ends has their arrivals this far out of order
_MAX_COUNT = 1e15
_MAX_NUMBER = 1e19  # above any Unix time in nanoseconds


def parse_count(cell: str) -> int:
    """Parses a whole number. Any separator before three digits is a thousands separator here."""
    value = parse_number(re.sub(r"\D", "", cell) if _GROUPED_THOUSANDS.fullmatch(cell) else cell)
    if value % 1 or value >= _MAX_COUNT:
        raise ValueError(f"{cell!r} is not a whole number of tokens")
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
    if "," in text or (decimal_comma and may_group_thousands(text)):
        text = text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", "")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < _MAX_NUMBER:
        raise ValueError(f"{cell!r} is not a number of 0 or more")
    return value


def may_group_thousands(cell: str) -> bool:
    """Returns whether a number's points could be thousands separators, as in `2.500`."""
    return bool(re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", cell))


def is_date(cell: str) -> bool:
    """Returns whether a time is written as a date or a time of day, and not as a number."""
    return bool(re.search(r":|[A-Za-z]{3}\W+\d+\W+\d|\d\W[A-Za-z]{3}|\dT\d|\d([/-])\d+\1\d", cell))


def is_time_of_day(cell: str) -> bool:
    """Returns whether a time is a clock's, without a date."""
    return bool(_TIME_OF_DAY.fullmatch(cell))


def parse_compact_date(cell: str) -> float:
    """Parses a date without separators, such as `20240510120000`, into epoch seconds."""
    match = _COMPACT_DATE.fullmatch(cell)
    if not match:
        raise ValueError(f"{cell!r} is not a date like 20240510120000")
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    moment = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    return moment.timestamp() + float(f"0.{match[7] or match[8] or 0}")


def days_passed(times_s: Sequence[float]) -> list[int]:
    """Returns the days to add to each of a column's times of day, for the midnights between them.

    Rows that are about in order, either way, may span several days. Others are taken to begin
    after their longest pause, if that is over half a day.
    """
    half_day_s = _DAY_S / 2
    steps_s = [after - before for before, after in pairwise(times_s)]
    if min(steps_s, default=0) >= 0:
        return [0] * len(times_s)
    forwards = sum(0 < step_s % _DAY_S < half_day_s for step_s in steps_s)
    sign = 1 if 2 * forwards >= sum(map(bool, steps_s)) else -1
    if not any(_MAX_DISORDER_S < -sign * step_s <= half_day_s for step_s in steps_s):
        days = (-sign * int((sign * step_s + _MAX_DISORDER_S) // _DAY_S) for step_s in steps_s)
        return list(accumulate(days, initial=0))
    pause_s, first_s = max((after - before, after) for before, after in pairwise(sorted(times_s)))
    return [int(pause_s > half_day_s and time_s < first_s) for time_s in times_s]


def date_parser(cells: Iterable[str]) -> Callable[[str], float]:
    """Returns a function that parses a date of this column into epoch seconds."""

    @cache  # it reads the whole column, which ISO dates never need
    def order() -> tuple[bool, bool]:
        dates = {(int(m[1]), int(m[3]), m[2]) for cell in cells if (m := _DAY_MONTH.match(cell))}
        day_first = any(first > 12 or separator == "." for first, _, separator in dates)
        # If all times are on one day, the order of day and month changes no interval.
        return day_first, day_first or len(dates) < 2 or any(second > 12 for _, second, _ in dates)

    def parse_other_spelling(cell: str) -> datetime:
        day_first, unambiguous = order()
        if not unambiguous:
            raise ValueError(f"{cell!r} may be day/month or month/day; write dates as 2023-11-16")
        if not re.search(r"\d:\d\d:\d\d", cell):
            raise ValueError(f"{cell!r} is not a time with hours, minutes and seconds")
        try:
            return parser.parse(cell, dayfirst=day_first and bool(_DAY_MONTH.match(cell)))
        except (ValueError, OverflowError):
            raise ValueError(f"{cell!r} is not a time like 2023-11-16 18:15:46.68") from None

    def parse(cell: str) -> float:
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            moment = parse_other_spelling(cell)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()

    return parse
