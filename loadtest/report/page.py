"""Renders the HTML report. It has no script, and all text in it is escaped."""

import itertools
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from loadtest.pool_results import PoolRun
from loadtest.pool_summary import objective_in
from loadtest.report.charts import COLOURS, timeline
from loadtest.report.figures import (
    SERVICE_HEADER,
    cautions,
    describe_aims,
    figure_rows,
    pool_verdict,
    service_names,
    service_rows,
    verdict,
)
from loadtest.report.gpu_chart import gpu_bands, gpu_chart
from loadtest.results import Objective, Run
from loadtest.summary import Summary

_MAX_DECISIONS = 300


def html_report(runs: Sequence[Run], summaries: Sequence[Summary], objective: Objective) -> str:
    body = f"{timeline(runs, objective)}\n{''.join(map(_decisions, runs))}"
    return _page(verdict(summaries, objective), summaries, body)


def pool_html_report(pools: Sequence[PoolRun], summaries: Sequence[Summary]) -> str:
    """Renders runs of several services: who held the GPUs, each service, and the totals."""
    sections = [
        (f"<h2>{escape(pool.label)}</h2>" if len(pools) > 1 else "") + _services(pool, summary)
        for pool, summary in zip(pools, summaries, strict=True)
    ]
    limits_s = {objective_in(s).first_token_s for summary in summaries for s in summary["services"]}
    common = Objective(first_token_s=limits_s.pop() if len(limits_s) == 1 else None)
    totals = timeline([pool.total() for pool in pools], common)
    body = f"{''.join(sections)}<h2>All services together</h2>{totals}"
    return _page(pool_verdict(summaries), summaries, body)


def _page(verdict: str, summaries: Sequence[Summary], body: str) -> str:
    passed = any(summary["slo_met"] for summary in summaries)
    headline, _, detail = verdict.partition(": ")
    legend = "".join(
        f"<th>{_swatch(colour)}{escape(summary['label'])}</th>"
        for summary, colour in zip(summaries, itertools.cycle(COLOURS))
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
{body}
</html>
"""


def _services(pool: PoolRun, summary: Summary) -> str:
    """Renders the chart of a pool's GPUs, a table of its services, and their decisions."""
    services = summary["services"]
    bands = gpu_bands(pool, service_names(services))
    legend = "".join(f"<span>{_swatch(band.colour)}{escape(band.name)}</span> " for band in bands)
    chart = f'{gpu_chart(pool, bands)}<p class="legend">{legend}</p>' if bands else ""
    header = "".join(f"<th>{title}</th>" for title in SERVICE_HEADER)
    rows = "".join(
        _row(row, "" if service["slo_met"] else ' class="missed"')
        for row, service in zip(service_rows(services), services, strict=True)
    )
    notes = [
        *describe_aims(services),
        "Waited is the time for which a needed replica had no GPUs.",
        "Gave way counts the replicas that drained for another service.",
    ]
    decisions = "".join(_decisions(service.run) for service in pool.services)
    return (
        f'{chart}<table class="figures"><tr>{header}</tr>{rows}</table>'
        f"<p>{escape(' '.join(notes))}</p>"
        + (decisions and f"<details><summary>Decisions by service</summary>{decisions}</details>")
    )


def _swatch(colour: str) -> str:
    return f'<i style="background:{colour}"></i>'


def _row(cells: Sequence[str], attributes: str = "") -> str:
    return f"<tr{attributes}>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"


def _rows(rows: Iterable[Sequence[str]]) -> str:
    return "".join(map(_row, rows))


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
