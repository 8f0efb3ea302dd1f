"""`headrace simulate`, `headrace plan` and `headrace report`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from headrace.cli import workloads as w
from headrace.cli.options import Json, MaxQueue
from headrace_core.errors import BadInput

if TYPE_CHECKING:
    from loadtest.simulator.simulation import Setup

File = Annotated[Path, Argument(help="A manifest.")]
Name = Annotated[str | None, Option("--service", help="Which, if the file has several.")]
Profile = Annotated[str | None, Option(help="A latency profile, as `load --sweep` saves one.")]
ColdStart = Annotated[
    str | None, Option(metavar="TIME", help="A replica's start. Default: the profile's, or 120s.")
]
_SNIPPET = """\
spec:
  predictor:
    minReplicas: {}
    maxReplicas: {}
    scaleTarget: {}
    scaleMetric: concurrency
"""


def simulate(
    file: File,
    steps: w.Steps = None,
    trace: w.Trace = None,
    policy: Annotated[
        list[str] | None, Option(help="headrace, kpa, hpa, ray or all; several stand side by side.")
    ] = None,
    cold_start: ColdStart = None,
    profile: Profile = None,
    name: Name = None,
    initial_replicas: Annotated[int | None, Option(min=0, help="Default: minReplicas.")] = None,
    max_queue: MaxQueue = 1000,
    repeat: w.Repeat = 1,
    rate_scale: w.RateScale = 1,
    time_scale: w.TimeScale = 1,
    prompt_tokens: w.PromptTokens = 256,
    output_tokens: w.OutputTokens = 128,
    spread: w.Spread = 0,
    seed: w.Seed = 0,
    slo_ttft: w.SloTtft = None,
    slo_tpot: w.SloTpot = None,
    slo_e2e: w.SloE2e = None,
    slo_percent: w.SloPercent = None,
    report: w.Report = None,
    records: w.Records = None,
    as_json: Json = False,
) -> None:
    """See how a service would scale under a load, in virtual time."""
    from dataclasses import replace

    from headrace.results import present
    from loadtest.baselines import POLICIES
    from loadtest.results import save_run
    from loadtest.simulator import simulation
    from loadtest.workload import Lengths

    names = list(dict.fromkeys(",".join(policy or ["headrace"]).lower().split(",")))
    names = list(POLICIES) if "all" in names else names
    if unknown := [name for name in names if name not in POLICIES]:
        raise BadInput(f"there is no policy {unknown[0]!r}; choose from {', '.join(POLICIES)}, all")
    if records and names[1:]:
        raise BadInput("--records holds one run; choose one --policy")
    w.require_writable(report, records)
    objective = w.build_objective(slo_ttft, slo_tpot, slo_e2e, slo_percent)
    setup = _setup(file, name, profile, cold_start, max_queue)
    if (initial_replicas or 0) > setup.service.scaling.max_replicas:
        raise BadInput("--initial-replicas is above the manifest's maxReplicas")
    setup = replace(setup, initial_replicas=initial_replicas)
    lengths = Lengths(prompt_tokens, output_tokens, spread)
    workload = w.build_workload(steps, repeat, trace, lengths, seed, rate_scale, time_scale)
    runs = [simulation.simulate(setup, workload, POLICIES[name](), name) for name in names]
    if records:
        save_run(runs[0], records)
    summaries = present(runs, objective, as_json, report)
    if (slo_ttft or slo_tpot or slo_e2e or slo_percent) and not any(
        s["slo_met"] for s in summaries
    ):
        raise Exit(1)


def plan(
    file: File,
    trace: w.Trace = None,
    steps: w.Steps = None,
    cold_start: ColdStart = None,
    profile: Profile = None,
    name: Name = None,
    most_replicas: Annotated[int, Option(min=1, max=10_000, help="The largest to try.")] = 64,
    max_queue: MaxQueue = 1000,
    repeat: w.Repeat = 1,
    rate_scale: w.RateScale = 1,
    time_scale: w.TimeScale = 1,
    prompt_tokens: w.PromptTokens = 256,
    output_tokens: w.OutputTokens = 128,
    spread: w.Spread = 0,
    seed: w.Seed = 0,
    slo_ttft: w.SloTtft = None,
    slo_tpot: w.SloTpot = None,
    slo_e2e: w.SloE2e = None,
    slo_percent: w.SloPercent = None,
    as_json: Json = False,
) -> None:
    """Find the cheapest minReplicas, maxReplicas and scaleTarget that meet an objective."""
    from headrace.results import print_table
    from headrace.terminal import err, out
    from loadtest.planner import make_plan
    from loadtest.report.figures import percent
    from loadtest.workload import Lengths

    objective = w.build_objective(slo_ttft, slo_tpot, slo_e2e, slo_percent)
    setup = _setup(file, name, profile, cold_start, max_queue)
    lengths = Lengths(prompt_tokens, output_tokens, spread)
    workload = w.build_workload(steps, repeat, trace, lengths, seed, rate_scale, time_scale)
    with err.status("simulating") as status:
        best, fixed, curve = make_plan(
            setup,
            workload,
            objective,
            most_replicas,
            lambda tried: status.update("tried min {}, max {}, target {}".format(*tried)),
        )
    if as_json:
        found = {"best": best and best._asdict(), "fixed": fixed._asdict()}
        print(json.dumps(found | {"curve": [point._asdict() for point in curve]}, indent=2))
    elif not best:
        out.print(f"Nothing meets the objective that {objective}.", style="bold red")
        out.print(
            f"Even {fixed.max_replicas} fixed replicas reach only {percent(fixed.slo_attainment)}. "
            "Loosen the objective, raise --most-replicas, or use faster replicas."
        )
    else:
        out.print(f"The cheapest found for which {objective}:\n", style="bold green")
        out.print(_SNIPPET.format(*best))
        out.print(
            f"It costs {best.replica_seconds:,.0f} replica-seconds. The smallest fixed fleet that "
            f"meets it has {fixed.max_replicas} and costs {fixed.replica_seconds:,.0f}.\n"
        )
        rows = [
            [*map(str, c[:3]), f"{c.replica_seconds:,.0f}", percent(c.slo_attainment)]
            for c in curve
        ]
        print_table(["min", "max", "target", "replica-seconds", "attainment"], rows)
    if not best:
        raise Exit(1)


def report(
    records: Annotated[list[Path], Argument(help="Files written by --records.")],
    slo_ttft: w.SloTtft = None,
    slo_tpot: w.SloTpot = None,
    slo_e2e: w.SloE2e = None,
    slo_percent: w.SloPercent = None,
    report: w.Report = None,
    as_json: Json = False,
) -> None:
    """Judge saved runs again, side by side."""
    from headrace.results import present
    from loadtest.results import load_run

    w.require_writable(report)
    objective = w.build_objective(slo_ttft, slo_tpot, slo_e2e, slo_percent)
    present([load_run(path) for path in records], objective, as_json, report)


def _setup(
    file: Path, name: str | None, profile: str | None, cold_start: str | None, max_queue: int
) -> "Setup":
    from headrace.terminal import print_warning
    from headrace_core.units import parse_duration
    from loadtest.simulator.simulation import Setup
    from manifests.parse.flags import flag_value
    from manifests.read import read_services
    from serve.engines.profile import read_profile

    services = read_services([file])
    chosen = [service for service in services if name in (None, service.name, service.key)]
    if len(chosen) != 1:
        raise BadInput(f"choose with --service: {', '.join(service.key for service in services)}")
    for warning in chosen[0].warnings:
        print_warning(warning)
    latency = read_profile(profile or flag_value(chosen[0].engine_args, "profile") or "{}")
    start_s = parse_duration(cold_start) if cold_start else latency.start_s or 120
    return Setup(chosen[0], latency, start_s, max_waiting=max_queue)
