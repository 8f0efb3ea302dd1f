"""Load, latency, queue and replicas as SVG panels on one time axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import NamedTuple

from loadtest.results import Objective, Run

_WIDTH, _LEFT, _RIGHT = 960, 52, 16
_PANEL, _ABOVE = 110, 44
_MOST_BINS = 240
COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777")


class _Line(NamedTuple):
    values: dict[int, float]  # by bin
    colour: str
    dashed: bool = False


def timeline(runs: Sequence[Run], objective: Objective) -> str:
    span_s = max(1.0, *(run.duration_s for run in runs))
    bin_s = max(1.0, span_s / _MOST_BINS)

    def binned(
        points: Iterable[tuple[float, float]], join: Callable[[list[float]], float]
    ) -> dict[int, float]:
        bins: dict[int, list[float]] = {}
        for at_s, value in points:
            bins.setdefault(int(min(at_s, span_s) / bin_s), []).append(value)
        return {index: join(values) for index, values in sorted(bins.items())}

    every = dict.fromkeys(range(math.ceil(span_s / bin_s)), 0.0)
    arrivals = every | binned(((o.at_s, 1 / bin_s) for o in runs[0].outcomes), sum)
    panels: dict[str, list[_Line]] = {"Requests a second": [_Line(arrivals, "#64748b")]}
    latency = panels.setdefault("Slowest first token, in seconds (dashed: the objective)", [])
    if limit_s := objective.first_token_s:
        latency.append(_Line(dict.fromkeys(every, limit_s), "#dc2626", dashed=True))
    for index, run in enumerate(runs):
        colour = COLOURS[index % len(COLOURS)]
        waits = ((o.at_s, o.first_token_s) for o in run.outcomes if o.first_token_s is not None)
        latency.append(_Line(binned(waits, max), colour))
        if failures := binned(((o.at_s, 1 / bin_s) for o in run.outcomes if o.failure), sum):
            panels.setdefault("Failures a second", []).append(_Line(every | failures, colour))
        if samples := run.samples:
            queued = binned(((s.at_s, s.queued) for s in samples), max)
            panels.setdefault("Requests waiting", []).append(_Line(queued, colour))
            panels.setdefault("Replicas ready (dashed: paid for)", []).extend(
                [
                    _Line(
                        binned(((s.at_s, s.replicas) for s in samples), max), colour, dashed=True
                    ),
                    _Line(binned(((s.at_s, s.ready) for s in samples), max), colour),
                ]
            )
    pitch = _PANEL + _ABOVE
    body = "".join(
        _panel(title, lines, index * pitch + _ABOVE - 14, bin_s / span_s)
        for index, (title, lines) in enumerate(panels.items())
    )
    height = len(panels) * pitch + 14
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'font-family="system-ui,sans-serif" font-size="12" fill="#7b8494">'
        f"<title>The run over time</title>{body}{_time_axis(span_s, height - 8)}</svg>"
    )


def _x(share: float) -> float:
    return round(_LEFT + min(1.0, share) * (_WIDTH - _LEFT - _RIGHT), 1)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)


def _panel(title: str, lines: Sequence[_Line], top: int, bin_share: float) -> str:
    ceiling = _round_up(max((v for line in lines for v in line.values.values()), default=0) or 2)

    def y(value: float) -> float:
        return round(top + _PANEL * (1 - value / ceiling), 1)

    parts = [
        f'<text x="{_LEFT}" y="{top - 10}" font-size="13" font-weight="600">{escape(title)}</text>'
    ]
    for value in (0, ceiling / 2, ceiling):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_x(1)}" stroke="#7b8494" opacity=".25"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>')
    for line in lines:
        path = "".join(
            (f"V{y(value)}" if index - 1 in line.values else f"M{_x(index * bin_share)} {y(value)}")
            + f"H{_x((index + 1) * bin_share)}"
            for index, value in line.values.items()
        )
        style = 'stroke-dasharray="4 3"' if line.dashed else 'stroke-width="1.8"'
        parts.append(f'<path d="{path}" fill="none" stroke="{line.colour}" {style}/>')
    return "".join(parts)


def _time_axis(span_s: float, y: int) -> str:
    unit_s, unit = (3600, "h") if span_s > 14_400 else (60, "min") if span_s > 600 else (1, "s")
    step = _round_up(span_s / unit_s / 10)
    marks = (n * step for n in range(int(span_s / unit_s / step) + 1))
    return "".join(
        f'<text x="{_x(at * unit_s / span_s)}" y="{y}" text-anchor="middle">{at:g} {unit}</text>'
        for at in marks
    )
