"""Summaries in words, for the terminal and the page alike."""

from collections.abc import Callable, Sequence
from typing import Any

from loadtest.results import Objective
from loadtest.summary import Summary


def seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 0.9995 else f"{value:.1f} s"


def percent(share: float) -> str:
    """Rounded down, so that a miss never reads as the objective itself."""
    return f"{int(share * 10_000 + 1e-9) / 100:g}%"


def _spread(percentiles: dict[str, float]) -> str:
    return f"{seconds(percentiles['p50'])} / {seconds(percentiles['p99'])}"


_ROWS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Met the objective", "slo_attainment", percent),
    ("Requests", "requests", "{:,}".format),
    ("Failed", "failed", "{:,}".format),
    ("Replica-seconds", "replica_seconds", "{:,.0f}".format),
    ("Peak replicas", "peak_replicas", str),
    ("Overshoot", "overshoot", "{:.1f}x".format),
    ("Time to react", "time_to_react_s", seconds),
    ("First token, p50 / p99", "ttft_s", _spread),
    ("Per token, p50 / p99", "tpot_s", _spread),
    ("End to end, p50 / p99", "e2e_s", _spread),
    ("Requests a second", "requests_per_s", "{:,.2f}".format),
    ("Goodput a second", "goodput_per_s", "{:,.2f}".format),
    ("Tokens a second", "output_tokens_per_s", "{:,.0f}".format),
]


def figure_rows(summaries: Sequence[Summary]) -> list[list[str]]:
    """A title, then a cell for each run."""
    rows = [
        [title, *("-" if s.get(key) is None else show(s[key]) for s in summaries)]
        for title, key, show in _ROWS
        if any(summary.get(key) is not None for summary in summaries)
    ]
    causes = dict.fromkeys(cause for summary in summaries for cause in summary["failures"])
    return rows + [
        [c, *(str(s["failures"].get(c, 0)) for s in summaries)] for c in list(causes)[:10]
    ]


def verdict(summaries: Sequence[Summary], objective: Objective) -> str:
    passed = [summary for summary in summaries if summary["slo_met"]]
    if len(summaries) == 1:
        share = percent(summaries[0]["slo_attainment"])
        return f"Objective {'met' if passed else 'missed'}: {share}; the aim is that {objective}."
    if not passed:
        return f"Objective missed by all: the aim is that {objective}."
    best = min(passed, key=lambda summary: summary.get("replica_seconds", 0))
    return f"Objective met most cheaply by {best['label']}: the aim is that {objective}."


def cautions(summaries: Sequence[Summary]) -> list[str]:
    texts = {
        "generator_behind": "The generator fell behind, so latencies include its own delay.",
        "interrupted": "The run was interrupted; requests still open then are not counted.",
    }
    return [text for key, text in texts.items() if any(summary[key] for summary in summaries)]
