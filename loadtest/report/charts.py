"""Draws load, latency, queue and replicas as SVG panels on one time axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import NamedTuple

from loadtest.results import Objective, Run

_WIDTH, _MARGIN_LEFT, _MARGIN_RIGHT = 960, 52, 16
_PANEL_HEIGHT, _TITLE_HEIGHT = 110, 44
_MAX_BINS = 240
COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777")


class _Line(NamedTuple):
    values: dict[int, float]  # by bin
    colour: str
    dashed: bool = False


def timeline(runs: Sequence[Run], objective: Objective) -> str:
    """Returns an SVG with a panel for each measure, and in it a line for each run."""
    span_s = max(1.0, *(run.duration_s for run in runs))
    bin_s = max(1.0, span_s / _MAX_BINS)

    def binned(
        points: Iterable[tuple[float, float]], aggregate: Callable[[list[float]], float]
    ) -> dict[int, float]:
        bins: dict[int, list[float]] = {}
        for at_s, value in points:
            bins.setdefault(int(min(at_s, span_s) / bin_s), []).append(value)
        return {index: aggregate(values) for index, values in sorted(bins.items())}

    zeros = dict.fromkeys(range(math.ceil(span_s / bin_s)), 0.0)
    arrivals = zeros | binned(((o.at_s, 1 / bin_s) for o in runs[0].outcomes), sum)
    panels: dict[str, list[_Line]] = {"Requests a second": [_Line(arrivals, "#64748b")]}
    latency = panels.setdefault("Slowest first token, in seconds (dashed: the objective)", [])
    if limit_s := objective.first_token_s:
        latency.append(_Line(dict.fromkeys(zeros, limit_s), "#dc2626", dashed=True))
    for index, run in enumerate(runs):
        colour = COLOURS[index % len(COLOURS)]
        first_tokens = (
            (o.at_s, o.first_token_s) for o in run.outcomes if o.first_token_s is not None
        )
        latency.append(_Line(binned(first_tokens, max), colour))
        if failures := binned(((o.at_s, 1 / bin_s) for o in run.outcomes if o.failure), sum):
            panels.setdefault("Failures a second", []).append(_Line(zeros | failures, colour))
        if samples := run.samples:
            queued = binned(((s.at_s, s.queued) for s in samples), max)
            panels.setdefault("Requests waiting", []).append(_Line(queued, colour))
            paid_for = binned(((s.at_s, s.replicas) for s in samples), max)
            ready = binned(((s.at_s, s.ready) for s in samples), max)
            panels.setdefault("Replicas ready (dashed: paid for)", []).extend(
                [_Line(paid_for, colour, dashed=True), _Line(ready, colour)]
            )
    row_height = _PANEL_HEIGHT + _TITLE_HEIGHT
    body = "".join(
        _panel(title, lines, index * row_height + _TITLE_HEIGHT - 14, bin_s / span_s)
        for index, (title, lines) in enumerate(panels.items())
    )
    height = len(panels) * row_height + 14
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'font-family="system-ui,sans-serif" font-size="12" fill="#7b8494">'
        f"<title>The run over time</title>{body}{_time_axis(span_s, height - 8)}</svg>"
    )


def _x(share: float) -> float:
    """Returns the x coordinate of a share of the run's duration."""
    return round(_MARGIN_LEFT + min(1.0, share) * (_WIDTH - _MARGIN_LEFT - _MARGIN_RIGHT), 1)


def _round_up(value: float) -> float:
    """Rounds up to a number that reads well on an axis."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)


def _panel(title: str, lines: Sequence[_Line], top: int, bin_share: float) -> str:
    """Draws one panel. `bin_share` is the width of a bin, as a share of the time axis."""
    ceiling = _round_up(max((v for line in lines for v in line.values.values()), default=0) or 2)

    def y(value: float) -> float:
        return round(top + _PANEL_HEIGHT * (1 - value / ceiling), 1)

    font = 'font-size="13" font-weight="600"'
    parts = [f'<text x="{_MARGIN_LEFT}" y="{top - 10}" {font}>{escape(title)}</text>']
    label_x = _MARGIN_LEFT - 8
    for value in (0, ceiling / 2, ceiling):
        gridline = f"M{_MARGIN_LEFT} {y(value)}H{_x(1)}"
        parts.append(f'<path d="{gridline}" stroke="#7b8494" opacity=".25"/>')
        parts.append(f'<text x="{label_x}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>')
    for line in lines:
        path = ""
        for index, value in line.values.items():
            if index - 1 in line.values:
                path += f"V{y(value)}"
            else:  # a bin without data leaves a gap in the line
                path += f"M{_x(index * bin_share)} {y(value)}"
            path += f"H{_x((index + 1) * bin_share)}"
        style = 'stroke-dasharray="4 3"' if line.dashed else 'stroke-width="1.8"'
        parts.append(f'<path d="{path}" fill="none" stroke="{line.colour}" {style}/>')
    return "".join(parts)


def _time_axis(span_s: float, y: int) -> str:
    if span_s > 4 * 3600:
        unit_s, unit = 3600, "h"
    elif span_s > 10 * 60:
        unit_s, unit = 60, "min"
    else:
        unit_s, unit = 1, "s"
    step = _round_up(span_s / unit_s / 10)
    labels = []
    for index in range(int(span_s / unit_s / step) + 1):
        tick = index * step
        x = _x(tick * unit_s / span_s)
        labels.append(f'<text x="{x}" y="{y}" text-anchor="middle">{tick:g} {unit}</text>')
    return "".join(labels)
