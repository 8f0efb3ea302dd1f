"""Runs `headrace plan` for several services, and prints the pool that they need."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from headrace.cli.simulated_services import made_up_latencies
from headrace.cli.terminal import err, out, print_table
from headrace_core.text import strip_controls

if TYPE_CHECKING:
    from loadtest.fleet_load import FleetLoad
    from loadtest.pool_planner import PoolPlan, Sizing
    from loadtest.pool_summary import ObjectiveOf
    from loadtest.simulator.simulation import SimulationSetup
    from loadtest.summary import Summary


def plan_pool(
    setups: Sequence["SimulationSetup"],
    draw: "FleetLoad",
    objective_of: "ObjectiveOf",
    replica_limit: int,
    seeds: range,
    margin: float,
    as_json: bool,
) -> bool:
    """Searches for the smallest pool, prints the result, and returns whether there is one."""
    from loadtest.pool_planner import make_pool_plan
    from loadtest.pool_summary import objective_json

    objectives = {s.service.key: objective_of(s.service.scaling.objective) for s in setups}
    with err.status("simulating") as status:

        def show_progress(what: str) -> None:
            status.update(f"trying {what}")

        plan = make_pool_plan(setups, draw, objectives, replica_limit, seeds, margin, show_progress)
    services = [
        vars(service) | {"objective": objective_json(objective)}
        for service, objective in zip(plan.services, objectives.values(), strict=True)
    ]
    if as_json:
        _print_json(plan, services, any(made_up_latencies(setup.profile) for setup in setups))
    elif plan.best:
        _print_answer(plan, plan.best, services, margin)
    else:
        _print_problems(plan, services)
    return plan.best is not None


def _print_json(plan: "PoolPlan", services: list["Summary"], made_up: bool) -> None:
    sizings = {"best": plan.best, "alone": plan.alone, "fixed": plan.fixed}
    document = {
        "gpus": plan.best.gpus if plan.best else None,
        "gpu_seconds": plan.best.gpu_seconds if plan.best else None,
        **{name: sizing._asdict() if sizing else None for name, sizing in sizings.items()},
        "curve": [tried._asdict() for tried in plan.curve],
        "checks": plan.checks._asdict(),
        "latencies_made_up": made_up,
        "services": services,
    }
    print(json.dumps(document, indent=2))


def _print_answer(
    plan: "PoolPlan", best: "Sizing", services: list["Summary"], margin: float
) -> None:
    from loadtest.report.figures import describe_aims, format_percent, service_names

    out.print(
        f"The smallest pool found on which every service meets its objective has {best.gpus:,} "
        f"GPU{'s' if best.gpus > 1 else ''}.\n",
        style="bold green",
    )
    sizings = {
        "One shared pool": best,
        "Each scaling alone": plan.alone,
        "Fixed fleets": plan.fixed,
    }
    print_table(
        ["", "GPUs", "GPU-seconds", "lowest attainment"],
        [
            [title, f"{s.gpus:,}", f"{s.gpu_seconds:,.0f}", format_percent(s.slo_attainment)]
            if s
            else [title, "none found", "-", "-"]
            for title, s in sizings.items()
        ],
    )
    attained = (
        f"On each, a service had to go {format_percent(margin)} of the way from its objective to "
        "its attainment with GPUs to spare."
    )
    notes = [plan.checks.describe(attained if margin else "No margin was asked.")]
    if smaller := next((tried for tried in plan.curve if tried.gpus == best.gpus - 1), None):
        notes.append(f"With one GPU fewer, {smaller.missed_by} falls short.")
    elif best.gpus > 1:
        notes.append("No smaller pool holds every service's minReplicas and the largest replica.")
    out.print(strip_controls(f"\n{' '.join(notes)}\n"))
    rows = [
        [
            name,
            f"{service['requests']:,}",
            format_percent(service["slo_attainment"]) if service["requests"] else "-",
            f"{service['gpu_seconds']:,.0f}",
            str(service["peak_gpus"]),
            str(service["fixed_replicas"] or "-"),
        ]
        for name, service in zip(service_names(services), services, strict=True)
    ]
    print_table(
        ["Service", "Requests", "Attainment", "GPU-seconds", "Peak GPUs", "Fixed replicas"], rows
    )
    out.print(strip_controls("\n".join(["", *describe_aims(services)])))


def _print_problems(plan: "PoolPlan", services: list["Summary"]) -> None:
    from loadtest.pool_summary import objective_in
    from loadtest.report.figures import format_percent, service_names

    missed = sum(not service["slo_met"] for service in services)
    out.print(
        f"No pool meets every objective: even with GPUs to spare, it is missed by {missed} of "
        f"{len(services)} services.\n",
        style="bold red",
    )
    for name, service in zip(service_names(services), services, strict=True):
        if service["problem"]:
            reached, aim = format_percent(service["slo_attainment"]), objective_in(service)
            text = f"{name} reaches {reached}, and the aim is that {aim}: {service['problem']}."
            out.print(strip_controls(text))
    if plan.fixed:
        out.print(f"\nFixed fleets would meet every objective with {plan.fixed.gpus:,} GPUs.")
