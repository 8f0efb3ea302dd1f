"""Tests the annotations of a latency objective."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField, BadInput
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.spec import LatencyObjective
from tests.manifests.builders import LLAMA, annotated, read_text, render_workloads
from tests.testbed.product import manifest


def slo(**values):
    return {f"headrace.dev/slo-{name}": value for name, value in values.items()}


def objective_of(on_metadata, **predictor):
    body = manifest(metadata={"annotations": on_metadata}, **predictor)
    return parse_inference_service(body).scaling.objective


def test_limits_are_spelt_like_the_options_of_load():
    assert objective_of({}) is None
    assert objective_of(slo(ttft="2s")) == LatencyObjective(2, None, 99)
    assert objective_of(slo(ttft="1m30s", tpot="50ms", percent="99.9")) == LatencyObjective(
        90, 0.05, 99.9
    )


def test_the_predictors_annotation_wins():
    objective = objective_of(slo(ttft="2s", tpot="1s"), annotations=slo(ttft="3s"))
    assert (objective.ttft_s, objective.tpot_s) == (3, 1)


def test_only_a_stated_target_is_a_ceiling():
    knative = {"autoscaling.knative.dev/target": "16"}
    assert objective_of(slo(ttft="2s"), scaleTarget=16).target_is_ceiling
    assert objective_of(slo(ttft="2s") | knative).target_is_ceiling
    assert not objective_of(slo(ttft="2s"), containerConcurrency=8).target_is_ceiling
    assert not objective_of(slo(ttft="2s"), scaleMetric="cpu", scaleTarget=80).target_is_ceiling


def test_an_objective_without_room_to_scale_is_warned_of():
    (warning,) = parse_inference_service(annotated(slo(ttft="2s"))).warnings
    assert "maxReplicas is unset" in warning


@pytest.mark.parametrize(
    ("annotation", "fix"),
    [
        ("slo-ttft: fast", "write it like 2s"),
        ("slo-ttft: 0s", "write it like 2s"),
        ("slo-ttft: -2s", "write it like 2s"),
        ("slo-ttft: ''", "write it like 2s"),
        ("slo-tpot: 2d", "write it like 50ms"),
        ("slo-tpot: '50'", "write 50s or 50ms"),
        ("slo-percent: '0.95'", "write it like 95"),
        ("slo-percent: 99%", "write it like 99"),
        ("slo-percent: '101'", "write it like 99"),
        ("slo-percent: nan", "write it like 99"),
        ("slo-percent: '99'", "add headrace.dev/slo-ttft"),
        ("slo-tftt: 2s", "did you mean headrace.dev/slo-ttft"),
    ],
)
def test_a_malformed_objective_is_refused_with_file_line_and_fix(annotation, fix):
    text = LLAMA.replace("spec:", f"  annotations:\n    headrace.dev/{annotation}\nspec:", 1)
    with pytest.raises(BadInput) as refusal:
        read_text(text)
    assert str(refusal.value).startswith("f.yaml:6")
    assert fix in str(refusal.value)


def test_an_edit_of_the_objective_changes_no_pod():
    def pods(body):
        (deployment,), _ = render_workloads(body)
        return deployment["metadata"]["name"], deployment["spec"]["template"]

    objective = slo(ttft="2s", tpot="50ms", percent="95")
    assert pods(manifest()) == pods(annotated(objective)) == pods(manifest(annotations=objective))


@given(st.integers(1, 3_600_000), st.integers(10, 1000))
def test_any_limit_and_percentage_in_range_is_read_exactly(milliseconds, permille):
    objective = objective_of(slo(tpot=f"{milliseconds}ms", percent=str(permille / 10)))
    assert objective.tpot_s == pytest.approx(milliseconds / 1000)
    assert objective.percent == permille / 10


TEXT = st.text() | st.text("0123456789.msh-e% ", max_size=8)


@given(st.sampled_from(["ttft", "tpot", "percent"]), TEXT)
def test_any_text_is_refused_or_gives_a_usable_objective(name, text):
    try:
        objective = objective_of(slo(ttft="2s", tpot="50ms") | slo(**{name: text}))
    except BadField as refusal:
        assert refusal.path[-1] == f"headrace.dev/slo-{name}"
        assert "write " in refusal.problem
    else:
        assert 0 < objective.ttft_s <= 3600 and 0 < objective.tpot_s <= 3600
        assert 1 <= objective.percent <= 100
