"""InferenceServices on the synthetic engine, and clients for them, for the Kubernetes tests."""

import json
from contextlib import contextmanager

from tests.testbed.product import manifest
from tests.testbed.streams import steady_streams
from tests.testbed.waiting import wait_until

SYNTHETIC = {"headrace.dev/engine": "synthetic"}
# Slow tokens, since the cluster, the clients and eight replicas may share two cores.
SLOW_TOKENS = {"args": ['--profile={"step_s": 0.25}']}


def synthetic(name="demo", annotations=None, **predictor):
    return manifest(name, metadata={"annotations": SYNTHETIC | (annotations or {})}, **predictor)


def revision(length, gpus=0, annotations=None, **predictor):
    """Makes a revision of `demo`. All give the same answers, and name `length` in a refusal."""
    model = {"args": ['--profile={"step_s": 0.1}', f"--max-model-len={length}"]}
    if gpus:
        model["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    return synthetic(annotations=annotations, model=model, **predictor)


def names(objects):
    return {item["metadata"]["name"] for item in objects}


def users(cluster, namespace, count):
    """Keeps `count` short streams open to `demo`."""
    return steady_streams(cluster.openai, count, f"{namespace}/demo", max_tokens=12)


@contextmanager
def no_answer_lost(cluster, namespace):
    """Streams from `demo` meanwhile, and asserts that every answer is complete and the same."""
    with steady_streams(cluster.openai, 4, f"{namespace}/demo") as streams:
        wait_until(lambda: streams.answers or streams.failures, "a first, undisturbed answer")
        yield
    assert streams.failures == [], streams.failures
    assert len(set(streams.answers)) == 1


@contextmanager
def no_pod_restarted(cluster, namespace):
    """Asserts that the same model pods run afterwards, and that no container has restarted."""

    def running():
        return {
            (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"])
            for pod in cluster.pods(namespace)
        }

    before = running()
    yield
    assert running() == before


def wait_for_busy_pod(cluster, namespace):
    """Waits until `demo` has settled at two replicas, and names one that runs a request."""

    def busy_pod():
        replicas = cluster.wait_for(namespace, ready=2, starting=0, draining=0)["replicas"]
        return next((replica["id"] for replica in replicas if replica["running"]), None)

    return wait_until(busy_pod, "a pod that runs a request")


def evict(cluster, namespace, pod):
    """Evicts a pod as a node drain does, trying again while the disruption budget forbids it."""
    body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
    command = ["create", "--raw", f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction", "-f-"]
    wait_until(
        lambda: cluster.kubectl(*command, input=body, check=False).returncode == 0,
        f"the eviction of {pod} to be allowed",
    )
