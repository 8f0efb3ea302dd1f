"""`headrace load`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from headrace.cli import workloads as w
from headrace.cli.options import Json
from headrace_core.errors import BadInput


def load(
    url: Annotated[str, Argument(help="Any OpenAI-compatible server.")],
    model: Annotated[str, Option(help="The model to ask for.")],
    steps: w.Steps = None,
    trace: w.Trace = None,
    concurrency: Annotated[
        int | None, Option(min=1, max=20_000, help="A closed loop of this many; a sweep's most.")
    ] = None,
    duration: Annotated[str, Option(help="Of a closed loop, or of a sweep's level.")] = "30s",
    sweep: Annotated[bool, Option("--sweep", help="Raise concurrency on one replica.")] = False,
    profile: Annotated[Path, Option(help="Where a sweep saves its profile.")] = Path(
        "profile.json"
    ),
    admin_url: Annotated[str | None, Option(help="Headrace's, to record replicas.")] = None,
    chat: Annotated[bool, Option("--chat/--completions", help="Which API to call.")] = True,
    ignore_eos: Annotated[bool, Option(help="Ask for exactly the output length.")] = True,
    api_key: Annotated[str, Option(envvar="HEADRACE_API_KEY", help="Sent as a bearer.")] = "",
    timeout: Annotated[str, Option(help="For each request.")] = "10m",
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
    """Send load to a server and judge its answers. Ctrl-C keeps what was measured."""
    from headrace import loading
    from headrace.results import present
    from headrace_core.units import parse_duration
    from loadtest.generator.client import Target
    from loadtest.results import save_run
    from loadtest.workload import Lengths

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    target = Target(base, model, chat, ignore_eos, api_key, parse_duration(timeout))
    objective = w.build_objective(slo_ttft, slo_tpot, slo_e2e, slo_percent)
    lengths, duration_s = Lengths(prompt_tokens, output_tokens, spread), parse_duration(duration)
    if (concurrency or sweep) and (steps or trace):
        raise BadInput("--concurrency and --sweep are closed loops; leave out --steps and --trace")
    w.require_writable(report, records, profile if sweep else None)
    if sweep:
        if report or records:
            raise BadInput("a sweep saves a profile; leave out --report and --records")
        levels = loading.sweep(target, concurrency or 256, duration_s, lengths, objective, seed)
        raise Exit(0 if loading.present_sweep(levels, objective, profile, as_json) else 1)

    if concurrency:
        run = loading.measure(
            target, seed, admin_url, lambda g: g.closed_loop(concurrency, duration_s, lengths)
        )
    else:
        workload = w.build_workload(steps, repeat, trace, lengths, seed, rate_scale, time_scale)
        run = loading.measure(target, seed, admin_url, lambda g: g.open_loop(workload))
    if records:
        save_run(run, records)
    (summary,) = present([run], objective, as_json, report)
    if run.interrupted:
        raise Exit(130)
    judged = slo_ttft or slo_tpot or slo_e2e or slo_percent
    if not summary["slo_met"] if judged else summary["failed"]:
        raise Exit(1)
