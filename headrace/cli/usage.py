"""Defines `headrace usage`, which shows what each key has used, and each service's GPU-hours."""

import csv
import json
import math
import sys
from typing import Annotated, Any

from typer import Option, Typer

from headrace.cli.connect import ADMIN_PORT, http_client, json_or_none, server_url
from headrace.cli.options import AdminUrl, Context, Json, examples
from headrace.cli.terminal import out, print_table
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.units import parse_duration
from manifests.names import AUTOSCALER

app = Typer()
_TIMEOUT_S = 60
_TOKEN_COLUMNS = ("key", "namespace", "service", "requests")
_COUNT_COLUMNS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_GPU_COLUMNS = ("namespace", "service", "gpu_hours")
_NAME_COLUMNS = ("key", "namespace", "service")
_NOT_TEXT_STARTS = tuple("=+-@.0123456789")  # a spreadsheet reads a formula, a number or a date


@app.command(
    rich_help_panel="Services",
    epilog=examples(
        "headrace usage", "headrace usage --since 7d --by-day --csv", "headrace usage --gpus"
    ),
)
def usage(
    url: AdminUrl = None,
    context: Context = None,
    since: Annotated[
        str, Option(help="How far back, such as 7d. Whole days in UTC count; 0 is today alone.")
    ] = "90d",
    by_day: Annotated[bool, Option("--by-day", help="Give each day rows of its own.")] = False,
    gpus: Annotated[bool, Option("--gpus", help="Show GPU-hours by service instead.")] = False,
    as_json: Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print only CSV.")] = False,
) -> None:
    """Show the requests and tokens of each API key at each service."""
    if as_json and as_csv:
        raise BadInput("--json and --csv exclude each other")
    since_s = math.ceil(parse_duration(since, require_unit=True))
    query = {"seconds": since_s, "by_day": by_day, "gpus": gpus}
    with server_url(url, context, AUTOSCALER, ADMIN_PORT) as url, http_client(url) as http:
        response = http.get("/usage", params=query, timeout=_TIMEOUT_S)
    rows = json_or_none(response)
    if response.status_code == 503 and isinstance(rows, dict):
        raise HeadraceError(str(rows.get("detail")))
    if not isinstance(rows, list):
        raise HeadraceError(f"{url} is not the admin port of Headrace 0.2 or later")
    columns = ["day"] if by_day else []
    columns += _GPU_COLUMNS if gpus else (*_TOKEN_COLUMNS, *_COUNT_COLUMNS)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif as_csv:
        cells = ([_csv_cell(column, row[column]) for column in columns] for row in rows)
        csv.writer(sys.stdout).writerows([columns, *cells])
    elif rows:
        header = [column.removesuffix("_tokens").replace("_", "-").upper() for column in columns]
        print_table(header, [[_table_cell(row[column]) for column in columns] for row in rows])
    else:
        out.print("Nothing was used in that time.")


def _csv_cell(column: str, value: Any) -> Any:
    return f"'{value}" if column in _NAME_COLUMNS and value.startswith(_NOT_TEXT_STARTS) else value


def _table_cell(value: str | float) -> str:
    if isinstance(value, str):
        return value or "(no key)"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"
