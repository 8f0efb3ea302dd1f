"""Siblings, a prefetch and a listing check, in real pods with caches of their own."""

import pytest

from manifests.names import PREFETCH_LABEL
from tests.cluster.conftest import s3_account
from tests.testbed.cluster_client import INSTALL
from tests.testbed.listing_check import a_mistake_is_named_before_a_gpu_is_held
from tests.testbed.product import manifest
from tests.testbed.waiting import wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
PREFETCH = {"annotations": {"headrace.dev/prefetch-nodes": "1"}}


def service(store, replicas, **fields):
    bounds = {"minReplicas": replicas, "maxReplicas": 2}
    return manifest(uri=store.uri("tiny"), serviceAccountName="s3", **bounds, **fields)


def wait_for_prefetch(cluster, namespace):
    def nodes():
        return cluster.get(namespace, "isvc", "demo").get("status", {}).get("prefetchedNodes")

    return wait_until(nodes, "the prefetch")


def test_a_second_pod_takes_its_weights_from_the_first(cluster, namespace, store):
    cluster.apply(namespace, *s3_account(store), service(store, 1))
    cluster.wait_for(namespace, ready=1)
    cluster.apply(namespace, service(store, 2))
    replicas = cluster.wait_for(namespace, ready=2)["replicas"]
    assert sorted(r["sibling_bytes"] / r["total_bytes"] for r in replicas) == [0, 1]
    assert all(r["start_times"]["load_s"] > 0 for r in replicas)
    assert cluster.get(namespace, "isvc", "demo")["status"]["lastStart"]["loadSeconds"] > 0
    assert cluster.openai.completions.create(model=f"{namespace}/demo", prompt="a", max_tokens=2)


def test_a_model_at_zero_starts_from_its_prefetch_pod(cluster, namespace, store):
    cluster.apply(namespace, *s3_account(store), service(store, 0, metadata=PREFETCH))
    wait_for_prefetch(cluster, namespace)
    cluster.apply(namespace, service(store, 1, metadata=PREFETCH))
    (replica,) = cluster.wait_for(namespace, ready=1)["replicas"]
    assert replica["sibling_bytes"] == replica["total_bytes"] > 0


def test_with_a_node_cache_it_starts_without_any_download(cluster, namespace, store, tmp_path):
    cluster.allow_privileged_pods(namespace)
    assert cluster.headrace(*INSTALL, f"--node-cache={tmp_path}").returncode == 0
    try:
        cluster.apply(namespace, *s3_account(store), service(store, 0, metadata=PREFETCH))
        wait_for_prefetch(cluster, namespace)
        (cached,) = tmp_path.glob("**/model.safetensors")
        written_ns = cached.stat().st_mtime_ns
        cluster.apply(namespace, service(store, 1, metadata=PREFETCH))
        (replica,) = cluster.wait_for(namespace, ready=1)["replicas"]
        assert len(cluster.pods(namespace, PREFETCH_LABEL)) == 1
    finally:
        assert cluster.headrace(*INSTALL, "--node-cache=").returncode == 0
    assert (replica["sibling_bytes"], cached.stat().st_mtime_ns) == (0, written_ns)


def test_a_pod_whose_weights_pass_its_disk_limit_is_named(cluster, namespace, store, real_model):
    small_disk = {"resources": {"limits": {"ephemeral-storage": "50Mi"}}}
    uri = store.put_folder("large", real_model)
    body = manifest(uri=uri, model=small_disk, serviceAccountName="s3")
    cluster.apply(namespace, *s3_account(store), body)
    cluster.wait_for_problem(namespace, "evicted for disk space")


def test_a_mistake_in_the_listing_is_named_before_a_gpu_is_held(cluster, namespace, store):
    a_mistake_is_named_before_a_gpu_is_held(cluster, namespace, store)
