"""Defines `headrace report`, and the summary that `load` and `simulate` print too."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer

from headrace.cli import load_options as options
from headrace.cli.options import Json, examples
from headrace.cli.terminal import err, out, print_table, print_warning
from headrace_core.text import strip_controls
from loadtest.results import Objective, Run, load_run

if TYPE_CHECKING:
    from loadtest.summary import Summary

app = Typer()


@app.command(rich_help_panel="Load testing", epilog=examples("headrace report records.jsonl"))
def report(
    records: Annotated[list[Path], Argument(help="Files written by --records.")],
    slo_ttft: options.SloTtft = None,
    slo_tpot: options.SloTpot = None,
    slo_e2e: options.SloE2e = None,
    slo_percent: options.SloPercent = None,
    report: options.Report = None,
    as_json: Json = False,
) -> None:
    """Compare saved runs with an objective, side by side."""
    options.require_writable(report)
    objective = options.build_objective(slo_ttft, slo_tpot, slo_e2e, slo_percent)
    report_runs([load_run(path) for path in records], objective, as_json, report)


def report_runs(
    runs: Sequence[Run], objective: Objective, as_json: bool, html_file: Path | None
) -> list["Summary"]:
    """Prints each run's summary, writes any HTML report, and returns the summaries."""
    from loadtest.report.figures import cautions, figure_rows, verdict
    from loadtest.report.page import html_report
    from loadtest.summary import summarize

    summaries = [summarize(run, objective) for run in runs]
    if as_json:
        print(json.dumps(summaries if len(summaries) > 1 else summaries[0], indent=2))
    else:
        slo_met = any(summary["slo_met"] for summary in summaries)
        style = "bold green" if slo_met else "bold red"
        out.print(strip_controls(verdict(summaries, objective)), style=style)
        print_table(["", *(run.label for run in runs)], figure_rows(summaries))
    for caution in cautions(summaries):
        print_warning(caution)
    if html_file:
        html_file.write_text(html_report(runs, summaries, objective), "utf-8", "replace")
        err.print(strip_controls(f"The report is in {html_file}"))
    return summaries
