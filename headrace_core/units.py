"""Parses and formats values with units: Kubernetes quantities, durations and sizes."""

import re
from decimal import Decimal

from headrace_core.errors import BadInput

_SUFFIXES = {
    "": Decimal(1),
    **{s: Decimal(1000) ** -n for n, s in enumerate("mun", 1)},
    **{s: Decimal(1000) ** n for n, s in enumerate("kMGTPE", 1)},
    **{s + "i": Decimal(1024) ** n for n, s in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(r"((?:\d{1,20}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?)([A-Za-z]*)", re.ASCII)

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NUMBER = re.compile(r"\d{1,12}(?:\.\d*)?|\.\d+", re.ASCII)
_DURATION_PART = re.compile(rf"({_NUMBER.pattern}) ?(ms|s|m|h|d)", re.ASCII)
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern})+", re.ASCII)


def parse_quantity(value: str | float) -> Decimal:
    """Parses a Kubernetes quantity, such as `20Gi` or `500m`. Raises `ValueError`."""
    match = _QUANTITY.fullmatch(str(value).strip())
    if not match or match[2] not in _SUFFIXES:
        raise ValueError(f"{value!r} is not a quantity; write it like 2, 500m or 20Gi")
    return Decimal(match[1]) * _SUFFIXES[match[2]]


def parse_duration(text: str, *, require_unit: bool = False) -> float:
    """Parses a duration, such as `500ms` or `1m30s`, into seconds. Raises `BadInput`.

    A bare number is seconds. With `require_unit`, only 0 may be bare, as in Go.
    """
    plain = text.strip().lower()
    if plain == "0" or (_NUMBER.fullmatch(plain) and not require_unit):
        return float(plain)
    if not _DURATION.fullmatch(plain):
        raise BadInput(f"{text!r} is not a duration; write it like 500ms, 30s, 5m or 2h")
    return sum(float(number) * _UNITS_S[unit] for number, unit in _DURATION_PART.findall(plain))


def format_bytes(count: float) -> str:
    """Formats a size for people, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
