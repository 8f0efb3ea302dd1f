"""Formats summaries as text, for both the terminal and the HTML report."""

from collections.abc import Callable, Sequence
from typing import Any

from loadtest.results import Objective
from loadtest.summary import Summary

_MAX_FAILURE_ROWS = 10


def format_seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 0.9995 else f"{value:.1f} s"


def format_percent(share: float) -> str:
    """Formats a share, rounded down so that a near miss never reads as the objective itself."""
    return f"{int(share * 10_000 + 1e-9) / 100:g}%"


def _p50_and_p99(percentiles: dict[str, float]) -> str:
    return f"{format_seconds(percentiles['p50'])} / {format_seconds(percentiles['p99'])}"


_ROWS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Met the objective", "slo_attainment", format_percent),
    ("Requests", "requests", "{:,}".format),
    ("Failed", "failed", "{:,}".format),
    ("Replica-seconds", "replica_seconds", "{:,.0f}".format),
    ("Peak replicas", "peak_replicas", str),
    ("Overshoot", "overshoot", "{:.1f}x".format),
    ("Time to react", "time_to_react_s", format_seconds),
    ("First token, p50 / p99", "ttft_s", _p50_and_p99),
    ("Per token, p50 / p99", "tpot_s", _p50_and_p99),
    ("End to end, p50 / p99", "e2e_s", _p50_and_p99),
    ("Requests a second", "requests_per_s", "{:,.2f}".format),
    ("Goodput a second", "goodput_per_s", "{:,.2f}".format),
    ("Tokens a second", "output_tokens_per_s", "{:,.0f}".format),
]


def figure_rows(summaries: Sequence[Summary]) -> list[list[str]]:
    """Returns the rows of the results table: each is a title, and then a cell for each run."""
    rows = []
    for title, key, format_value in _ROWS:
        values = [summary.get(key) for summary in summaries]
        if any(value is not None for value in values):
            rows.append([title, *("-" if v is None else format_value(v) for v in values)])
    causes = dict.fromkeys(cause for summary in summaries for cause in summary["failures"])
    for cause in list(causes)[:_MAX_FAILURE_ROWS]:
        rows.append([cause, *(str(summary["failures"].get(cause, 0)) for summary in summaries)])
    return rows


def verdict(summaries: Sequence[Summary], objective: Objective) -> str:
    """Returns one sentence on whether the objective was met, and by which run most cheaply."""
    passed = [summary for summary in summaries if summary["slo_met"]]
    if len(summaries) == 1:
        share = format_percent(summaries[0]["slo_attainment"])
        return f"Objective {'met' if passed else 'missed'}: {share}; the aim is that {objective}."
    if not passed:
        return f"Objective missed by all: the aim is that {objective}."
    best = min(passed, key=lambda summary: summary.get("replica_seconds", 0))
    return f"Objective met most cheaply by {best['label']}: the aim is that {objective}."


def cautions(summaries: Sequence[Summary]) -> list[str]:
    """Returns a warning for each thing that makes the figures less reliable."""
    texts = {
        "generator_behind": "The generator fell behind, so latencies include its own delay.",
        "interrupted": "The run was interrupted; requests still open then are not counted.",
    }
    return [text for key, text in texts.items() if any(summary[key] for summary in summaries)]
