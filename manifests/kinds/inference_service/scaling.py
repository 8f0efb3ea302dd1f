"""Reads an InferenceService's replica bounds, scale target and scale-down delays.

They have three sources: the predictor's fields, Knative's annotations, and the `autoScaling` block
that KServe hands to KEDA or an HPA. A field wins over an annotation, and `autoScaling` over both.
"""

import math
import re
from contextlib import suppress
from typing import Any, Literal, TypeVar

from headrace_core.errors import BadField, BadInput, FieldPath
from headrace_core.kube.objects import Object, dig
from headrace_core.units import parse_duration, parse_quantity
from manifests.kinds.inference_service.objective import read_objective
from manifests.kinds.inference_service.schema import MAX_REPLICAS, PREDICTOR_PATH, Predictor
from manifests.parse.metadata import FORECAST_ANNOTATION, RESERVED_SLOTS_ANNOTATION
from manifests.parse.schema import Metadata
from manifests.spec import Scaling

AUTOSCALER_CLASS_ANNOTATION = "serving.kserve.io/autoscalerClass"
KNATIVE_PREFIX = "autoscaling.knative.dev/"

_MAX_DURATION_S = 3600  # Knative's limit, and the HPA's
_MIN_NUMBER = 0.01  # for a target or a percentage
_AUTO_SCALING_PATH: FieldPath = (*PREDICTOR_PATH, "autoScaling")
# The parts of a PromQL query that leave it a count of requests: labels, ranges, sums and means.
# Once they are removed, a query of concurrency is one of `_CONCURRENCY_QUERIES`.
_PROMQL_DECORATION = re.compile(
    r"\{[^{}]*\}|\[[^][]*\]|\b(by|without)\s*\([^()]*\)|\bor\s+vector\(0\)"
    r"|\b(sum|avg|max|last)(_over_time)?\b|[\s()]|vllm[:_]num_requests_"
)
_CONCURRENCY_QUERIES = ("running", "running+waiting", "waiting+running")

_Value = TypeVar("_Value")


def read_scaling(metadata: Metadata, predictor: Predictor, warnings: list[str]) -> Scaling:
    """Returns how a service is scaled, with the defaults filled in. Raises `BadField`."""
    knative = _KnativeAnnotations(metadata, predictor)
    min_replicas, stated_max = _read_bounds(predictor, knative, warnings)
    max_replicas = stated_max or max(min_replicas, 1)
    metric, stated_target = _read_metric_and_target(predictor, knative, warnings)
    objective = read_objective(metadata, predictor, target_is_stated=bool(stated_target))
    means_to_scale = stated_target or objective or predictor.scale_metric or predictor.auto_scaling

    annotations = metadata.annotations | predictor.annotations
    scaler_class = annotations.get(AUTOSCALER_CLASS_ANNOTATION)
    if scaler_class == "none":
        if max_replicas > min_replicas:
            warnings.append(
                f"{AUTOSCALER_CLASS_ANNOTATION} is none, "
                f"so the replicas stay at minReplicas, {min_replicas}"
            )
        max_replicas = max(min_replicas, 1)
    elif not stated_max and means_to_scale:
        warnings.append(
            f"maxReplicas is unset, so this never grows past {max_replicas}; set it to allow more"
        )
    if scaler_class not in (None, "none", "hpa", "keda"):
        warnings.append(
            f"{AUTOSCALER_CLASS_ANNOTATION} is ignored: "
            "Headrace scales between the manifest's bounds"
        )

    target = stated_target or Scaling.target
    limit, limit_name = _read_concurrency_limit(metadata, predictor)
    if metric == "concurrency" and limit and target > limit:
        if stated_target:
            warnings.append(f"scaleTarget {target:g} is lowered to {limit_name}, {limit}")
        target = limit
    if percent := knative.pop_number("target-utilization-percentage", maximum=100):
        target = target * percent / 100

    hpa_delay_s = _read_stabilization_window_s(predictor.auto_scaling or {}, warnings)
    scaling = Scaling(
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        metric=metric,
        target=target,
        window_s=knative.pop_seconds("window", min_s=6),
        scale_down_delay_s=max(hpa_delay_s, knative.pop_seconds("scale-down-delay") or 0),
        scale_to_zero_delay_s=knative.pop_seconds("scale-to-zero-pod-retention-period") or 0,
        forecast=annotations.get(FORECAST_ANNOTATION) != "false",
        objective=objective,
    )
    knative.pop_text("class")  # it only decides which metrics Knative allows, so it gets no warning
    warnings += [
        f"{name} is ignored: Headrace sizes the fleet by the load and the time that a start takes"
        for name in knative.unread_names()
    ]
    return scaling


