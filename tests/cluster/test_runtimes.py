"""ServingRuntimes and adapters in a cluster."""

import pytest

from tests.cluster.conftest import s3_account
from tests.manifests.builders import runtime
from tests.testbed.product import QUICK, manifest, write

pytestmark = pytest.mark.slow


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
