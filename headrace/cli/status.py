"""Defines `headrace status`, which shows each service's replicas and load."""

import json
import math
from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text
from typer import Typer

from headrace.cli.connect import ADMIN_PORT, http_client, json_or_none, server_url
from headrace.cli.options import AdminUrl, Context, Json, examples
from headrace.cli.terminal import out
from headrace_core.errors import HeadraceError
from headrace_core.text import strip_controls
from manifests.names import AUTOSCALER

app = Typer()
_COUNTS = ("ready", "starting", "draining", "desired", "running", "queued")
_SHOW_PREEMPTION_FOR_S = 600
_START_PARTS = {
    "waiting_s": "waiting",
    "image_s": "image",
    "pull_s": "pull",
    "load_s": "load",
    "warm_up_s": "warm-up",
}
_STARTING_PHASES = ("pending", "pulling", "loading")


@app.command(
    rich_help_panel="Services",
    epilog=examples("headrace status", "headrace status --context production --json"),
)
def status(url: AdminUrl = None, context: Context = None, as_json: Json = False) -> None:
    """Show each service's replicas and load, and why it has that many."""
    with server_url(url, context, AUTOSCALER, ADMIN_PORT) as url, http_client(url) as http:
        response = http.get("/status")
    if response.status_code == 503:
        raise HeadraceError(f"the autoscaler at {url} is still starting")
    services = json_or_none(response)
    if not isinstance(services, list):
        raise HeadraceError(f"{url} is not Headrace's admin port, which is {ADMIN_PORT} by default")
    if as_json:
        print(json.dumps(services, indent=2))
    else:
        _print_services(services)


def _describe_objective(objective: dict[str, Any]) -> str:
    from manifests.spec import LatencyObjective

    stated = LatencyObjective(objective["ttft_s"], objective["tpot_s"], objective["percent"])
    capacity, attainment = objective["capacity"], objective["attainment"]
    parts = [f"the objective is that {stated}"]
    if capacity is None:
        parts.append("the capacity is not learnt yet")
    else:
        parts.append(f"the capacity learnt is {capacity:g} requests at once on each replica")
    if canary_capacity := objective.get("canary_capacity"):
        parts.append(f"the canary's capacity is {canary_capacity:g}")
    if attainment is not None:
        # Rounded down, so that a near miss does not read as met.
        parts.append(f"recent attainment is {math.floor(attainment * 10_000) / 100:g}%")
    return "; ".join(parts)


def _describe_start(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {times[key]:g} s" for key, name in _START_PARTS.items())


def _describe_starts(service: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each start in progress or else the last, and for a prefetch."""
    starting = [r for r in service.get("replicas", []) if r["phase"] in _STARTING_PHASES]
    for replica in starting:
        if times := replica.get("start_times"):
            yield f"{replica['id']} is {replica['phase']}: {_describe_start(times)}"
        if cause := replica.get("pull_wait"):
            yield f"{replica['id']} has waited {replica['pull_wait_s']:g} s for its store: {cause}"
    if prefetch := service.get("prefetch"):
        nodes = prefetch["nodes"]
        line = f"the weights are prefetched on {len(nodes)} of {prefetch['wanted']} node(s)"
        yield "; ".join(filter(None, (line, ", ".join(nodes), prefetch["problem"])))
    if not starting and (times := service.get("last_start")):
        yield f"the last start took {sum(times.values()):.1f} s: {_describe_start(times)}"


def _print_services(services: list[dict[str, Any]]) -> None:
    counts = {count.upper(): count for count in _COUNTS}
    if any(service.get("gpus") or service.get("waiting_for_gpus") for service in services):
        counts |= {"GPUS": "gpus", "LACKING": "waiting_for_gpus"}
    table = Table("SERVICE", *counts, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for service in services:
        name = f"{service['namespace']}/{service['name']}".removeprefix("default/")
        table.add_row(Text(name), *(str(service[count]) for count in counts.values()))
    out.print(table, "")
    for service in services:
        out.print(strip_controls(f"{service['name']}: {service['reason']}"))
        if objective := service.get("objective"):
            for line in filter(None, (_describe_objective(objective), objective["unreachable"])):
                out.print(strip_controls(f"{service['name']}: {line}"))
        for line in _describe_starts(service):
            out.print(strip_controls(f"{service['name']}: {line}"))
        if wait := service.get("gpu_wait"):
            out.print(
                strip_controls(f"{service['name']}: for {wait['seconds']} s, {wait['reason']}")
            )
        if (last := service.get("gave_way")) and last["seconds_ago"] < _SHOW_PREEMPTION_FOR_S:
            out.print(
                strip_controls(f"{service['name']}: {last['seconds_ago']} s ago, {last['reason']}")
            )
        shares = service.get("traffic", [])
        if len(shares) > 1:
            split = ", ".join(f"{share['percent']}% to {share['revision']}" for share in shares)
            out.print(strip_controls(f"{service['name']}: {split}"))