def _read_concurrency_limit(metadata: Metadata, predictor: Predictor) -> tuple[int | None, str]:
    """Returns how many requests of any priority a replica takes, and what to call that."""
    limit, name = predictor.container_concurrency, RESERVED_SLOTS_ANNOTATION
    reserved = int((metadata.annotations | predictor.annotations).get(name, 0))
    if not limit or not reserved:
        return limit, "containerConcurrency"
    if reserved >= limit:
        parent = PREDICTOR_PATH if name in predictor.annotations else ("metadata",)
        problem = f"must be less than containerConcurrency, {limit}, or only high priorities run"
        raise BadField((*parent, "annotations", name), problem)
    return limit - reserved, f"containerConcurrency less {name}"


class _KnativeAnnotations:
    """Holds a manifest's `autoscaling.knative.dev/` annotations, in dashed or camel case.

    Reading one removes it, so that those left at the end are the ones to warn of.
    """

    def __init__(self, metadata: Metadata, predictor: Predictor) -> None:
        self._unread: dict[str, tuple[FieldPath, str]] = {}
        for parent, part in ((("metadata",), metadata), (PREDICTOR_PATH, predictor)):
            for name, value in part.annotations.items():
                if name.startswith(KNATIVE_PREFIX):
                    dashed = re.sub("(?<=[a-z])(?=[A-Z])", "-", name.removeprefix(KNATIVE_PREFIX))
                    self._unread[dashed.lower()] = (*parent, "annotations", name), value.strip()

    def pop_text(self, name: str) -> str | None:
        if name not in self._unread:
            return None
        _, text = self._unread.pop(name)
        return text.lower()

    def pop_number(self, name: str, maximum: float = math.inf) -> float | None:
        if name not in self._unread:
            return None
        path, text = self._unread.pop(name)
        with suppress(ValueError):
            value = float(text)
            if math.isfinite(value) and _MIN_NUMBER <= value <= maximum:
                return int(value) if value.is_integer() else value
        bound = f" and at most {maximum:g}" if math.isfinite(maximum) else ""
        raise BadField(path, f"must be a number above 0{bound}, not {text!r}")

    def pop_replicas(self, name: str) -> int | None:
        if name not in self._unread:
            return None
        path, text = self._unread.pop(name)
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) > MAX_REPLICAS:
            raise BadField(path, f"must be a whole number from 0 to {MAX_REPLICAS:,}, not {text!r}")
        return int(text)

    def pop_seconds(self, name: str, min_s: int = 0) -> float | None:
        if name not in self._unread:
            return None
        path, text = self._unread.pop(name)
        with suppress(BadInput):
            duration_s = parse_duration(text, require_unit=True)
            if min_s <= duration_s <= _MAX_DURATION_S:
                return duration_s
        raise BadField(path, f"must be from {min_s}s to 1h, like 90s or 1m30s, not {text!r}")

    def unread_names(self) -> list[str]:
        """Returns the full names, as they were written, of the annotations that are left."""
        return [str(path[-1]) for path, _ in self._unread.values()]


def _read_bounds(
    predictor: Predictor, knative: _KnativeAnnotations, warnings: list[str]
) -> tuple[int, int | None]:
    """Returns the minimum of replicas, and the maximum if one is stated. A maximum of 0 is none."""
    min_replicas = _field_or_annotation(
        "minReplicas", predictor.min_replicas, knative.pop_replicas("min-scale"), warnings
    )
    max_replicas = _field_or_annotation(
        "maxReplicas",
        predictor.max_replicas or None,
        knative.pop_replicas("max-scale") or None,
        warnings,
    )
    if min_replicas is None:
        min_replicas = Scaling.min_replicas
    if max_replicas and min_replicas > max_replicas:
        raise BadField(
            (*PREDICTOR_PATH, "minReplicas"),
            f"{min_replicas} is above maxReplicas ({max_replicas}); "
            f"lower it, or raise maxReplicas to {min_replicas} or more",
        )
    return min_replicas, max_replicas


