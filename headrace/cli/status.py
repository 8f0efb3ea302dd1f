"""Defines `headrace status`, which shows each service's health, replicas and load."""

import asyncio
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.text import Text
from typer import Option, Typer

from headrace.cli.connect import ADMIN_PORT, NoPortForward, http_client, json_or_none, server_url
from headrace.cli.options import (
    AdminUrl,
    AllNamespaces,
    Context,
    Filter,
    Json,
    Services,
    examples,
)
from headrace.cli.selection import Selection, describe_none, has_words, split_key
from headrace.cli.terminal import out, print_columns, print_warning
from headrace_core.errors import HeadraceError
from headrace_core.text import strip_controls
from manifests.names import AUTOSCALER

if TYPE_CHECKING:
    import httpx

app = Typer()
_Status = dict[str, Any]
_SortKey = Literal["namespace", "name", "health", "ready", "desired", "running", "queued", "gpus"]
_COUNTS = ("ready", "starting", "draining", "desired", "running", "queued")
_GATEWAYS_SILENT = (
    "No gateway answers the autoscaler: no load and no errors are known, "
    "so services may be worse than they look"
)
_HEALTH_STYLES = {  # the worst first
    "failing": "bold red",
    "degraded": "yellow",
    "starting": "",
    "serving": "green",
    "asleep": "dim",
    "stopped": "dim",
}


@app.command(
    rich_help_panel="Services",
    epilog=examples(
        "headrace status --sort health",
        "headrace status search/chat",
        "headrace status --context production --filter failing --json",
    ),
)
def status(
    service: Services = "",
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Only this one. Default: all.")
    ] = None,
    all_namespaces: AllNamespaces = False,
    words: Filter = None,
    sort: Annotated[
        _SortKey | None, Option(help="The worst or the most first. Default: namespace.")
    ] = None,
    url: AdminUrl = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Show each service's health, replicas and load, and why it has that many."""
    selection, words = Selection.parse(service, namespace, all_namespaces), words or []
    try:
        with server_url(url, context, AUTOSCALER, ADMIN_PORT) as url, http_client(url) as http:
            services, refused = read_statuses(http), _read_if_served(http, "/refused") or []
            overview = _read_if_served(http, "/overview") or {}
    except NoPortForward:
        from headrace.cli.namespace_status import read_namespace_statuses

        services = asyncio.run(read_namespace_statuses(context, selection.namespace))
        refused, overview = [], {}
    known = [*map(key_of, services), *filter(None, (edit["service"] for edit in refused))]
    chosen = set(selection.choose(known))
    services = [s for s in services if key_of(s) in chosen and _matches(s, words)]
    # A file whose services are not known may hold an edit of any.
    refused = [
        edit
        for edit in refused
        if edit["service"] in {"", *chosen} and has_words(words, _describe_refused(edit))
    ]
    if sort or not as_json:  # the JSON has always had the oldest first
        services.sort(key=lambda each: (_rank(each, sort), split_key(key_of(each))))
    fleet_problems = [_GATEWAYS_SILENT] if overview.get("gateways_are_silent") else []
    fleet_problems += map(_describe_refused, refused)
    if as_json:
        print(json.dumps(services, indent=2))
        for problem in fleet_problems:
            print_warning(problem)
        return
    if services:
        _print_services(services)
    elif not refused:
        print_warning(describe_none("service", selection.namespace, words))
    _print_problems(services, fleet_problems)


def read_statuses(http: "httpx.Client") -> list[_Status]:
    """Returns every service's entry of an admin port's /status."""
    response, url = http.get("/status"), str(http.base_url).rstrip("/")
    if response.status_code == 503:
        raise HeadraceError(f"the autoscaler at {url} is still starting")
    services = json_or_none(response)
    if not isinstance(services, list):
        raise HeadraceError(f"{url} is not Headrace's admin port, which is {ADMIN_PORT} by default")
    return services


def key_of(service: _Status) -> str:
    return f"{service['namespace']}/{service['name']}"


def _read_if_served(http: "httpx.Client", path: str) -> Any:
    """Returns the JSON of a route, or None from an older autoscaler that lacks it."""
    response = http.get(path)
    return None if response.status_code == 404 else response.raise_for_status().json()


def _health_of(service: _Status) -> dict[str, Any]:
    return service.get("health") or {"state": "unknown", "conditions": []}


def _matches(service: _Status, words: Sequence[str]) -> bool:
    health = _health_of(service)
    problems = (f"{each['title']}: {each['message']}" for each in health["conditions"])
    return has_words(words, key_of(service), service["served_name"], health["state"], *problems)


def _rank(service: _Status, sort: _SortKey | None) -> int | str:
    if sort in (None, "namespace", "name"):
        return str(service[sort or "namespace"])
    if sort == "health":
        states, state = list(_HEALTH_STYLES), _health_of(service)["state"]
        return states.index(state) if state in states else len(states)
    return -int(service.get(str(sort)) or 0)


def _print_services(services: Sequence[_Status]) -> None:
    from headrace.cli.status_lines import describe_service

    counts = {count.upper(): count for count in _COUNTS}
    if any(service.get("gpus") or service.get("waiting_for_gpus") for service in services):
        counts |= {"GPUS": "gpus", "LACKING": "waiting_for_gpus"}
    rows = []
    for service in services:
        state = _health_of(service)["state"]
        health = Text(strip_controls(state), style=_HEALTH_STYLES.get(state, ""))
        figures = ("-" if service[c] is None else str(service[c]) for c in counts.values())
        rows.append([service["namespace"], service["name"], health, *figures])
    print_columns(["NAMESPACE", "SERVICE", "HEALTH", *counts], rows)
    out.print()
    for service in services:
        for line in describe_service(service):
            out.print(strip_controls(f"{key_of(service)}: {line}"))


def _print_problems(services: Sequence[_Status], fleet_problems: Sequence[str]) -> None:
    """Prints what is wrong, the worst first. It comes last, so that it does not scroll away."""
    lines = [
        (f"{key_of(service)}: {each['title']}: {each['message']}", each["severity"] == "critical")
        for service in sorted(services, key=lambda service: _rank(service, "health"))
        for each in _health_of(service)["conditions"]
    ]
    lines += [(problem, problem == _GATEWAYS_SILENT) for problem in fleet_problems]
    if lines:
        out.print("\nNeeds attention:" if services else "Needs attention:", style="bold")
    for line, is_critical in lines:
        out.print(strip_controls(line), style="red" if is_critical else "yellow")


def _describe_refused(edit: dict[str, Any]) -> str:
    place = f"{edit['file']}:{edit['line']}" if edit["line"] else edit["file"]
    parts = (edit["service"], "A manifest is not applied", place, edit["cause"])
    return ": ".join(filter(None, parts))
