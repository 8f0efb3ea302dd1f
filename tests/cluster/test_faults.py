"""Faults that the kubelet sees or causes: how they are reported, and that streams survive them."""

import json

import pytest

from tests.cluster.conftest import s3_account
from tests.testbed.product import manifest
from tests.testbed.services import evict, no_answer_lost, revision, synthetic, wait_for_busy_pod
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.slow


def signal_until_restarted(cluster, namespace, name, signal):
    def container_id():
        (container,) = cluster.get(namespace, "pod", name)["status"]["containerStatuses"]
        return container["containerID"]

    before = container_id()
    cluster.signal_container(cluster.get(namespace, "pod", name), signal)
    wait_until(lambda: container_id() != before, f"a restart after {signal}")


def test_an_evicted_killed_or_frozen_container_changes_no_answer(cluster, namespace):
    cluster.apply(namespace, revision(901, minReplicas=2))
    cluster.wait_for(namespace, ready=2)
    with no_answer_lost(cluster, namespace):
        pod = wait_for_busy_pod(cluster, namespace)
        evict(cluster, namespace, pod)
        cluster.wait_until_gone(namespace, {pod})
        for signal in ("KILL", "STOP"):
            pod = wait_for_busy_pod(cluster, namespace)
            signal_until_restarted(cluster, namespace, pod, signal)


def test_describe_tells_faults_apart_and_none_holds_up_a_good_service(cluster, namespace, store):
    from_secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}
    tiny, gpus = store.uri("tiny"), {"resources": {"limits": {"nvidia.com/gpu": 9}}}
    faults = {
        "bucket absent does not exist": manifest(
            "bucket", "s3://absent/m", serviceAccountName="s3"
        ),
        "refused the credentials": manifest("keys", tiny, serviceAccountName="wrong"),
        "the Secret gone, named by the ServiceAccount lost": manifest(
            "lost", serviceAccountName="lost"
        ),
        'secret "absent" not found': synthetic("env", model={"env": [from_secret]}),
        "killed for lack of memory at its limit of 24Mi": synthetic(
            "memory", model={"resources": {"limits": {"memory": "24Mi"}}}
        ),
        "Pod Security refused the pod": synthetic("security", hostNetwork=True),
        "waiting for a node with free GPUs": synthetic("gpus", model=gpus),
        "the cluster refused it": synthetic("invalid", tolerations=[{"key": 1}]),
        "weights cannot be read from": manifest("scheme", "hdfs://b/m"),
        "belongs to something else": synthetic("taken"),
    }
    lost = {"kind": "ServiceAccount", "metadata": {"name": "lost"}, "secrets": [{"name": "gone"}]}
    taken = {
        "kind": "Service",
        "metadata": {"name": "taken-predictor"},
        "spec": {"ports": [{"port": 1}]},
    }
    others = [{"apiVersion": "v1", **item} for item in (lost, taken)]
    others += s3_account(store) + s3_account(store, "wrong", "not-the-key")
    long_name = "good-" + "x" * 100
    cluster.apply(namespace, *others, *faults.values(), synthetic(long_name))

    cluster.wait_for(namespace, long_name, ready=1)
    for words, service in faults.items():
        describe = ["describe", "-n", namespace, "isvc", service["metadata"]["name"]]
        wait_until(lambda: words in cluster.kubectl(*describe).stdout, repr(words))  # noqa: B023
    assert len(cluster.pods(namespace, "headrace.dev/service=gpus")) == 1
    assert "headrace" not in json.dumps(cluster.get(namespace, "service", "taken-predictor"))
    ask = {"model": f"{namespace}/bucket", "prompt": "a"}
    refused = cluster.http.post("/v1/completions", json=ask)
    assert (refused.status_code, "bucket absent does not exist" in refused.text) == (503, True)

    cluster.apply(namespace, s3_account(store, "wrong")[0])  # fixing the Secret is enough
    cluster.wait_for(namespace, "keys", ready=1, problem="")
