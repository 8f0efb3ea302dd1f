"""Formats summaries as text, for both the terminal and the HTML report."""

from collections.abc import Callable, Sequence
from typing import Any

from loadtest.pool_summary import objective_in
from loadtest.results import Objective
from loadtest.summary import Summary
from loadtest.trace_models import some_of

_MAX_FAILURE_ROWS = 10
_MISSES_NAMED = 5
SERVICE_HEADER = (
    "Service",
    "Requests",
    "Attainment",
    "Objective",
    "GPU-seconds",
    "Waited",
    "Gave way",
)


def format_seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 0.9995 else f"{value:.1f} s"


def format_percent(share: float) -> str:
    """Formats a share, rounded down so that a near miss never reads as the objective itself."""
    return f"{int(share * 10_000 + 1e-9) / 100:g}%"


def _p50_and_p99(percentiles: dict[str, float]) -> str:
    return f"{format_seconds(percentiles['p50'])} / {format_seconds(percentiles['p99'])}"


_ROWS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Met the objective", "slo_attainment", format_percent),
    ("Requests", "requests", "{:,}".format),
    ("Failed", "failed", "{:,}".format),
    ("Replica-seconds", "replica_seconds", "{:,.0f}".format),
    ("Peak replicas", "peak_replicas", str),
    ("GPU-seconds", "gpu_seconds", "{:,.0f}".format),
    ("GPU-seconds starting", "starting_gpu_seconds", "{:,.0f}".format),
    ("Peak GPUs", "peak_gpus", str),
    ("GPUs in the pool", "gpus", str),
    ("Overshoot", "overshoot", "{:.1f}x".format),
    ("Time to react", "time_to_react_s", format_seconds),
    ("First token, p50 / p99", "ttft_s", _p50_and_p99),
    ("Per token, p50 / p99", "tpot_s", _p50_and_p99),
    ("End to end, p50 / p99", "e2e_s", _p50_and_p99),
    ("Requests a second", "requests_per_s", "{:,.2f}".format),
    ("Goodput a second", "goodput_per_s", "{:,.2f}".format),
    ("Tokens a second", "output_tokens_per_s", "{:,.0f}".format),
]


def figure_rows(summaries: Sequence[Summary]) -> list[list[str]]:
    """Returns the rows of the results table: each is a title, and then a cell for each run."""
    rows = []
    for title, key, format_value in _ROWS:
        values = [summary.get(key) for summary in summaries]
        # A service without GPUs gets no row of zeros.
        if any(values if "gpu" in key else (value is not None for value in values)):
            rows.append([title, *("-" if v is None else format_value(v) for v in values)])
    causes = dict.fromkeys(cause for summary in summaries for cause in summary["failures"])
    for cause in list(causes)[:_MAX_FAILURE_ROWS]:
        rows.append([cause, *(str(summary["failures"].get(cause, 0)) for summary in summaries)])
    return rows


def verdict(summaries: Sequence[Summary], objective: Objective) -> str:
    """Returns one sentence on whether the objective was met, and by which run most cheaply."""
    passed = [summary for summary in summaries if summary["slo_met"]]
    if len(summaries) == 1:
        share = format_percent(summaries[0]["slo_attainment"])
        return f"Objective {'met' if passed else 'missed'}: {share}; the aim is that {objective}."
    if not passed:
        return f"Objective missed by all: the aim is that {objective}."
    best = min(passed, key=lambda summary: summary.get("replica_seconds", 0))
    return f"Objective met most cheaply by {best['label']}: the aim is that {objective}."


def service_names(services: Sequence[Summary]) -> list[str]:
    """Returns the services' names, with their namespaces unless all are in one."""
    if len({service["namespace"] for service in services}) == 1:
        return [service["name"] for service in services]
    return [f"{service['namespace']}/{service['name']}" for service in services]


def service_rows(services: Sequence[Summary]) -> list[list[str]]:
    """Returns a row for each service of a pool, under `SERVICE_HEADER`."""
    return [
        [
            name,
            f"{service['requests']:,}",
            format_percent(service["slo_attainment"]) if service["requests"] else "-",
            "met" if service["slo_met"] else "missed",
            f"{service['gpu_seconds']:,.0f}",
            f"{service['gpu_wait_s']:,} s",
            f"{service['preempted_replicas']:,}",
        ]
        for name, service in zip(service_names(services), services, strict=True)
    ]


def pool_verdict(summaries: Sequence[Summary]) -> str:
    """Returns one sentence on whether every service met its objective, and in which run."""
    if len(summaries) > 1:
        passed = [summary for summary in summaries if summary["slo_met"]]
        if not passed:
            return "Objectives missed by all: in each run some service misses its own."
        best = min(passed, key=lambda summary: (summary["gpu_seconds"], summary["replica_seconds"]))
        return f"Objectives met most cheaply by {best['label']}: every service meets its own."
    (summary,) = summaries
    services, gpus = summary["services"], summary["gpus"]
    pool = f"on {gpus:,} GPU{'s' if gpus > 1 else ''}" if gpus else "with GPUs to spare"
    names = zip(service_names(services), services, strict=True)
    if missed := [name for name, service in names if not service["slo_met"]]:
        who = some_of(missed, _MISSES_NAMED)
        return f"Objectives missed: by {len(missed)} of {len(services)} services {pool} ({who})."
    return f"Objectives met: every service meets its own {pool}."


def describe_aims(services: Sequence[Summary]) -> list[str]:
    """Returns a sentence for each distinct objective, with the services that have it."""
    names_by_aim: dict[Objective, list[str]] = {}
    for name, service in zip(service_names(services), services, strict=True):
        names_by_aim.setdefault(objective_in(service), []).append(name)
    if len(names_by_aim) == 1:
        return [f"The aim for each service is that {aim}." for aim in names_by_aim]
    return [f"The aim for {some_of(names)} is that {aim}." for aim, names in names_by_aim.items()]


def cautions(summaries: Sequence[Summary]) -> list[str]:
    """Returns a warning for each thing that makes the figures less reliable."""
    texts = {
        "generator_behind": "The generator fell behind, so latencies include its own delay.",
        "interrupted": "The run was interrupted; requests still open then are not counted.",
    }
    return [text for key, text in texts.items() if any(summary[key] for summary in summaries)]
