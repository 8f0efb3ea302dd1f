"""Defines `headrace simulate`, which runs a service under a load in virtual time."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from headrace.cli import load_options as options
from headrace.cli.options import Json, MaxQueue, examples
from headrace.cli.report import report_runs
from headrace.cli.terminal import print_warning
from headrace_core.errors import BadInput
from headrace_core.units import parse_duration
from loadtest.results import save_run
from loadtest.workload import Lengths

if TYPE_CHECKING:
    from loadtest.simulator.simulation import SimulationSetup
    from serve.engines.profile import LatencyProfile

app = Typer()
_DEFAULT_COLD_START_S = 120
_LATENCY_FIELDS = ("step_s", "step_per_sequence_s", "prompt_token_s")

# `plan` takes these too.
ManifestFile = Annotated[Path, Argument(help="A manifest.")]
ServiceName = Annotated[str | None, Option("--service", help="Which, if the file has several.")]
Profile = Annotated[str | None, Option(help="A latency profile, as `load --sweep` saves one.")]
ColdStart = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help=f"A replica's start. Default: the profile's, or {_DEFAULT_COLD_START_S}s.",
    ),
]


@app.command(
    rich_help_panel="Load testing",
    epilog=examples("headrace simulate llama.yaml --steps 5m@2,10m@15 --cold-start 120s"),
)
def simulate(
    file: ManifestFile,
    steps: options.Steps = None,
    trace: options.Trace = None,
    policy: Annotated[
        list[str] | None, Option(help="headrace, kpa, hpa, ray or all; several are compared.")
    ] = None,
    cold_start: ColdStart = None,
    profile: Profile = None,
    name: ServiceName = None,
    initial_replicas: Annotated[int | None, Option(min=0, help="Default: minReplicas.")] = None,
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
    report: options.Report = None,
    records: options.Records = None,
    as_json: Json = False,
) -> None:
    """See how a service would scale under a load, in virtual time."""
    from loadtest.baselines import POLICIES
    from loadtest.simulator import simulation

    policy_names = _parse_policies(policy or ["headrace"], list(POLICIES))
    if records and len(policy_names) > 1:
        raise BadInput("--records holds one run; choose one --policy")
    options.require_writable(report, records)
    setup = read_setup(file, name, profile, cold_start, max_queue)
    stated = setup.service.scaling.objective
    objective = options.build_objective(slo_ttft, slo_tpot, slo_e2e, slo_percent, stated)
    if initial_replicas and initial_replicas > setup.service.scaling.max_replicas:
        raise BadInput("--initial-replicas is above the manifest's maxReplicas")
    setup = replace(setup, initial_replicas=initial_replicas)
    lengths = Lengths(prompt_tokens, output_tokens, spread)
    trace_options = options.build_trace_options(trace_time_unit, trace_block_tokens, trace_window)
    draw = options.build_load(steps, repeat, trace, trace_options, lengths, rate_scale, time_scale)
    workload = options.require_requests(draw(seed))

    runs = [
        simulation.simulate(setup, workload, POLICIES[policy_name](), policy_name)
        for policy_name in policy_names
    ]
    for run in runs:
        for warning in run.warnings:
            print_warning(warning)
        run.latencies_made_up = bool(made_up_latencies(setup.profile))
    if records:
        save_run(runs[0], records)
    summaries = report_runs(runs, objective, as_json, report)
    has_explicit_slo = any((slo_ttft, slo_tpot, slo_e2e, slo_percent))
    if has_explicit_slo and not any(summary["slo_met"] for summary in summaries):
        raise Exit(1)


def _parse_policies(values: list[str], choices: list[str]) -> list[str]:
    """Returns the distinct names in the values of `--policy`, which may have commas."""
    names = list(dict.fromkeys(",".join(values).lower().split(",")))
    if "all" in names:
        return choices
    for name in names:
        if name not in choices:
            raise BadInput(f"there is no policy {name!r}; choose from {', '.join(choices)}, all")
    return names


def read_setup(
    file: Path, name: str | None, profile: str | None, cold_start: str | None, max_queue: int
) -> "SimulationSetup":
    """Reads the service to simulate and its latency profile, and prints warnings about both."""
    from loadtest.simulator.simulation import SimulationSetup
    from manifests.parse.command_line import flag_value
    from manifests.read import read_service_specs
    from serve.engines.profile import read_profile

    services = read_service_specs([file])
    matches = [service for service in services if name in (None, service.name, service.key)]
    if len(matches) != 1:
        raise BadInput(f"choose with --service: {', '.join(service.key for service in services)}")
    (service,) = matches
    for warning in service.warnings:
        print_warning(warning)
    latency_profile = read_profile(profile or flag_value(service.engine_args, "profile") or "{}")
    if warning := made_up_latencies(latency_profile):
        print_warning(warning)
    if cold_start:
        start_s = parse_duration(cold_start)
    else:
        start_s = latency_profile.start_s or _DEFAULT_COLD_START_S
        if not latency_profile.start_s:
            print_warning(f"a replica is assumed to start in {start_s} s; give --cold-start")
    return SimulationSetup(service, latency_profile, start_s, max_waiting=max_queue)


def made_up_latencies(profile: "LatencyProfile") -> str:
    """Returns a warning if any of a profile's latencies is a default, and otherwise ""."""
    defaults = [name for name in _LATENCY_FIELDS if name not in profile.model_fields_set]
    if not defaults:
        return ""
    if len(defaults) < len(_LATENCY_FIELDS):
        return f"some latencies are made up, since the profile has no {' or '.join(defaults)}"
    return (
        "the latencies are made up, and are not your model's; measure them with "
        "`headrace load --sweep`, and give its file as --profile"
    )
