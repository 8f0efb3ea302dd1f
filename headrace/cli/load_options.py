"""Defines the options that `load`, `simulate`, `plan` and `report` share, and interprets them.

Typer has no way to share a group of options, so each of those commands lists them itself.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headrace_core.errors import BadInput
from headrace_core.units import parse_duration
from loadtest.results import Objective
from loadtest.workload import Lengths, Workload, from_steps, parse_steps

if TYPE_CHECKING:
    from manifests.spec import LatencyObjective


def _load(help: str, **settings: Any) -> Any:
    return Option(help=help, rich_help_panel="Load", **settings)


def _slo(help: str, **settings: Any) -> Any:
    return Option(help=help, rich_help_panel="Objective", **settings)


Steps = Annotated[str | None, _load("Like 60s@2,120s@2-15,burst@100: requests a second.")]
Repeat = Annotated[int, _load("How often to run the steps.", min=1, max=100_000)]
Trace = Annotated[Path | None, _load("Azure CSV, Mooncake JSONL, or a CSV of rates.")]
RateScale = Annotated[float, _load("Multiplies the rate.", min=0)]
TimeScale = Annotated[float, _load("Multiplies the duration, at the same rate.", min=0)]
PromptTokens = Annotated[int, _load("Unless the trace has lengths.", min=1, max=10_000_000)]
OutputTokens = Annotated[int, _load("Unless the trace has lengths.", min=1, max=10_000_000)]
Spread = Annotated[float, _load("The log-normal sigma of both lengths.", min=0, max=2)]
Seed = Annotated[int, _load("Fixes the schedule.")]
SloTtft = Annotated[str | None, _slo("To the first token. Default: 2s.", metavar="TIME")]
SloTpot = Annotated[str | None, _slo("For each later token.", metavar="TIME")]
SloE2e = Annotated[str | None, _slo("To the last token.", metavar="TIME")]
SloPercent = Annotated[float | None, _slo("Of requests. Default: 99.", min=1, max=100)]
Report = Annotated[Path | None, Option(help="Write an HTML report here.")]
Records = Annotated[Path | None, Option(help="Write one JSON line for each request here.")]


def build_workload(
    steps: str | None,
    repeat: int,
    trace: Path | None,
    lengths: Lengths,
    seed: int,
    rate_scale: float,
    time_scale: float,
) -> Workload:
    """Returns the requests that `--steps` or `--trace` describes."""
    from loadtest.traces import read_trace

    if steps and not trace:
        workload = from_steps(parse_steps(steps) * repeat, lengths, seed, rate_scale, time_scale)
    elif trace and not steps and repeat == 1:
        workload = read_trace(trace, lengths, seed, rate_scale, time_scale)
    else:
        raise BadInput(
            "give either --steps, like 60s@2,120s@15, with any --repeat, or --trace FILE"
        )
    if not workload.requests:
        raise BadInput("that load has no requests; raise its rate or its duration")
    return workload


def build_objective(
    ttft: str | None,
    tpot: str | None,
    e2e: str | None,
    percent: float | None,
    stated: "LatencyObjective | None" = None,
) -> Objective:
    """Returns the objective of the `--slo-*` options, each of which overrides the `stated` one's.

    With no limit from either, the default applies.
    """
    if stated:
        return Objective(
            first_token_s=_parse_limit(ttft) or stated.ttft_s,
            per_token_s=_parse_limit(tpot) or stated.tpot_s,
            total_s=_parse_limit(e2e),
            attainment=(percent or stated.percent) / 100,
        )
    attainment = (percent or 99) / 100
    if ttft is None and tpot is None and e2e is None:
        return Objective(attainment=attainment)
    return Objective(
        first_token_s=_parse_limit(ttft),
        per_token_s=_parse_limit(tpot),
        total_s=_parse_limit(e2e),
        attainment=attainment,
    )


def _parse_limit(text: str | None) -> float | None:
    if text is None:
        return None
    limit_s = parse_duration(text)
    if limit_s == 0:
        raise BadInput("an objective of no time at all cannot be met")
    return limit_s


def require_writable(*paths: Path | None) -> None:
    """Raises `BadInput` for a path that cannot be written, so that no run's result is lost."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadInput(f"{path} cannot be written; name a file in a folder that exists")
