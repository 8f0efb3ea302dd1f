"""Tests reading services from files, and the errors that name a file and a line."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from manifests.kinds.inference_service.scaffold import scaffold_manifest
from manifests.read import EXAMPLE, read_service_specs
from manifests.spec import Scaling
from tests.manifests.builders import LLAMA, read_one, read_text
from tests.testbed.product import HEADRACE, manifest


def test_a_gpu_manifest_is_read_without_warnings():
    (service,) = read_text(LLAMA)
    assert (service.key, service.served_name) == ("default/llama", "llama")
    assert service.scaling == Scaling(2, 8, "concurrency", 5)
    assert (service.gpus, service.memory_limit_bytes) == (1, 20 << 30)
    assert service.storage_uri == "s3://weights/llama/"
    assert service.warnings == ()


def test_the_bundled_example_has_no_warnings():
    (service,) = read_service_specs([EXAMPLE])
    assert service.storage_uri == "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    assert service.warnings == ()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("minReplicas: 2", "minReplicas: 9", r":7: spec.predictor.minReplicas: 9 is above .*raise"),
        ("maxReplicas", "maxReplica", r":8: .*maxReplica: unknown field; did you mean maxReplicas"),
        ("storageUri", "storageURI", r":13: .*did you mean storageUri"),
        ("predictor:", "predicter:", r":6: spec.predicter: .*did you mean predictor"),
        ("    minReplicas: 2", "    storageUri: x", r":7: .*belongs under spec.predictor.model"),
        ("minReplicas: 2", "minReplicas: two", r":7: .*must be a whole number, not 'two'"),
        ("minReplicas: 2", "minReplicas: true", r":7: .*must be a whole number, not true"),
        ("minReplicas: 2", "minReplicas: 1.5", r":7: .*must be a whole number"),
        ("minReplicas: 2", "minReplicas: -1", r":7: .*at least 0"),
        ("scaleTarget: 5", "scaleTarget: 0", r":9: .*at least 1"),
        ("minReplicas: 2", "maxReplicas: 2", r":8: spec.predictor.maxReplicas: given twice"),
        ("scaleTarget: 5", "scaleMetric: qps", r":9: .*must be 'concurrency', 'rps'"),
        ("20Gi", "20GB", r":17: .*memory: '20GB' is not a quantity"),
        ("nvidia.com/gpu: 1", "gpu: 1", r":16: .*unknown resource"),
        ("gpu: 1", "gpu: 0.5", r":16: .*whole number of GPUs"),
        ("name: llama", "name: Llama_3.1", r":4: metadata.name: .*try llama-3-1"),
        ("s3://", "hdfs://", r":13: .*use s3://"),
        ("s3://", "s3:/", r":13: .*lacks a slash"),
        ("      storageUri: s3://weights/llama/\n", "", r":10: .*storageUri: is missing"),
        ("kind: InferenceService", "kind: InferenceServices", r":2: kind: must be"),
        ("v1beta1", "v1", r":1: apiVersion: must be"),
        ("    maxReplicas", "\tmaxReplicas", r":8: .*spaces, not tabs"),
        ("kind: ", "kind:\xa0", r":3: .*no-break space"),
        ("name: llama", "name: {{ .Values.name }}", r":4: .*template"),
    ],
)
def test_an_error_names_the_file_line_field_and_fix(old, new, message):
    with pytest.raises(BadInput, match="^f.yaml" + message):
        read_text(LLAMA.replace(old, new))


def test_a_duplicate_name_is_refused_with_both_lines():
    with pytest.raises(BadInput, match=r"f.yaml:22: .*also defined at f.yaml:4"):
        read_text(f"{LLAMA}---\n{LLAMA}")


def test_files_without_a_service_are_refused(tmp_path):
    (tmp_path / "empty.yaml").touch()
    (tmp_path / "secret.yaml").write_text("kind: Secret")
    for name, message in [("empty", "is empty"), ("secret", "no Inf"), ("absent", "No such file")]:
        with pytest.raises(BadInput, match=f"{name}.yaml: .*{message}"):
            read_service_specs([tmp_path / f"{name}.yaml"])


@given(
    st.integers(0, len(LLAMA)), st.integers(0, 12), st.text(" \n\t:-[]{}&*!|>'\"#a1.<?", max_size=6)
)
def test_any_damage_gives_services_or_a_clear_error(position, cut, insert):
    try:
        services = read_text(LLAMA[:position] + insert + LLAMA[position + cut :])
    except BadInput as error:
        assert str(error).startswith("f.yaml")
    else:
        assert all(
            service.scaling.min_replicas <= service.scaling.max_replicas for service in services
        )


def test_an_hpa_or_scaled_object_for_the_service_gets_a_warning():
    scaler = {"kind": "ScaledObject", "spec": {"scaleTargetRef": {"name": "demo-predictor"}}}
    assert "ScaledObject at f.json:1 has no effect" in read_one(manifest(), scaler).warnings[0]


@pytest.mark.heavy
@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_a_pipe_works_with_a_command_that_reads_twice(path):
    piped = scaffold_manifest("piped", "s3://b/m", 0, 1, 1, 2).encode("utf-16")
    result = subprocess.run(
        [*HEADRACE, "render", path], input=piped, capture_output=True, check=True
    )
    assert b"name: piped-predictor" in result.stdout
