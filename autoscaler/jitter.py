"""Spreads the periodic work of many things evenly over the seconds of its period.

Within a second it all comes at once: to wake for each thing alone costs as much as its work.
"""

import zlib


def next_due_s(name: str, every_s: float, now_s: float) -> float:
    """When `name` is next due. Each name has a second of its own in the period."""
    place_s = int(zlib.crc32(name.encode()) / 2**32 * every_s)
    return now_s + (place_s - now_s) % every_s


def pause_s(name: str, every_s: float, now_s: float) -> float:
    """Until the turn after this one, though a timer may have fired a little early for it."""
    return next_due_s(name, every_s, now_s + min(every_s, 1) / 10) - now_s if every_s else 0
