"""Works out what a trace does not state: the unit of its times, and the size of its blocks.

Each function returns its answer and a warning, which is empty unless the answer is in doubt.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from loadtest.workload import BLOCK_TOKENS, MAX_DURATION_S, ScheduledRequest

UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86_400.0}
_UNIT_NAMES = {
    "ns": "nanoseconds",
    "us": "microseconds",
    "ms": "milliseconds",
    "s": "seconds",
    "min": "minutes",
    "h": "hours",
    "d": "days",
}
_CLOCK_UNITS = ("s", "ms", "us", "ns")
_EPOCH_S = (1e9, 4e9)  # the years 2001 to 2096
_SERIAL_DAYS = (30_000, 80_000)  # spreadsheets count days from 1900; these are 1982 and 2119
# The mean request rates, a second, of an ordinary trace. A wrong unit is off a thousandfold.
_ORDINARY_RATES = (0.01, 100)
_MIN_BUSY_TRACE_S = 10  # a service may be busier than that, but is then recorded for longer
_MAX_BUSY_RATE = 1000  # a second; about the most that a replay could send
_MIN_TELLING_REQUESTS = 20  # fewer may have been written by hand, at any rate
_STATE_UNIT = "--trace-time-unit states another unit"

_POWERS_OF_TWO = [2**power for power in range(15)]
_MIN_FITTING_SHARE = 0.9  # a request with an image may have tokens that no block covers
_SAMPLED_REQUESTS = 500
_STATE_BLOCK = "--trace-block-tokens states the size"


def request_time_unit(
    times: Sequence[float], heading_unit: str | None, is_json: bool
) -> tuple[str, str]:
    """Returns the unit of requests' times.

    The heading's unit, or else the format's usual one, stands unless the times rule it out.
    """
    span, count = max(times) - min(times), len(times)
    if span < UNITS_S["ns"]:
        return "s", ""
    if dated := _calendar_unit(times, heading_unit, is_json):
        return dated

    def rate(unit: str) -> float:
        return (count - 1) / (span * UNITS_S[unit])

    def reading(unit: str) -> str:
        return f"{_UNIT_NAMES[unit]}, {count:,} requests in {_format_span(span * UNITS_S[unit])}"

    low, high = _ORDINARY_RATES
    # Mooncake writes whole milliseconds, and Alibaba seconds with a fraction.
    usual = heading_unit or ("ms" if is_json and not _has_fraction(times) else "s")
    usual_span_s, is_telling = span * UNITS_S[usual], count >= _MIN_TELLING_REQUESTS
    is_slow = rate(usual) < low
    if rate(usual) > high:
        ruled_out = is_telling and usual_span_s < _MIN_BUSY_TRACE_S
    elif heading_unit:
        ruled_out = False  # a long, sparse trace is rare, but possible
    elif is_json and usual == "s":
        ruled_out = is_slow  # a fraction is weak evidence, since milliseconds may have one too
    else:
        ruled_out = is_slow and is_telling and usual_span_s > MAX_DURATION_S
    others = [unit for unit in _CLOCK_UNITS if unit != usual and low <= rate(unit) <= high]
    # Whole numbers that give an ordinary rate in seconds may be a busy service's milliseconds.
    may_be_ms = usual == "s" and not heading_unit and not _has_fraction(times)
    if ruled_out and (others or (usual != "s" and not is_slow)):
        taken, other = others[0] if others else "s", usual
    elif others and (not heading_unit or (is_slow and is_telling)):
        taken, other = usual, others[0]
    elif may_be_ms and high < rate("ms") <= _MAX_BUSY_RATE and span >= 1000 * _MIN_BUSY_TRACE_S:
        taken, other = usual, "ms"
    else:
        return usual, ""
    return taken, f"times are read as {reading(taken)}, and not as {reading(other)}; {_STATE_UNIT}"


def series_time_unit(times: Sequence[float], heading_unit: str | None) -> tuple[str, str]:
    """Returns the unit of the times of a series of rates."""
    if dated := _calendar_unit(times, heading_unit, is_json=False):
        return dated
    step = min((b - a for a, b in itertools.pairwise(sorted(set(times)))), default=1)
    unit = heading_unit or "s"
    # Periods are whole minutes, hours or days, and few of those are whole thousands of seconds.
    # Against a heading, only whole minutes in milliseconds count.
    may_be_ms = unit == "s" and step % (60_000 if heading_unit else 1000) == 0
    step_s = step * UNITS_S[unit]
    if may_be_ms or (unit != "s" and step_s < 1):
        period = _format_span(step_s)
        return unit, f"times are read as {_UNIT_NAMES[unit]}, with {period} a row; {_STATE_UNIT}"
    return unit, ""


def _calendar_unit(
    times: Sequence[float], heading_unit: str | None, is_json: bool
) -> tuple[str, str] | None:
    """Returns the unit in which all times are Unix times or a spreadsheet's dates, if any."""
    first, last = min(times), max(times)
    for unit in _CLOCK_UNITS:
        first_s, last_s = first * UNITS_S[unit], last * UNITS_S[unit]
        # Offsets from a trace's start may be as large, but then they would span years.
        if _EPOCH_S[0] < first_s and last_s < min(_EPOCH_S[1], first_s + 366 * 86_400):
            if heading_unit in (None, unit):
                return unit, ""
            name = _UNIT_NAMES[unit]
            return unit, f"times are read as Unix {name}, despite their heading; {_STATE_UNIT}"
    # Read as seconds, serial days would be a trace of under half a minute that begins hours in.
    may_be_days = _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and last - first < 31
    if may_be_days and not is_json and not heading_unit and _has_fraction(times):
        span = _format_span((last - first) * UNITS_S["d"])
        return "d", f"times are read as a spreadsheet's days, {span} in all; {_STATE_UNIT}"
    return None


