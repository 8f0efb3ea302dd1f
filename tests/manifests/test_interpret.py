import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField
from headrace_core.units import parse_quantity
from manifests.kinds.inference_service.interpret import parse_service
from manifests.parse.flags import flag_value, split_flags
from manifests.parse.uri import FolderUri, HubUri, S3Uri, parse_uri
from manifests.spec import Scaling
from tests.testbed.product import manifest


def annotated(annotations, **predictor):
    return manifest(metadata={"annotations": annotations}, **predictor)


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
    service = parse_service(manifest(**predictor))
    assert service.scaling == scaling
    assert [warning in text for text in service.warnings] == [True] * bool(warning)


def test_knative_s_utilization_can_be_had_back():
    percent = {"autoscaling.knative.dev/target-utilization-percentage": "70"}
    assert parse_service(annotated(percent, scaleTarget=10)).scaling.target == 7


def test_kserve_s_own_flags_are_taken_and_the_rest_pass_through():
    args = ["--model_name=chat", "--backend", "huggingface", "--max_length=9", "--seed", "-1"]
    service = parse_service(manifest(model={"args": [*args, "--port=1"]}))
    assert (service.served_name, service.engine) == ("chat", "transformers")
    assert service.engine_args == ("--max-model-len", "9", "--seed", "-1")
    assert service.warnings[0].startswith("--port is ignored")


def test_model_id_names_the_weights():
    args = ["--model_id=org/model", "--model_revision=v2"]
    assert parse_service(manifest(uri="", model={"args": args})).storage_uri == "hf://org/model:v2"


def test_a_misspelt_annotation_of_ours_is_refused():
    with pytest.raises(BadField, match=r"did you mean headrace\.dev/engine"):
        parse_service(annotated({"headrace.dev/engin": "vllm"}))


def test_only_what_replicas_depend_on_makes_a_revision():
    def revision(**changes):
        return parse_service(manifest(**changes)).revision

    assert revision(minReplicas=0, maxReplicas=9, scaleTarget=3) == revision()
    waits = {"headrace.dev/node-wait-seconds": "5"}
    assert revision(canaryTrafficPercent=10, annotations=waits) == revision()
    changes = [{}, {"uri": "s3://b/2"}, {"model": {"args": ["--x"]}}, {"containerConcurrency": 2}]
    changes.append({"model": {"env": [{"name": "A", "value": "1"}]}})
    changes += [{"model": {"image": "mine:2"}}, {"model": {"runtimeVersion": "2"}}]
    assert len({revision(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("text", "uri"),
    [
        ("s3://b/m/", S3Uri("b", "m")),
        ("S3://b", S3Uri("b", "")),
        ("s3://b/a b#c?d", S3Uri("b", "a b#c?d")),
        ("hf://org/model", HubUri("org/model", "main")),
        ("hf://org/model:refs/pr/1", HubUri("org/model", "refs/pr/1")),
        ("file:///my%20models/a", FolderUri("/my models/a")),
        ("models/a", FolderUri("models/a")),
    ],
)
def test_addresses(text, uri):
    assert parse_uri(text) == uri


def test_quantities():
    amounts = [parse_quantity(text) for text in ("1Ki", "1k", "1.5Gi", "1e3", 2, "2000m")]
    assert amounts == [1024, 1000, 3 << 29, 1000, 2, 2]


@given(st.lists(st.text("-=_a1 ", max_size=6)))
def test_splitting_flags_loses_nothing(args):
    assert [item for flag in split_flags(args) for item in flag.written] == args


def test_the_last_value_of_a_flag_wins_in_any_spelling():
    assert flag_value(["--max_len=1", "--other", "--max-len", "2"], "max-len") == "2"
    assert flag_value(["--other"], "other") == ""
    assert flag_value(["--other"], "max-len") is None
