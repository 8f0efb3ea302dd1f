"""Tests services that name a ServingRuntime."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField, BadInput
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.kinds.inference_service.runtime import RUNTIME_ANNOTATION, embed_runtime
from tests.manifests.builders import RUNTIME_SERVER, pod_of, read_one, runtime
from tests.testbed.product import manifest


def on_runtime(model=None, **fields):
    """Returns a manifest that names the runtime `fast`."""
    return manifest(model={"runtime": "fast", **(model or {})}, **fields)


def test_the_model_is_merged_over_the_runtime():
    model = {
        "args": ["--seed=2"],
        "env": [{"name": "B", "value": "model"}],
        "resources": {"limits": {"memory": "20Gi"}},
        "runtimeVersion": "2",
    }
    shared = runtime(nodeSelector={"a": "runtime", "b": "runtime"}, labels={"team": "x"})
    spec = pod_of(on_runtime(model, nodeSelector={"b": "model"}), shared)
    (server,), (sidecar,) = spec["containers"], spec["initContainers"]
    assert server["image"] == "registry.example.com:5000/vllm:2"
    assert server["args"][2:] == ["--served-model-name=demo-chat", "--seed=1", "--seed=2"]
    assert {v["name"]: v["value"] for v in server["env"]} == {"A": "default", "B": "model"}
    assert server["resources"] == {"limits": {"cpu": "1", "memory": "20Gi"}}
    assert spec["nodeSelector"] == {"a": "runtime", "b": "model"}
    expected = {"--name=demo-chat", "--upstream=http://127.0.0.1:8000", "s3://models/demo"}
    assert expected <= set(sidecar["args"])
    assert read_one(on_runtime(model), shared).warnings == ()


def test_a_serving_runtime_wins_over_a_cluster_serving_runtime():
    shared = runtime("ClusterServingRuntime", server={"image": "shared"})
    assert read_one(on_runtime(), shared, runtime()).container["image"] == RUNTIME_SERVER["image"]
    assert read_one(on_runtime(), shared, runtime(namespace="other")).container["image"] == "shared"


def test_a_missing_runtime_gives_the_default_engine_and_a_warning():
    service = read_one(on_runtime(), runtime(namespace="other"))
    assert service.revision == parse_inference_service(manifest()).revision
    assert "the runtime fast was not found" in service.warnings[0]


def test_a_runtime_may_be_embedded_in_an_annotation():
    metadata = {"annotations": {RUNTIME_ANNOTATION: embed_runtime(runtime())}}
    assert read_one(on_runtime(metadata=metadata)) == read_one(on_runtime(), runtime())
    assert not read_one(on_runtime({"runtime": "another"}, metadata=metadata)).custom


def test_a_headrace_engine_replaces_the_image_and_keeps_its_flags():
    with_engine = on_runtime(metadata={"annotations": {"headrace.dev/engine": "vllm"}})
    for service in (
        read_one(with_engine, runtime()),
        read_one(on_runtime(), runtime(), local=True),
    ):
        assert (service.custom, service.served_name) == (False, "demo-chat")
        assert (service.engine_args, service.env["B"]) == (("--seed=1",), "runtime")
        assert "image" not in service.container and "stands in" in service.warnings[0]


def test_an_api_key_does_not_reach_the_runtime():
    service = read_one(on_runtime({"args": ["--api-key", "hidden"]}), runtime())
    assert service.key_sources.digests and "hidden" not in repr(service)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (runtime(disabled=True), "spec.disabled: .*switch it on"),
        (runtime(multiModel=True), "spec.multiModel: a ModelMesh"),
        (
            runtime(workerSpec={"pipelineParallelSize": 2}),
            "spec.workerSpec: .*give the service a workerSpec",
        ),
        (runtime(containers=[]), "spec.containers: is empty"),
        (runtime(server={"arg": []}), r"spec.containers\[0\].arg: .*did you mean args"),
        (runtime(server={"args": ["{{.Labels.x}}"]}), r"spec.*args\[0\]: .*cannot be filled in"),
        (runtime(server={"args": ["--api-key=hidden"]}), "spec: .*must hold no API key"),
    ],
)
def test_a_runtime_that_cannot_run_is_refused(broken, message):
    with pytest.raises(BadInput, match=f"model.runtime: in the runtime fast, {message}") as refusal:
        read_one(on_runtime(), broken)
    assert "hidden" not in str(refusal.value)


def test_adapters_are_found_whatever_the_runtime_image_is_called():
    unknown = runtime(server={"image": "mine", "command": []})
    assert read_one(on_runtime({"args": ["--lora-modules=sql=s3://b/a"]}), unknown).adapters == (
        "sql",
    )


@given(st.lists(st.sampled_from(["vllm serve", " ", "--a", "b", "'", '"', "$X", ";", "\n", "\\"])))
def test_any_script_gives_a_service_or_a_clear_error(parts):
    scripted = runtime(server={"command": ["sh", "-c"], "args": ["".join(parts)]})
    with suppress(BadField):
        assert (
            parse_inference_service(on_runtime(), scripted, local=True).storage_uri
            == "s3://models/demo"
        )
