"""Kubernetes quantities such as `20Gi` and `500m`, and sizes as people read them."""

import re
from decimal import Decimal

_SUFFIXES = {
    "": Decimal(1),
    **{s: Decimal(1000) ** -n for n, s in enumerate("mun", 1)},
    **{s: Decimal(1000) ** n for n, s in enumerate("kMGTPE", 1)},
    **{s + "i": Decimal(1024) ** n for n, s in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(r"((?:\d{1,20}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?)([A-Za-z]*)", re.ASCII)


def parse_quantity(value: str | float) -> Decimal:
    match = _QUANTITY.fullmatch(str(value).strip())
    if not match or match[2] not in _SUFFIXES:
        raise ValueError(f"{value!r} is not a quantity; write it like 2, 500m or 20Gi")
    return Decimal(match[1]) * _SUFFIXES[match[2]]


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
