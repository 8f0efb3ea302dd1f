"""Reads `autoScaling`, the block that KServe hands to KEDA or to an HPA."""

import re
from typing import Any

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from headrace_core.units import parse_quantity

_AT: FieldPath = ("spec", "predictor", "autoScaling")
# What leaves a query a count of requests: labels, ranges, and sums or means over them.
_WRAPPING = re.compile(
    r"\{[^{}]*\}|\[[^][]*\]|\b(by|without)\s*\([^()]*\)|\bor\s+vector\(0\)"
    r"|\b(sum|avg|max|last)(_over_time)?\b|[\s()]|vllm[:_]num_requests_"
)
_CONCURRENCY = ("running", "running+waiting", "waiting+running")


def concurrency_target(block: Object, warnings: list[str]) -> float | None:
    metrics = block.get("metrics", [])
    if not isinstance(metrics, list):
        raise BadField((*_AT, "metrics"), "must be a list, each item starting with '- '")
    targets = []
    for index, metric in enumerate(metrics):
        kind = next((k for k in ("external", "podmetric") if dig(metric, k)), "resource")
        query = str(dig(metric, kind, "metric", "query") or "")
        if "num_requests_running" in query and _WRAPPING.sub("", query) in _CONCURRENCY:
            targets.append(_target(dig(metric, kind, "target"), (*_AT, "metrics", index, kind)))
        else:
            name = " ".join(query.split()) or dig(metric, kind, "name") or "an unknown metric"
            warnings.append(
                f"autoScaling on {name} is ignored, and the service scales on concurrency: "
                "set scaleTarget, or query vllm:num_requests_running"
            )
    warnings += [
        f"autoScaling.{name} is ignored: it is unknown"
        for name in block
        if name not in ("metrics", "behavior")
    ]
    return min(targets, default=None)  # the one that asks for the most replicas wins


def scale_down_delay_s(block: Object, warnings: list[str]) -> float:
    path = ("behavior", "scaleDown", "stabilizationWindowSeconds")
    seconds = dig(block, *path)
    if block.get("behavior") not in (None, {}, {"scaleDown": {path[-1]: seconds}}):
        warnings.append(f"autoScaling.behavior is ignored, but for scaleDown.{path[-1]}")
    if seconds is not None and not (
        re.fullmatch("[0-9]{1,4}", str(seconds)) and int(seconds) <= 3600
    ):
        raise BadField((*_AT, *path), f"must be a whole number from 0 to 3600, not {seconds!r}")
    return int(seconds or 0)


def _target(target: Any, at: FieldPath) -> float:
    try:
        value = float(parse_quantity(dig(target, "value") or dig(target, "averageValue") or 0))
    except ValueError:
        value = 0
    if value < 0.01:
        raise BadField(
            (*at, "target", "value"), "must be a number above 0: the requests for each replica"
        )
    return int(value) if value == int(value) else value
