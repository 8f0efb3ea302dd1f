"""Defines `headrace plan`, which searches the simulator for the cheapest scaling settings."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option, Typer

from headrace.cli import load_options as options
from headrace.cli.options import Json, MaxQueue, examples
from headrace.cli.simulate import (
    ColdStart,
    ManifestFile,
    Profile,
    ServiceName,
    made_up_latencies,
    read_setup,
)
from headrace.cli.terminal import err, out, print_table
from loadtest.results import Objective
from loadtest.workload import Lengths

if TYPE_CHECKING:
    from loadtest.planner import Candidate, CapacityPlan, Checks

app = Typer()
_MANIFEST_SNIPPET = """\
spec:
  predictor:
    minReplicas: {min_replicas}
    maxReplicas: {max_replicas}
    scaleTarget: {scale_target}
    scaleMetric: concurrency
"""


@app.command(
    rich_help_panel="Load testing",
    epilog=examples("headrace plan llama.yaml --trace monday.csv --slo-ttft 2s"),
)
def plan(
    file: ManifestFile,
    trace: options.Trace = None,
    steps: options.Steps = None,
    cold_start: ColdStart = None,
    profile: Profile = None,
    name: ServiceName = None,
    max_replicas: Annotated[
        int, Option("--most-replicas", min=1, max=10_000, help="The largest maxReplicas to try.")
    ] = 64,
    seed_count: Annotated[
        int, Option("--seeds", min=1, max=1000, help="How many seeds the answer must hold on.")
    ] = 20,
    margin: Annotated[
        float, Option(min=0, max=1, help="The share of the allowed misses to keep in reserve.")
    ] = 0.5,
    max_queue: MaxQueue = 1000,
    trace_time_unit: options.TraceTimeUnit = None,
    trace_block_tokens: options.TraceBlockTokens = None,
    trace_window: options.TraceWindow = None,
    repeat: options.Repeat = 1,
    rate_scale: options.RateScale = 1,
    time_scale: options.TimeScale = 1,
    prompt_tokens: options.PromptTokens = 256,
    output_tokens: options.OutputTokens = 128,
    spread: options.Spread = 0,
    seed: options.Seed = 0,
    slo_ttft: options.SloTtft = None,
    slo_tpot: options.SloTpot = None,
    slo_e2e: options.SloE2e = None,
    slo_percent: options.SloPercent = None,
    as_json: Json = False,
) -> None:
    """Find the cheapest minReplicas, maxReplicas and scaleTarget that meet an objective."""
    from loadtest.planner import make_plan

    setup = read_setup(file, name, profile, cold_start, max_queue)
    promised = setup.service.scaling.objective
    objective = options.build_objective(slo_ttft, slo_tpot, slo_e2e, slo_percent, promised)
    lengths = Lengths(prompt_tokens, output_tokens, spread)
    stated = options.build_trace_options(trace_time_unit, trace_block_tokens, trace_window)
    draw = options.build_load(steps, repeat, trace, stated, lengths, rate_scale, time_scale)
    options.require_requests(draw(seed))
    with err.status("simulating") as status:

        def show_progress(candidate: "Candidate") -> None:
            status.update(
                f"tried min {candidate.min_replicas}, max {candidate.max_replicas}, "
                f"target {candidate.scale_target} on {candidate.seeds} of {seed_count} seeds"
            )

        seeds = range(seed, seed + seed_count)
        result = make_plan(setup, draw, objective, max_replicas, seeds, margin, show_progress)
    made_up = bool(made_up_latencies(setup.profile))
    if as_json:
        _print_json(result, made_up)
    else:
        _print_text(result, objective)
        if made_up:
            # The warning has scrolled away by now, and is not in output that was saved to a file.
            out.print(
                "\nThis rests on made-up latencies; give a measured --profile.", style="yellow"
            )
    if not result.best:
        raise Exit(1)


def _print_json(result: "CapacityPlan", made_up: bool) -> None:
    document = {
        "best": result.best._asdict() if result.best else None,
        "fixed": result.fixed._asdict(),
        "curve": [candidate._asdict() for candidate in result.curve],
        "checks": result.checks._asdict(),
        "latencies_made_up": made_up,
    }
    print(json.dumps(document, indent=2))


def _print_text(result: "CapacityPlan", objective: Objective) -> None:
    from loadtest.report.figures import format_percent

    best, fixed = result.best, result.fixed
    if not best:
        out.print(f"Nothing meets the objective that {objective}.", style="bold red")
        missed_seed = result.checks.search_seeds[0] + fixed.seeds - 1
        out.print(
            f"Even {fixed.max_replicas} fixed replicas reach only "
            f"{format_percent(fixed.slo_attainment)} on seed {missed_seed}. "
            "Loosen the objective, raise --most-replicas, or use faster replicas."
        )
        return
    out.print(f"The cheapest found for which {objective}:\n", style="bold green")
    out.print(_MANIFEST_SNIPPET.format_map(best._asdict()))
    out.print(
        f"It costs {best.replica_seconds:,.0f} replica-seconds. The smallest fixed fleet that "
        f"meets it has {fixed.max_replicas} and costs {fixed.replica_seconds:,.0f}."
    )
    out.print(f"{_describe_checks(result.checks, best)}\n")
    rows = [
        [
            str(candidate.min_replicas),
            str(candidate.max_replicas),
            str(candidate.scale_target),
            f"{candidate.replica_seconds:,.0f}",
            format_percent(candidate.slo_attainment),
            str(candidate.seeds),
        ]
        for candidate in result.curve
    ]
    print_table(["min", "max", "target", "replica-seconds", "lowest attainment", "seeds"], rows)


def _describe_checks(checks: "Checks", best: "Candidate") -> str:
    from loadtest.report.figures import format_percent

    def span(seeds: list[int]) -> str:
        return f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"

    confirmed = f"confirmed on {span(checks.confirm_seeds)}" if checks.confirm_seeds else ""
    text = (
        f"It was found on {span(checks.search_seeds)} and {confirmed or 'tried on no other'}. "
        f"Each had to reach {format_percent(checks.required_attainment)}, and the lowest reached "
        f"{format_percent(best.slo_attainment)}."
    )
    if checks.shuffled:
        text += (
            " This load's arrival times are the same on every seed, which only shuffled "
            "neighbouring requests. To allow for a busier day, add --rate-scale 1.2."
        )
    return text
