"""ServingRuntimes and adapters in a cluster."""

import pytest

from manifests.render.crd import crd
from tests.cluster.conftest import s3_account, synthetic
from tests.manifests.test_runtime import runtime
from tests.testbed.product import QUICK, manifest, write
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.slow


def runtimes_crd():
    definition = crd()
    definition["metadata"] = {"name": "servingruntimes.serving.kserve.io"}
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True}
    definition["spec"] |= {
        "names": {"kind": "ServingRuntime", "plural": "servingruntimes"},
        "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
    }
    return definition


def test_a_runtime_from_the_files_runs_its_server_where_the_cluster_lacks_the_kind(
    cluster, namespace, store, tmp_path
):
    store.put({"sql/adapter_config.json": b"{}"})
    script = (
        "test -f /mnt/models/config.json -a -f /mnt/adapters/0/adapter_config.json && "
        'exec headrace serve none --engine=synthetic --name={{.Name}} --port=8000 -- "$@"'
    )
    restricted = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    server = {
        "image": "localhost/headrace:test",
        "command": ["sh", "-c", script, "--"],
        "args": [],
        "resources": {},
        "securityContext": restricted,
    }
    model = {"runtime": "fast", "args": [QUICK, f"--lora-modules=sql={store.uri('sql')}"]}
    service = manifest(
        uri=store.uri("tiny"),
        model=model,
        metadata={"namespace": namespace},
        serviceAccountName="s3",
    )
    cluster.apply(namespace, *s3_account(store))
    done = cluster.headrace(
        "apply", write(tmp_path / "m.yaml", service, runtime(namespace=namespace, server=server))
    )
    assert done.returncode == 0 and "not found" not in done.stderr, done.stderr

    assert cluster.wait_for(namespace, ready=1)["replicas"][0]["engine"] == "external"
    answer = cluster.openai.completions.create(
        model=f"{namespace}/demo/sql", prompt="a", max_tokens=2
    )
    assert answer.model == "sql"


def test_a_service_follows_the_cluster_s_runtime_as_it_comes_changes_and_goes(
    cluster, namespace, tmp_path
):
    def serve_as(name):
        cluster.apply(
            namespace, runtime(server={"args": [f"--model_name={name}"], "resources": {}})
        )

    service = synthetic(model={"runtime": "fast"})
    service["metadata"]["namespace"] = namespace
    file = write(tmp_path / "m.yaml", service)
    assert "was not found" in cluster.headrace("apply", file).stderr
    cluster.wait_for(namespace, ready=1, served_name="demo")

    cluster.apply(namespace, runtimes_crd())
    try:
        cluster.kubectl(
            "wait", "--for=condition=Established", "crd/servingruntimes.serving.kserve.io"
        )
        serve_as("first")
        cluster.wait_for(namespace, ready=1, served_name="first")
        assert "stands in" in cluster.headrace("apply", file).stderr

        cluster.apply(namespace, runtime(disabled=True))
        wait_until(lambda: "switched off" in str(cluster.get(namespace, "isvc", "demo")["status"]))
        ask = {"model": "first", "prompt": "a", "max_tokens": 2}
        wait_until(lambda: cluster.http.post("/v1/completions", json=ask).is_success)
        serve_as("second")
        cluster.wait_for(namespace, ready=1, served_name="second")
    finally:
        cluster.kubectl("delete", "crd", "servingruntimes.serving.kserve.io")
    cluster.wait_for(namespace, ready=1, served_name="demo")
