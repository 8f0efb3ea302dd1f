"""The scenario of a listing check, for both the control plane and the full cluster."""

from manifests.names import LISTING_CHECK_LABEL
from manifests.parse.merge import env_items
from tests.testbed.product import manifest
from tests.testbed.siblings import shard
from tests.testbed.waiting import wait_until

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1\n".encode()


def a_mistake_is_named_before_a_gpu_is_held(cluster, namespace, bucket):
    bucket.put({"lfs/config.json": b"{}", "lfs/model.safetensors": POINTER})
    model = {"env": env_items(bucket.server.env), "resources": {"limits": {"nvidia.com/gpu": 1}}}
    cluster.apply(namespace, manifest(uri=bucket.uri("lfs"), model=model))
    cluster.wait_for_problem(namespace, "model.safetensors is a git-lfs pointer")
    cluster.wait_for(namespace)
    ask = {"model": f"{namespace}/demo", "prompt": "a"}
    answer = cluster.http.post("/v1/completions", json=ask)
    assert (answer.status_code, "git lfs pull" in answer.text) == (503, True)
    assert cluster.pods(namespace) == []

    bucket.put({"lfs/model.safetensors": shard(1000)})
    wait_until(lambda: cluster.pods(namespace), "a replica's pod")
    wait_until(lambda: not cluster.pods(namespace, LISTING_CHECK_LABEL), "the check to go")