def _read_metric_and_target(
    predictor: Predictor, knative: _KnativeAnnotations, warnings: list[str]
) -> tuple[Literal["concurrency", "rps"], float | None]:
    """Returns the metric to scale on, and its target if one is stated."""
    metric = _field_or_annotation(
        "scaleMetric", predictor.scale_metric, knative.pop_text("metric"), warnings
    )
    target = _field_or_annotation(
        "scaleTarget", predictor.scale_target, knative.pop_number("target"), warnings
    )
    if query_target := _read_auto_scaling_target(predictor.auto_scaling or {}, warnings):
        if target:
            warnings.append("scaleTarget is ignored: autoScaling wins, as it does in KServe")
        return "concurrency", query_target
    if metric == "rps":
        return "rps", target
    if metric not in (None, "concurrency"):
        warnings.append(
            f"scaleMetric {metric} says little about an LLM's load; "
            "it and its target are ignored, and the service scales on concurrency"
        )
        return "concurrency", None
    return "concurrency", target


def _field_or_annotation(
    name: str, field: _Value | None, annotation: _Value | None, warnings: list[str]
) -> _Value | None:
    """Returns the field if it is set, and warns if Knative's annotation disagrees with it."""
    if field is None:
        return annotation
    if annotation not in (None, field):
        warnings.append(
            f"{name} is {field}, so the {annotation} of Knative's annotation is ignored"
        )
    return field


def _read_auto_scaling_target(auto_scaling: Object, warnings: list[str]) -> float | None:
    """Returns the target of those `autoScaling.metrics` that query vLLM's running requests."""
    metrics = auto_scaling.get("metrics", [])
    if not isinstance(metrics, list):
        problem = "must be a list, each item starting with '- '"
        raise BadField((*_AUTO_SCALING_PATH, "metrics"), problem)
    targets = []
    for index, metric in enumerate(metrics):
        source = next((name for name in ("external", "podmetric") if dig(metric, name)), "resource")
        query = str(dig(metric, source, "metric", "query") or "")
        if _is_concurrency_query(query):
            path = (*_AUTO_SCALING_PATH, "metrics", index, source, "target")
            targets.append(_parse_metric_target(dig(metric, source, "target"), path))
        else:
            name = " ".join(query.split()) or dig(metric, source, "name") or "an unknown metric"
            warnings.append(
                f"autoScaling on {name} is ignored, and the service scales on concurrency: "
                "set scaleTarget, or query vllm:num_requests_running"
            )
    warnings += [
        f"autoScaling.{name} is ignored: it is unknown"
        for name in auto_scaling
        if name not in ("metrics", "behavior")
    ]
    return min(targets, default=None)  # as in the HPA, what asks for the most replicas wins


def _is_concurrency_query(query: str) -> bool:
    if "num_requests_running" not in query:
        return False
    return _PROMQL_DECORATION.sub("", query) in _CONCURRENCY_QUERIES


def _parse_metric_target(target: Any, path: FieldPath) -> float:
    with suppress(ValueError):
        value = float(parse_quantity(dig(target, "value") or dig(target, "averageValue") or 0))
        if value >= _MIN_NUMBER:
            return int(value) if value.is_integer() else value
    raise BadField((*path, "value"), "must be a number above 0: the requests for each replica")


def _read_stabilization_window_s(auto_scaling: Object, warnings: list[str]) -> float:
    """Returns the HPA's scale-down stabilization window, the only used part of `behavior`."""
    field = "stabilizationWindowSeconds"
    window_s = dig(auto_scaling, "behavior", "scaleDown", field)
    if auto_scaling.get("behavior") not in (None, {}, {"scaleDown": {field: window_s}}):
        warnings.append(f"autoScaling.behavior is ignored, but for scaleDown.{field}")
    if window_s is None:
        return 0
    if not re.fullmatch("[0-9]{1,4}", str(window_s)) or int(window_s) > _MAX_DURATION_S:
        raise BadField(
            (*_AUTO_SCALING_PATH, "behavior", "scaleDown", field),
            f"must be a whole number from 0 to {_MAX_DURATION_S}, not {window_s!r}",
        )
    return int(window_s)
