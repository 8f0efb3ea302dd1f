"""The real vLLM in a pod, with its packages mounted from the testbed."""

import shutil

import pytest

from tests.cluster.conftest import s3_account
from tests.cluster.test_serving import claim
from tests.testbed import PROJECT, vllm
from tests.testbed.product import manifest

pytestmark = pytest.mark.slow


def test_the_real_vllm_runs_in_a_restricted_pod_with_a_read_only_root(
    cluster, namespace, store, real_model, tmp_path
):
    vllm.environment()
    shutil.copy(PROJECT / "tests/testbed/vllm_worker.py", tmp_path)
    tmp_path.chmod(0o755)
    (packages,) = vllm.COMMAND.parents[1].glob("lib/*/site-packages")
    parts = {"packages": packages, "worker": tmp_path}
    model = {
        "args": [*vllm.FLAGS[:-1], "--worker-cls=vllm_worker.Worker", "--max-model-len=2048"],
        "env": [{"name": name, "value": value} for name, value in vllm.CPU_ENV.items()],
        "volumeMounts": [
            {"name": part, "mountPath": f"/vllm/{part}", "readOnly": True} for part in parts
        ],
    }
    service = manifest(
        uri=store.put_folder("real", real_model),
        model=model,
        metadata={"annotations": {"headrace.dev/engine": "vllm"}},
        serviceAccountName="s3",
        volumes=[{"name": part, "persistentVolumeClaim": {"claimName": part}} for part in parts],
    )
    claims = [item for part, path in parts.items() for item in claim(namespace, part, path)]
    cluster.apply(namespace, *claims, *s3_account(store), service)

    assert cluster.wait_for(namespace, ready=1)["replicas"][0]["engine"] == "vllm"
    (container,) = cluster.pods(namespace)[0]["spec"]["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = cluster.openai.chat.completions.create(model=f"{namespace}/demo", messages=messages)
    assert "Paris" in answer.choices[0].message.content
