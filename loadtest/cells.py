"""Parses numbers and times as spreadsheets write them. A bad cell raises `ValueError`."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cache

from dateutil import parser

_GROUPED_THOUSANDS = re.compile(r"\d{1,3}([,. '\u2019\xa0\u202f])\d{3}(\1\d{3})*")
_DAY_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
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
