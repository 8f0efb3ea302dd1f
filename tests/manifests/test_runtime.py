"""ServingRuntimes, and what else stands around a service in people's files."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField, BadInput
from manifests.kinds.inference_service.custom_container import server_flags
from manifests.kinds.inference_service.interpret import parse_service
from manifests.kinds.inference_service.runtime import RUNTIME_ANNOTATION, embed_runtime
from manifests.kinds.inference_service.schema import Container
from manifests.parse.documents import parse_documents
from manifests.read import services_in
from tests.manifests.test_kube import pod
from tests.testbed.product import manifest

SERVER = {
    "name": "kserve-container",
    "image": "registry.example.com:5000/vllm:1",
    "command": ["python", "-m", "vllm.entrypoints.openai.api_server"],
    "args": [
        "--port=8000",
        "--model=/mnt/models",
        "--served-model-name={{.Name}}-chat",
        "--seed=1",
    ],
    "env": [{"name": "A", "value": "{{ .Namespace }}"}, {"name": "B", "value": "runtime"}],
    "ports": [{"containerPort": 8000}],
    "resources": {"limits": {"cpu": "1", "memory": "2Gi"}},
}


def runtime(kind="ServingRuntime", namespace=None, server=None, **spec):
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": "fast"} | ({"namespace": namespace} if namespace else {}),
        "spec": {"containers": [SERVER | (server or {})], "multiModel": False, **spec},
    }


def on_runtime(model=None, **fields):
    return manifest(model={"runtime": "fast", **(model or {})}, **fields)


def read(*objects, **options):
    (service,) = services_in(parse_documents(json.dumps(objects).encode(), "f.json"), **options)
    return service


def test_a_runtime_s_server_runs_with_the_model_s_fields_over_its_own():
    model = {
        "args": ["--seed=2"],
        "env": [{"name": "B", "value": "model"}],
        "resources": {"limits": {"memory": "20Gi"}},
        "runtimeVersion": "2",
    }
    shared = runtime(nodeSelector={"a": "runtime", "b": "runtime"}, labels={"team": "x"})
    spec = pod(on_runtime(model, nodeSelector={"b": "model"}), shared)
    (server,), (replica,) = spec["containers"], spec["initContainers"]
    assert server["image"] == "registry.example.com:5000/vllm:2"
    assert server["args"][2:] == ["--served-model-name=demo-chat", "--seed=1", "--seed=2"]
    assert {v["name"]: v["value"] for v in server["env"]} == {"A": "default", "B": "model"}
    assert server["resources"] == {"limits": {"cpu": "1", "memory": "20Gi"}}
    assert spec["nodeSelector"] == {"a": "runtime", "b": "model"}
    wanted = {"--name=demo-chat", "--upstream=http://127.0.0.1:8000", "s3://models/demo"}
    assert wanted <= set(replica["args"])
    assert read(on_runtime(model), shared).warnings == ()


def test_the_namespace_s_own_runtime_comes_before_the_cluster_s():
    shared = runtime("ClusterServingRuntime", server={"image": "shared"})
    assert read(on_runtime(), shared, runtime()).container["image"] == SERVER["image"]
    assert read(on_runtime(), shared, runtime(namespace="other")).container["image"] == "shared"


def test_without_its_runtime_a_service_runs_on_ours_and_says_so():
    service = read(on_runtime(), runtime(namespace="other"))
    assert service.revision == parse_service(manifest()).revision
    assert "the runtime fast was not found" in service.warnings[0]


def test_a_runtime_may_travel_in_an_annotation():
    metadata = {"annotations": {RUNTIME_ANNOTATION: embed_runtime(runtime())}}
    assert read(on_runtime(metadata=metadata)) == read(on_runtime(), runtime())
    assert not read(on_runtime({"runtime": "another"}, metadata=metadata)).custom


def test_our_engine_stands_in_with_the_runtime_s_flags():
    asked = on_runtime(metadata={"annotations": {"headrace.dev/engine": "vllm"}})
    for service in (read(asked, runtime()), read(on_runtime(), runtime(), local=True)):
        assert (service.custom, service.served_name) == (False, "demo-chat")
        assert (service.engine_args, service.env["B"]) == (("--seed=1",), "runtime")
        assert "image" not in service.container and "stands in" in service.warnings[0]


def test_a_service_s_key_is_checked_by_the_gateway_and_kept_from_the_runtime():
    service = read(on_runtime({"args": ["--api-key", "hidden"]}), runtime())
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
        read(on_runtime(), broken)
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    ("command", "args", "flags"),
    [
        (["vllm", "serve", "org/m"], ["--seed", "1"], ["--model=org/m", "--seed", "1"]),
        ([], ["org/m", "-tp", "2"], ["--model=org/m", "-tp", "2"]),
        ([], ["--model", "org/m"], ["--model", "org/m"]),
        (
            ["/bin/bash", "-c", 'cd /\nexec vllm serve /m \\\n --a "b c" --n $N "$@" | cat', "--"],
            ["--seed", "1"],
            ["--model=/m", "--a", "b c", "--seed", "1"],
        ),
    ],
)
def test_a_server_s_flags_are_found_in_its_command(command, args, flags):
    assert server_flags(Container(image="vllm", command=command, args=args)) == flags


def test_adapters_are_routed_whatever_the_runtime_s_image_is_called():
    unknown = runtime(server={"image": "mine", "command": []})
    assert read(on_runtime({"args": ["--lora-modules=sql=s3://b/a"]}), unknown).adapters == ("sql",)


def test_another_server_s_flags_only_name_the_model():
    server = Container(image="other", args=["--model-id=org/m", "--max-batch=4"])
    assert server_flags(server) == ["--model-id=org/m"]


@given(st.lists(st.sampled_from(["vllm serve", " ", "--a", "b", "'", '"', "$X", ";", "\n", "\\"])))
def test_any_script_gives_a_service_or_a_clear_error(parts):
    scripted = runtime(server={"command": ["sh", "-c"], "args": ["".join(parts)]})
    with suppress(BadField):
        assert parse_service(on_runtime(), scripted, local=True).storage_uri == "s3://models/demo"


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"metadata": {"annotations": {"sidecar.istio.io/inject": "true"}}}, "not copied"),
        ({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "a"}}}, "not copied"),
        ({"metadata": {"labels": {"networking.kserve.io/visibility": "cluster-local"}}}, "keys"),
        ({"annotations": {"serving.kserve.io/gke-accelerator": "a"}}, "in nodeSelector"),
        ({"annotations": {"serving.kserve.io/deploymentMode": "ModelMesh"}}, "ModelMesh"),
        ({"model": {"protocolVersion": "v2"}}, "protocolVersion is ignored"),
        ({"model": {"env": [{"name": "VLLM_ARGS", "value": "--a"}]}}, "as flags in args"),
        ({"model": {"resources": {"limits": {"amd.com/gpu": 1}}}}, "ROCm"),
    ],
)
def test_what_would_have_had_an_effect_is_warned_of(fields, warning):
    (said,) = read(manifest(**fields)).warnings
    assert warning in said


def test_another_scaler_of_the_same_pods_is_warned_of():
    scaler = {"kind": "ScaledObject", "spec": {"scaleTargetRef": {"name": "demo-predictor"}}}
    assert "ScaledObject at f.json:1 has no effect" in read(manifest(), scaler).warnings[0]


def test_an_export_from_kserve_reads_like_what_was_applied():
    annotations = {
        "kubectl.kubernetes.io/last-applied-configuration": "{}",
        "serving.kserve.io/deploymentMode": "Standard",
        "argocd.argoproj.io/tracking-id": "a",
        "internal.serving.kserve.io/localmodel-sourceuri": "a",
    }
    metadata = {"annotations": annotations, "finalizers": ["a"], "generation": 3, "uid": "a"}
    exported = manifest(model={"name": "", "resources": {}}, metadata=metadata)
    assert read(exported | {"status": {"url": "a"}}) == read(manifest())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (manifest(sklearn={"storageUri": "s3://b/m"}), "sklearn: is not supported: .*on KServe"),
        (manifest(model={"modelFormat": {"name": "XGBoost"}}), "XGBoost is not supported"),
        (manifest() | {"kind": "LLMInferenceService"}, "kind: .*headrace init"),
        ({"apiVersion": "serving.kubeflow.org/v1alpha2", "spec": {"default": 1}}, "apiVersion"),
    ],
)
def test_other_kinds_of_model_are_refused_by_their_cause(body, message):
    with pytest.raises(BadInput, match=message):
        read(body)
