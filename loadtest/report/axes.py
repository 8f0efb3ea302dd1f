"""Draws what all charts share: the frame, the title, the gridlines and the time axis."""

import math
from collections.abc import Callable, Iterable
from html import escape

MAX_BINS = 240
_WIDTH, _MARGIN_LEFT, _MARGIN_RIGHT = 960, 52, 16


def svg(title: str, body: str, span_s: float, height: int) -> str:
    """Returns an SVG of a chart's body, with the time axis under it."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'font-family="system-ui,sans-serif" font-size="12" fill="#7b8494">'
        f"<title>{escape(title)}</title>{body}{_time_axis(span_s, height - 8)}</svg>"
    )


def grid(title: str, top: int, values: Iterable[float], y: Callable[[float], float]) -> str:
    """Draws a panel's title, and a labelled gridline at each value."""
    font = 'font-size="13" font-weight="600"'
    parts = [f'<text x="{_MARGIN_LEFT}" y="{top - 10}" {font}>{escape(title)}</text>']
    label_x = _MARGIN_LEFT - 8
    for value in values:
        gridline = f"M{_MARGIN_LEFT} {y(value)}H{x_at(1)}"
        parts.append(f'<path d="{gridline}" stroke="#7b8494" opacity=".25"/>')
        parts.append(f'<text x="{label_x}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>')
    return "".join(parts)


def x_at(share: float) -> float:
    """Returns the x coordinate of a share of the run's duration."""
    return round(_MARGIN_LEFT + min(1.0, share) * (_WIDTH - _MARGIN_LEFT - _MARGIN_RIGHT), 1)


def round_up(value: float) -> float:
    """Rounds up to a number that reads well on an axis."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)


def _time_axis(span_s: float, y: int) -> str:
    if span_s > 4 * 3600:
        unit_s, unit = 3600, "h"
    elif span_s > 10 * 60:
        unit_s, unit = 60, "min"
    else:
        unit_s, unit = 1, "s"
    step = round_up(span_s / unit_s / 10)
    labels = []
    for index in range(int(span_s / unit_s / step) + 1):
        tick = index * step
        x = x_at(tick * unit_s / span_s)
        labels.append(f'<text x="{x}" y="{y}" text-anchor="middle">{tick:g} {unit}</text>')
    return "".join(labels)