def _has_fraction(times: Sequence[float]) -> bool:
    return any(time % 1 for time in times)


def _format_span(span_s: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if span_s >= 2 * UNITS_S[unit]), "s")
    return f"{span_s / UNITS_S[unit]:.3g} {_UNIT_NAMES[unit]}"


def block_size(requests: Sequence[ScheduledRequest], stated_tokens: int | None) -> tuple[int, str]:
    """Returns the tokens in a prefix block: the size at which the blocks cover the prompts.

    Raises `ValueError` if no size does, and the prompts are too short for Mooncake's.
    """
    hashed = [request for request in requests if request.blocks]
    if not hashed:
        return BLOCK_TOKENS, ""
    sample = hashed[:: math.ceil(len(hashed) / _SAMPLED_REQUESTS)]
    ratio = statistics.median(request.prompt_tokens / len(request.blocks) for request in sample)
    found = f"prompts have about {ratio:,.0f} tokens for each block"
    if stated_tokens:
        fits = _fitting_share(sample, stated_tokens) >= _MIN_FITTING_SHARE
        return stated_tokens, "" if fits else f"blocks are of {stated_tokens} tokens, but {found}"

    longest = max(sample, key=lambda request: len(request.blocks))
    nearest = longest.prompt_tokens // len(longest.blocks)
    for sizes in ([BLOCK_TOKENS, *_POWERS_OF_TWO], range(max(1, nearest - 64), nearest + 65)):
        shares = {size: _fitting_share(sample, size) for size in sizes}
        best_share = max(shares.values())
        if best_share >= _MIN_FITTING_SHARE:
            size, *others = (size for size, share in shares.items() if share == best_share)
            if not others:
                return size, ""
            return size, f"blocks are read as {size} tokens; {others[0]} fits too; {_STATE_BLOCK}"
    # The blocks may cover only the part of each prompt that is shared.
    if all((len(r.blocks) - 1) * BLOCK_TOKENS < r.prompt_tokens for r in sample):
        return BLOCK_TOKENS, f"blocks are read as {BLOCK_TOKENS} tokens; {found}; {_STATE_BLOCK}"
    raise ValueError(f"no one block size fits the prompts' lengths: {found}; {_STATE_BLOCK}")


def _fitting_share(requests: Sequence[ScheduledRequest], size_tokens: int) -> float:
    """Returns the share of requests with the right number of blocks for this size.

    Some traces list a prompt's last, partial block, and others leave it out.
    """
    fitting = (
        sum(rounded(r.prompt_tokens / size_tokens) == len(r.blocks) for r in requests)
        for rounded in (math.ceil, math.floor)
    )
    return max(fitting) / len(requests)
