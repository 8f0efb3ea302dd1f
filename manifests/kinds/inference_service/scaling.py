"""Reads a manifest's bounds, target and delays. A field wins over an annotation."""

from typing import TypeVar

from headrace_core.errors import BadField
from manifests.kinds.inference_service import keda
from manifests.kinds.inference_service.knative import Annotations
from manifests.kinds.inference_service.schema import InferenceService, Predictor
from manifests.spec import Scaling

DEFAULT_TARGET = 16
CLASS_ANNOTATION = "serving.kserve.io/autoscalerClass"
_Value = TypeVar("_Value")


def read_scaling(manifest: InferenceService, warnings: list[str]) -> Scaling:
    predictor, knative = manifest.spec.predictor, Annotations(manifest)
    low = _either("minReplicas", predictor.min_replicas, knative.replicas("min-scale"), warnings)
    most = _either(
        "maxReplicas",
        predictor.max_replicas or None,
        knative.replicas("max-scale") or None,
        warnings,
    )
    low = 1 if low is None else low
    high = most or max(low, 1)
    if low > high:
        raise BadField(
            ("spec", "predictor", "minReplicas"),
            f"{low} is above maxReplicas ({high}); lower it, or raise maxReplicas to {low} or more",
        )
    metric, target = _aim(predictor, knative, warnings)
    scaler = (manifest.metadata.annotations | predictor.annotations).get(CLASS_ANNOTATION)
    if scaler == "none":
        if high > low:
            warnings.append(
                f"{CLASS_ANNOTATION} is none, so the replicas stay at minReplicas, {low}"
            )
        high = max(low, 1)
    elif not most and (target or predictor.scale_metric or predictor.auto_scaling):
        warnings.append(
            f"maxReplicas is unset, so this never grows past {high}; set it to allow more"
        )
    if scaler not in (None, "none", "hpa", "keda"):
        warnings.append(
            f"{CLASS_ANNOTATION} is ignored: Headrace scales between the manifest's bounds"
        )

    limit = predictor.container_concurrency
    if metric == "concurrency" and limit and (target or DEFAULT_TARGET) > limit:
        if target:
            warnings.append(f"scaleTarget {target:g} is lowered to containerConcurrency, {limit}")
        target = limit
    target = target or DEFAULT_TARGET
    if percent := knative.number("target-utilization-percentage", 100):
        target = target * percent / 100
    delay_s = keda.scale_down_delay_s(predictor.auto_scaling or {}, warnings)
    scaling = Scaling(
        low,
        high,
        "rps" if metric == "rps" else "concurrency",
        target,
        window_s=knative.seconds("window", least_s=6),
        scale_down_delay_s=max(delay_s, knative.seconds("scale-down-delay") or 0),
        last_replica_s=knative.seconds("scale-to-zero-pod-retention-period") or 0,
    )
    knative.text("class")  # it only matters for the metrics that it allows
    warnings += [
        f"{name} is ignored: Headrace sizes the fleet by the load and the time that a start takes"
        for name in knative.left_over()
    ]
    return scaling


def _aim(
    predictor: Predictor, knative: Annotations, warnings: list[str]
) -> tuple[str, float | None]:
    """The metric, and the target if one is given."""
    metric = _either("scaleMetric", predictor.scale_metric, knative.text("metric"), warnings)
    target = _either("scaleTarget", predictor.scale_target, knative.number("target"), warnings)
    if queried := keda.concurrency_target(predictor.auto_scaling or {}, warnings):
        if target:
            warnings.append("scaleTarget is ignored: autoScaling wins, as it does in KServe")
        return "concurrency", queried
    if metric not in (None, "concurrency", "rps"):
        warnings.append(
            f"scaleMetric {metric} says little about an LLM's load; "
            "it and its target are ignored, and the service scales on concurrency"
        )
        return "concurrency", None
    return metric or "concurrency", target


def _either(
    name: str, field: _Value | None, annotation: _Value | None, warnings: list[str]
) -> _Value | None:
    if field is not None and annotation not in (None, field):
        warnings.append(
            f"{name} is {field}, so the {annotation} of Knative's annotation is ignored"
        )
    return annotation if field is None else field
