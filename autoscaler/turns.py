"""Spreads the periodic work of many things evenly over its period."""

import zlib


def next_turn_s(name: str, every_s: float, now_s: float) -> float:
    """When `name` is next due. Each name has a place of its own in the period."""
    place_s = zlib.crc32(name.encode()) / 2**32 * every_s
    return now_s + (place_s - now_s) % every_s
