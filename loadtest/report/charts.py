"""Draws load, latency, queue and replicas as SVG panels on one time axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from loadtest.report.axes import MAX_BINS, grid, round_up, svg, x_at
from loadtest.results import Objective, Run

_PANEL_HEIGHT, _TITLE_HEIGHT = 110, 44
COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777")


class _Line(NamedTuple):
    values: dict[int, float]  # by bin
    colour: str
    dashed: bool = False


def timeline(runs: Sequence[Run], objective: Objective) -> str:
    """Returns an SVG with a panel for each measure, and in it a line for each run."""
    span_s = max(1.0, *(run.duration_s for run in runs))
    bin_s = max(1.0, span_s / MAX_BINS)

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
    limit_s = objective.first_token_s
    note = " (dashed: the objective)" if limit_s else ""
    latency = panels.setdefault(f"Slowest first token, in seconds{note}", [])
    if limit_s:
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
    return svg("The run over time", body, span_s, height)


def _panel(title: str, lines: Sequence[_Line], top: int, bin_share: float) -> str:
    """Draws one panel. `bin_share` is the width of a bin, as a share of the time axis."""
    ceiling = round_up(max((v for line in lines for v in line.values.values()), default=0) or 2)

    def y(value: float) -> float:
        return round(top + _PANEL_HEIGHT * (1 - value / ceiling), 1)

    parts = [grid(title, top, (0, ceiling / 2, ceiling), y)]
    for line in lines:
        path = ""
        for index, value in line.values.items():
            if index - 1 in line.values:
                path += f"V{y(value)}"
            else:  # a bin without data leaves a gap in the line
                path += f"M{x_at(index * bin_share)} {y(value)}"
            path += f"H{x_at((index + 1) * bin_share)}"
        style = 'stroke-dasharray="4 3"' if line.dashed else 'stroke-width="1.8"'
        parts.append(f'<path d="{path}" fill="none" stroke="{line.colour}" {style}/>')
    return "".join(parts)
