"""Reads a manifest's bounds and target."""

import math

from manifests.errors import BadField
from manifests.schema import InferenceService
from manifests.service import Scaling

DEFAULT_TARGET = 16
KNATIVE = "autoscaling.knative.dev/"
_TARGET = KNATIVE + "target"
_METRIC = KNATIVE + "metric"
_UTILIZATION = KNATIVE + "target-utilization-percentage"
SCALING_ANNOTATIONS = (_TARGET, _METRIC, _UTILIZATION)


def read_scaling(manifest: InferenceService, warnings: list[str]) -> Scaling:
    predictor = manifest.spec.predictor
    annotations = manifest.metadata.annotations | predictor.annotations
    low = 1 if predictor.min_replicas is None else predictor.min_replicas
    high = predictor.max_replicas or max(low, 1)
    if low > high:
        raise BadField(
            ("spec", "predictor", "minReplicas"),
            f"{low} is above maxReplicas ({high}); lower it, or raise maxReplicas to {low} or more",
        )

    metric = predictor.scale_metric or annotations.get(_METRIC, "concurrency")
    target = predictor.scale_target or _number(annotations, _TARGET, math.inf)
    if not predictor.max_replicas and (target or predictor.scale_metric):
        warnings.append(
            f"maxReplicas is unset, so this never grows past {high}; set it to allow more"
        )
    if metric not in ("concurrency", "rps"):
        warnings.append(
            f"scaleMetric {metric} says little about an LLM's load; "
            "it and its target are ignored, and the service scales on concurrency"
        )
        metric, target = "concurrency", None

    limit = predictor.container_concurrency
    if metric == "concurrency" and limit and (target or DEFAULT_TARGET) > limit:
        if target:
            warnings.append(f"scaleTarget {target:g} is lowered to containerConcurrency, {limit}")
        target = limit
    target = target or DEFAULT_TARGET
    if percent := _number(annotations, _UTILIZATION, 100):
        target = target * percent / 100
    return Scaling(low, high, "rps" if metric == "rps" else "concurrency", target)


def _number(annotations: dict[str, str], name: str, most: float) -> float | None:
    if name not in annotations:
        return None
    try:
        value = float(annotations[name])
    except ValueError:
        value = math.nan
    if not (0.01 <= value <= most and math.isfinite(value)):
        bound = f" and at most {most:g}" if math.isfinite(most) else ""
        raise BadField(
            ("metadata", "annotations", name),
            f"must be a number above 0{bound}, not {annotations[name]!r}",
        )
    return int(value) if value.is_integer() else value
