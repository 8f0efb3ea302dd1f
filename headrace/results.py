"""Prints and saves what `load` and `simulate` found."""

import json
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from headrace.terminal import err, out, print_warning
from headrace_core.text import strip_controls
from loadtest.report.figures import cautions, figure_rows, verdict
from loadtest.report.page import html_report
from loadtest.results import Objective, Run
from loadtest.summary import Summary, summarize


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            Text(strip_controls(title)), justify="right" if index else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(strip_controls(cell)) for cell in row))
    out.print(table)


def present(
    runs: Sequence[Run], objective: Objective, as_json: bool, report: Path | None
) -> list[Summary]:
    summaries = [summarize(run, objective) for run in runs]
    if as_json:
        print(json.dumps(summaries if summaries[1:] else summaries[0], indent=2))
    else:
        passed = any(summary["slo_met"] for summary in summaries)
        out.print(
            strip_controls(verdict(summaries, objective)),
            style="bold green" if passed else "bold red",
        )
        print_table(["", *(run.label for run in runs)], figure_rows(summaries))
    for caution in cautions(summaries):
        print_warning(caution)
    if report:
        report.write_text(html_report(runs, summaries, objective), "utf-8", "replace")
        err.print(strip_controls(f"The report is in {report}"))
    return summaries
