"""Renders the HTML report. It has no script, and all text in it is escaped."""

import itertools
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from loadtest.report.charts import COLOURS, timeline
from loadtest.report.figures import cautions, figure_rows, verdict
from loadtest.results import Objective, Run
from loadtest.summary import Summary

_MAX_DECISIONS = 300


def html_report(runs: Sequence[Run], summaries: Sequence[Summary], objective: Objective) -> str:
    passed = any(summary["slo_met"] for summary in summaries)
    headline, _, detail = verdict(summaries, objective).partition(": ")
    legend = "".join(
        f'<th><i style="background:{colour}"></i>{escape(run.label)}</th>'
        for run, colour in zip(runs, itertools.cycle(COLOURS))
    )
    notes = "".join(f'<p class="caution">{escape(text)}</p>' for text in cautions(summaries))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Headrace: {escape(headline)}</title>
<style>{files("loadtest.report").joinpath("style.css").read_text()}</style>
<h1 class="{"met" if passed else "missed"}">{escape(headline)}</h1>
<p>{escape(detail[:1].upper() + detail[1:])}</p>{notes}
<table class="figures"><tr><th></th>{legend}</tr>{_rows(figure_rows(summaries))}</table>
{timeline(runs, objective)}
{"".join(map(_decisions, runs))}
</html>
"""


def _rows(rows: Iterable[Sequence[str]]) -> str:
    return "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows
    )


def _decisions(run: Run) -> str:
    """Renders a collapsed table of the run's changes in size, each with its reason."""
    changes = [
        (f"{after.at_s:,.0f} s", f"{before.desired} to {after.desired}", after.reason)
        for before, after in itertools.pairwise(run.samples)
        if before.desired != after.desired
    ]
    if not changes:
        return ""
    title = escape(f"{len(changes)} decisions of {run.label}")
    table = _rows(changes[:_MAX_DECISIONS])
    return f"<details><summary>{title}</summary><table>{table}</table></details>"
