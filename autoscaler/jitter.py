"""Adds jitter to periodic work, so that many services' work is spread evenly over its period.

Due times are rounded to whole seconds, so timers fire together and the event loop wakes less often.
"""

import zlib

_TIMER_SLACK_S = 0.1  # a timer may fire this much early


def next_due_s(name: str, period_s: float, now_s: float) -> float:
    """Returns when `name` is next due. A hash of the name picks its second within the period."""
    offset_s = int(zlib.crc32(name.encode()) / 2**32 * period_s)
    return now_s + (offset_s - now_s) % period_s


def delay_until_next_s(name: str, period_s: float, now_s: float) -> float:
    """Returns how long to sleep after doing the work that was due at about `now_s`."""
    return next_due_s(name, period_s, now_s + _TIMER_SLACK_S) - now_s
