import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from manifests.parse.documents import parse_documents
from manifests.read import EXAMPLE, read_services, services_in
from manifests.spec import Scaling

LLAMA = """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llama
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    scaleTarget: 5  # per replica
    model:
      modelFormat:
        name: pytorch
      storageUri: s3://weights/llama/
      resources:
        limits:
          nvidia.com/gpu: 1
          memory: 20Gi
"""


def read(data):
    return services_in(
        parse_documents(data if isinstance(data, bytes) else data.encode(), "f.yaml")
    )


def test_a_gpu_manifest_is_read_whole_and_without_warnings():
    (service,) = read(LLAMA)
    assert (service.key, service.served_name) == ("default/llama", "llama")
    assert service.scaling == Scaling(2, 8, "concurrency", 5)
    assert (service.gpus, service.memory_limit_bytes) == (1, 20 << 30)
    assert service.storage_uri == "s3://weights/llama/"
    assert service.warnings == ()


def test_the_bundled_example_is_clean():
    (service,) = read_services([EXAMPLE])
    assert service.storage_uri == "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    assert service.warnings == ()


OBJECT = yaml.safe_load(LLAMA)
VARIATIONS = {
    "crlf": LLAMA.replace("\n", "\r\n"),
    "bom": "\ufeff" + LLAMA,
    "utf-16": LLAMA.encode("utf-16"),
    "utf-16 without a mark": LLAMA.encode("utf-16-be"),
    "utf-32": LLAMA.encode("utf-32"),
    "joined files": f"\ufeff---\n\ufeff{LLAMA}",
    "comments in a code page": f"# café\n{LLAMA}".replace("per replica", "réplica").encode(
        "cp1252"
    ),
    "json": json.dumps(OBJECT),
    "json with tabs": json.dumps(OBJECT, indent="\t"),
    "quoted numbers": LLAMA.replace(": 2", ': "2"', 1).replace(": 8", ": '8'"),
    "trailing tabs": LLAMA.replace("\n", "\t\n"),
    "empty documents": f"---\n# nothing\n---\n{LLAMA}---\n",
    "other kinds": f"kind: Namespace\nmetadata: {{name: a}}\n---\n{LLAMA}",
    "a list": json.dumps({"kind": "List", "items": [OBJECT]}),
    "empty fields": LLAMA + "      args:\n      env:\n",
    "an export": LLAMA.replace("  name: llama", "  name: llama\n  uid: x") + "status: {url: x}\n",
    "a merge": LLAMA.replace("    minReplicas: 2", "    <<: {minReplicas: 2, maxReplicas: 1}"),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_ordinary_variations_read_like_the_clean_file(variation):
    assert read(VARIATIONS[variation]) == read(LLAMA)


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
        ("s3://", "gs://", r":13: .*use s3://"),
        ("s3://", "s3:/", r":13: .*lacks a slash"),
        ("      storageUri: s3://weights/llama/\n", "", r":10: .*storageUri: is missing"),
        ("kind: InferenceService", "kind: InferenceServices", r":2: kind: must be"),
        ("v1beta1", "v1", r":1: apiVersion: must be"),
        ("    maxReplicas", "\tmaxReplicas", r":8: .*spaces, not tabs"),
        ("kind: ", "kind:\xa0", r":3: .*no-break space"),
        ("name: llama", "name: {{ .Values.name }}", r":4: .*template"),
    ],
)
def test_a_fault_is_named_by_file_line_field_and_fix(old, new, message):
    with pytest.raises(BadInput, match="^f.yaml" + message):
        read(LLAMA.replace(old, new))


def test_lines_count_from_the_top_of_the_file_and_names_are_unique():
    with pytest.raises(BadInput, match=r"f.yaml:22: .*also defined at f.yaml:4"):
        read(f"{LLAMA}---\n{LLAMA}")


def test_text_is_kept_as_written():
    env = "[{name: A, value: no}, {name: B, value: 1.10}, {name: C, value: 2026-01-01}]"
    (service,) = read(f"{LLAMA}      env: {env}\n      args: [--max-model-len, 4096]\n")
    assert service.env == {"A": "no", "B": "1.10", "C": "2026-01-01"}
    assert service.engine_args == ("--max-model-len", "4096")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (1 << 20) + "\n", "limit of 1 MiB"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("a: &a [*a]", "nested deeper"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            "expands to more than",
        ),
        (b"name: caf\xe9", "not UTF-8"),
        ("just words", "not a manifest"),
    ],
    ids=range(6),
)
def test_input_past_a_limit_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_files_without_a_service_are_refused(tmp_path):
    (tmp_path / "empty.yaml").touch()
    (tmp_path / "secret.yaml").write_text("kind: Secret")
    for name, message in [("empty", "is empty"), ("secret", "no Inf"), ("absent", "No such file")]:
        with pytest.raises(BadInput, match=f"{name}.yaml: .*{message}"):
            read_services([tmp_path / f"{name}.yaml"])


@given(
    st.integers(0, len(LLAMA)), st.integers(0, 12), st.text(" \n\t:-[]{}&*!|>'\"#a1.<?", max_size=6)
)
def test_any_damage_gives_services_or_a_clear_error(at, cut, insert):
    try:
        services = read(LLAMA[:at] + insert + LLAMA[at + cut :])
    except BadInput as error:
        assert str(error).startswith("f.yaml")
    else:
        assert all(s.scaling.min_replicas <= s.scaling.max_replicas for s in services)
