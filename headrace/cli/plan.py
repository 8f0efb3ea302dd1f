"""Defines `headrace plan`, which searches the simulator for scaling settings or a pool's size."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option, Typer

from headrace.cli import load_options as options
from headrace.cli.options import Files, Json, MaxQueue, examples
from headrace.cli.plan_pool import plan_pool
from headrace.cli.simulated_services import (
    ColdStart,
    Profile,
    ServiceName,
    build_setups,
    choose_services,
    made_up_latencies,
)
from headrace.cli.terminal import err, out, print_table
from headrace_core.errors import BadInput
from loadtest.results import Objective
from loadtest.workload import Lengths, Workload

if TYPE_CHECKING:
    from loadtest.planner import Candidate, CapacityPlan
    from loadtest.simulator.simulation import SimulationSetup

app = Typer()
_SERVICE_SEEDS = 20
_POOL_SEEDS = 3  # fewer, since each run simulates every service


@app.command(
    rich_help_panel="Load testing",
    epilog=examples(
        "headrace plan llama.yaml --trace monday.csv --slo-ttft 2s",
        "headrace plan models/ --trace monday.csv",
    ),
)
def plan(
    files: Files,
    trace: options.Trace = None,
    steps: options.Steps = None,
    cold_start: ColdStart = None,
    profile: Profile = None,
    name: ServiceName = None,
    max_replicas: Annotated[
        int, Option("--most-replicas", min=1, max=10_000, help="The largest maxReplicas to try.")
    ] = 64,
    seed_count: Annotated[
        int | None,
        Option(
            "--seeds",
            min=1,
            max=1000,
            help=f"How many seeds the answer must hold on. Default: {_SERVICE_SEEDS}, "
            f"or {_POOL_SEEDS} for several services.",
        ),
    ] = None,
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
    """Find one service's cheapest replica bounds and target, or the smallest pool for several."""
    from manifests.read import read_service_specs

    services = choose_services(read_service_specs(files), name)
    in_pool = len(services) > 1
    if in_pool and not any(service.gpus for service in services):
        raise BadInput(
            "no service asks for a GPU, so there is no pool to plan; set resources.limits, "
            f"or choose with --service: {', '.join(service.key for service in services)}"
        )
    setups = build_setups(services, profile, cold_start, max_queue, in_pool=in_pool)
    objective_of = partial(options.build_objective, slo_ttft, slo_tpot, slo_e2e, slo_percent)
    objective = objective_of(services[0].scaling.objective)  # bad options fail before a long run
    lengths = Lengths(prompt_tokens, output_tokens, spread)
    stated = options.build_trace_options(trace_time_unit, trace_block_tokens, trace_window)
    load = (steps, repeat, trace, stated, lengths, rate_scale, time_scale)
    seeds = range(seed, seed + (seed_count or (_POOL_SEEDS if in_pool else _SERVICE_SEEDS)))
    made_up = any(made_up_latencies(setup.profile) for setup in setups)
    if in_pool:
        draw_all = options.build_fleet_load(*load, services, services)
        options.require_requests(*draw_all(seed).values())
        found = plan_pool(setups, draw_all, objective_of, max_replicas, seeds, margin, as_json)
    else:
        draw = options.build_load(*load)
        options.require_requests(draw(seed))
        found = _plan_service(setups[0], draw, objective, max_replicas, seeds, margin, as_json)
    if made_up and not as_json:
        # The warning has scrolled away by now, and is not in output that was saved to a file.
        out.print("\nThis rests on made-up latencies; give a measured --profile.", style="yellow")
    if not found:
        raise Exit(1)


def _plan_service(
    setup: "SimulationSetup",
    draw: Callable[[int], Workload],
    objective: Objective,
    replica_limit: int,
    seeds: range,
    margin: float,
    as_json: bool,
) -> bool:
    """Searches for one service's settings, prints them, and returns whether there are any."""
    from loadtest.planner import make_plan

    with err.status("simulating") as status:

        def show_progress(candidate: "Candidate") -> None:
            status.update(
                f"tried min {candidate.min_replicas}, max {candidate.max_replicas}, "
                f"target {candidate.scale_target} on {candidate.seeds} of {len(seeds)} seeds"
            )

        result = make_plan(setup, draw, objective, replica_limit, seeds, margin, show_progress)
    target_is_ceiling = setup.service.scaling.objective is not None
    if as_json:
        _print_json(result, target_is_ceiling, bool(made_up_latencies(setup.profile)))
    else:
        _print_text(result, objective, target_is_ceiling, setup.service.kind)
    return result.best is not None


def _print_json(result: "CapacityPlan", target_is_ceiling: bool, made_up: bool) -> None:
    document = {
        "best": result.best._asdict() if result.best else None,
        "fixed": result.fixed._asdict(),
        "curve": [candidate._asdict() for candidate in result.curve],
        "checks": result.checks._asdict(),
        "target_is_ceiling": target_is_ceiling,
        "latencies_made_up": made_up,
    }
    print(json.dumps(document, indent=2))


def _print_text(
    result: "CapacityPlan", objective: Objective, target_is_ceiling: bool, kind: str
) -> None:
    from loadtest.report.figures import format_percent
    from manifests.kinds.table import KINDS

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
    out.print(KINDS[kind].scaling_snippet.format_map(best._asdict()))
    if target_is_ceiling:
        out.print(
            "The manifest has a latency objective, so scaleTarget is only a ceiling on the target "
            "that is learnt. That learning was simulated."
        )
    out.print(
        f"It costs {best.replica_seconds:,.0f} replica-seconds. The smallest fixed fleet that "
        f"meets it has {fixed.max_replicas} and costs {fixed.replica_seconds:,.0f}."
    )
    attained = (
        f"Each had to reach {format_percent(result.checks.required_attainment)}, "
        f"and the lowest reached {format_percent(best.slo_attainment)}."
    )
    out.print(f"{result.checks.describe(attained)}\n")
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
