"""Tests the scaling fields, Knative's annotations and the `autoScaling` block."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField
from manifests.kinds.inference_service.annotations import pod_annotations
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.spec import Scaling
from tests.manifests.builders import annotated
from tests.testbed.product import manifest

FORECAST = "headrace.dev/forecast"


def parse_knative(predictor=None, **values):
    """Parses a manifest with these annotations of Knative's."""
    annotations = {f"autoscaling.knative.dev/{k.replace('_', '-')}": v for k, v in values.items()}
    return parse_inference_service(
        manifest(metadata={"annotations": annotations}, **(predictor or {}))
    )


def parse_keda(query, value="2", kind="external", **block):
    """Parses a manifest whose autoScaling has one Prometheus query."""
    metric = {kind: {"metric": {"query": query}, "target": {"type": "Value", "value": value}}}
    return parse_inference_service(
        manifest(maxReplicas=5, autoScaling={"metrics": [metric], **block})
    )


def test_knative_annotations_work_in_dashed_and_camel_case():
    dashed = parse_knative(
        min_scale="0",
        max_scale=4,
        target="10",
        target_utilization_percentage="50",
        window="2m",
        scale_down_delay="1m30s",
        scale_to_zero_pod_retention_period="0.5h",
    )
    camel = parse_knative(
        minScale=0,
        maxScale="4",
        target=10,
        targetUtilizationPercentage=50,
        metric="Concurrency",
        window="120s",
        scaleDownDelay="90s",
        scaleToZeroPodRetentionPeriod="30m",
    )
    assert dashed == camel
    assert (dashed.scaling, dashed.warnings) == (Scaling(0, 4, "concurrency", 5, 120, 90, 1800), ())
    assert dashed.revision == parse_inference_service(manifest()).revision


def test_a_field_wins_over_an_annotation_with_a_warning():
    service = parse_knative({"minReplicas": 2, "maxReplicas": 3}, min_scale="0", max_scale="3")
    assert service.scaling == Scaling(2, 3)
    assert service.warnings == ("minReplicas is 2, so the 0 of Knative's annotation is ignored",)


@pytest.mark.parametrize("name", ["initial-scale", "panicWindowPercentage", "windw"])
def test_other_knative_annotations_get_a_warning(name):
    (warning,) = parse_knative(**{name: "2"}).warnings
    assert warning.startswith(f"autoscaling.knative.dev/{name} is ignored")


@pytest.mark.parametrize(
    ("name", "value"),
    [("window", "60"), ("window", "1s"), ("scaleDownDelay", "2h"), ("maxScale", "-1")],
)
def test_a_wrong_annotation_is_named_as_it_was_written(name, value):
    with pytest.raises(BadField, match=f"knative.dev/{name}: must be .*not '{value}'"):
        parse_knative(**{name: value})


@given(st.text("0123456789.hms- ", max_size=8))
def test_any_text_is_a_delay_within_bounds_or_is_refused(text):
    with suppress(BadField):
        assert 0 <= parse_knative(scale_down_delay=text).scaling.scale_down_delay_s <= 3600


@given(st.integers(0, 3600))
def test_durations_add_up(seconds):
    text = f"{seconds // 60}m{seconds % 60}s"
    assert parse_knative(scale_down_delay=text).scaling.scale_down_delay_s == seconds


@pytest.mark.parametrize(
    "query",
    [
        "vllm:num_requests_running",
        'sum(vllm:num_requests_running{namespace="a", pod=~"b-.*"}) or vector(0)',
        "avg by (model_name) (avg_over_time(vllm_num_requests_running[1m]))",
        "sum(vllm:num_requests_running) + sum(vllm:num_requests_waiting)",
    ],
)
@pytest.mark.parametrize("kind", ["external", "podmetric"])
def test_a_query_of_running_requests_is_a_concurrency_target(query, kind):
    service = parse_keda(query, "2500m", kind)
    assert (service.scaling, service.warnings) == (Scaling(1, 5, "concurrency", 2.5), ())


@pytest.mark.parametrize(
    "query",
    ["vllm:num_requests_waiting", "vllm:num_requests_running / 4", "rate(http_requests_total[1m])"],
)
def test_the_target_of_any_other_query_is_ignored(query):
    service = parse_keda(query)
    assert service.scaling.target == 16
    assert service.warnings[0].startswith(f"autoScaling on {query} is ignored")


def test_only_the_scale_down_window_of_hpa_behavior_is_used():
    behavior = {"scaleDown": {"stabilizationWindowSeconds": 300}}
    service = parse_keda("vllm:num_requests_running", behavior=behavior)
    assert (service.scaling.scale_down_delay_s, service.warnings) == (300, ())
    service = parse_keda(
        "vllm:num_requests_running", behavior=behavior | {"scaleUp": {"policies": []}}
    )
    assert "behavior is ignored" in service.warnings[0]


def test_a_query_without_a_target_is_refused():
    with pytest.raises(BadField, match=r"metrics\[0\].external.target.value: must be a number"):
        parse_keda("vllm:num_requests_running", value="many")


def test_without_an_autoscaler_the_replicas_are_fixed():
    annotations = {"serving.kserve.io/autoscalerClass": "none"}
    service = parse_inference_service(
        manifest(annotations=annotations, minReplicas=2, maxReplicas=5)
    )
    assert service.scaling == Scaling(2, 2)


@pytest.mark.parametrize(
    ("predictor", "scaling", "warning"),
    [
        ({}, Scaling(1, 1, "concurrency", 16), None),
        ({"minReplicas": 0}, Scaling(0, 1, "concurrency", 16), None),
        ({"minReplicas": 3, "maxReplicas": 0}, Scaling(3, 3, "concurrency", 16), None),
        ({"containerConcurrency": 4}, Scaling(1, 1, "concurrency", 4), None),
        ({"containerConcurrency": 0}, Scaling(1, 1, "concurrency", 16), None),
        ({"scaleTarget": 5}, Scaling(1, 1, "concurrency", 5), "maxReplicas is unset"),
        (
            {"scaleTarget": 9, "containerConcurrency": 4, "maxReplicas": 2},
            Scaling(1, 2, "concurrency", 4),
            "lowered to containerConcurrency",
        ),
        (
            {"scaleTarget": 9, "scaleMetric": "rps", "containerConcurrency": 4, "maxReplicas": 2},
            Scaling(1, 2, "rps", 9),
            None,
        ),
        (
            {"scaleTarget": 80, "scaleMetric": "cpu", "maxReplicas": 3},
            Scaling(1, 3, "concurrency", 16),
            "scaleMetric cpu",
        ),
    ],
)
def test_scaling_defaults(predictor, scaling, warning):
    service = parse_inference_service(manifest(**predictor))
    assert service.scaling == scaling
    if warning:
        (message,) = service.warnings
        assert warning in message
    else:
        assert service.warnings == ()


def test_target_utilization_lowers_the_target():
    percent = {"autoscaling.knative.dev/target-utilization-percentage": "70"}
    assert parse_inference_service(annotated(percent, scaleTarget=10)).scaling.target == 7


def test_the_forecast_can_be_switched_off_without_a_rollout():
    on, off = (parse_inference_service(annotated(a)) for a in ({}, {FORECAST: "false"}))
    assert (on.scaling.forecast, off.scaling.forecast) == (True, False)
    assert on.revision == off.revision
    assert pod_annotations({FORECAST: "false"}) == {}
    with pytest.raises(BadField, match="must be one of true, false"):
        parse_inference_service(annotated({FORECAST: "off"}))
