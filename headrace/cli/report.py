"""Defines `headrace report`, and the summary that `load` and `simulate` print too."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer

from headrace.cli import load_options as options
from headrace.cli.options import Json, examples
from headrace.cli.terminal import err, out, print_table, print_warning
from headrace_core.errors import BadInput
from headrace_core.text import strip_controls
from loadtest.results import Objective, Run

if TYPE_CHECKING:
    from loadtest.pool_results import PoolRun
    from loadtest.pool_summary import ObjectiveOf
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
    from loadtest.pool_results import PoolRun, load_any_run

    options.require_writable(report)
    objective_of = partial(options.build_objective, slo_ttft, slo_tpot, slo_e2e, slo_percent)
    objective = objective_of(None)
    loaded = [load_any_run(path) for path in records]
    runs = [run for run in loaded if isinstance(run, Run)]
    pools = [run for run in loaded if isinstance(run, PoolRun)]
    if runs and pools:
        of_pool, other = records[loaded.index(pools[0])], records[loaded.index(runs[0])]
        raise BadInput(f"{of_pool} holds a pool's run and {other} does not; report them apart")
    if pools:
        report_pools(pools, objective_of, as_json, report)
    else:
        report_runs(runs, objective, as_json, report)


def report_runs(
    runs: Sequence[Run], objective: Objective, as_json: bool, html_file: Path | None
) -> list["Summary"]:
    """Prints each run's summary, writes any HTML report, and returns the summaries."""
    from loadtest.report.figures import verdict
    from loadtest.report.page import html_report
    from loadtest.summary import summarize

    summaries = [summarize(run, objective) for run in runs]
    _print_summaries(summaries, verdict(summaries, objective), as_json)
    if html_file:
        _write_page(html_report(runs, summaries, objective), html_file)
    return summaries


def report_pools(
    pools: Sequence["PoolRun"], objective_of: "ObjectiveOf", as_json: bool, html_file: Path | None
) -> list["Summary"]:
    """Does what `report_runs` does for runs of several services, and adds a table by service."""
    from loadtest.pool_summary import summarize_pool
    from loadtest.report.figures import SERVICE_HEADER, describe_aims, pool_verdict, service_rows
    from loadtest.report.page import pool_html_report

    summaries = [summarize_pool(pool, objective_of) for pool in pools]
    _print_summaries(summaries, pool_verdict(summaries), as_json)
    if not as_json:
        for summary in summaries:
            out.print(strip_controls(f"\n{summary['label']}:") if len(summaries) > 1 else "")
            print_table(SERVICE_HEADER, service_rows(summary["services"]))
        aims = (aim for summary in summaries for aim in describe_aims(summary["services"]))
        out.print(strip_controls("\n".join(["", *dict.fromkeys(aims)])))
    if html_file:
        _write_page(pool_html_report(pools, summaries), html_file)
    return summaries


def _print_summaries(summaries: Sequence["Summary"], verdict: str, as_json: bool) -> None:
    from loadtest.report.figures import cautions, figure_rows

    if as_json:
        print(json.dumps(summaries if len(summaries) > 1 else summaries[0], indent=2))
    else:
        slo_met = any(summary["slo_met"] for summary in summaries)
        out.print(strip_controls(verdict), style="bold green" if slo_met else "bold red")
        print_table(["", *(summary["label"] for summary in summaries)], figure_rows(summaries))
    for caution in cautions(summaries):
        print_warning(caution)


def _write_page(page: str, html_file: Path) -> None:
    html_file.write_text(page, "utf-8", "replace")
    err.print(strip_controls(f"The report is in {html_file}"))
