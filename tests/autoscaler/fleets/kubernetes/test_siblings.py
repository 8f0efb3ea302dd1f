"""Tests which pods are siblings, and which nodes get a prefetch pod."""

import asyncio

import pytest

from autoscaler.fleets.kubernetes.prefetch import choose_nodes
from autoscaler.fleets.kubernetes.resources import CHILD_KINDS
from autoscaler.fleets.kubernetes.siblings import SiblingDirectory, sibling_group
from autoscaler.probe import Probe
from headrace_core.kube.client import NODES, PODS, KubeError
from manifests.kinds.table import INFERENCE_SERVICE
from manifests.names import PREFETCH_LABEL, REPLICA_PORT_NAME
from manifests.render.children import pod_template, prefetch_children
from manifests.render.credentials import Credentials
from manifests.render.pod import PodContext
from manifests.render.prefetch import node_suffix
from manifests.render.settings import Settings
from serve.protocol import MAX_SIBLINGS, ReplicaStatus
from tests.autoscaler.fleets.kubernetes.test_fleet import running_scene
from tests.testbed.product import manifest

PULLING = ReplicaStatus(phase="pulling", siblings_version="")
GPU = {"resources": {"limits": {"nvidia.com/gpu": 2}}}
UNCHECKED = GPU | {"env": [{"name": "HEADRACE_LISTING_CHECK", "value": "false"}]}
PREFETCH = {"annotations": {"headrace.dev/prefetch-nodes": "2"}}
HF_TOKEN = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}


def template(name="demo", credentials=(), **fields):
    body = manifest(name, **fields)
    context = PodContext(Settings(), Credentials(tuple(credentials)), token_digest=name)
    return pod_template(body, INFERENCE_SERVICE.parse(body, []), context)


def pod(spec=None, namespace="n", number=0):
    metadata = {"namespace": namespace, "uid": str(number), "creationTimestamp": f"{number:03}"}
    status = {"podIP": f"10.0.0.{number}"}
    return {"metadata": metadata, "spec": (spec or template())["spec"], "status": status}


def test_siblings_have_one_namespace_one_model_and_the_same_credentials():
    secret_file = {
        "model": {"volumeMounts": [{"name": "v", "mountPath": "/tmp/.aws"}]},
        "volumes": [{"name": "v", "secret": {"secretName": "s"}}],
    }
    strangers = [
        pod(),
        pod(namespace="other"),
        pod(template(uri="s3://models/other")),
        pod(template(uri="pvc://one/model")),
        pod(template(uri="pvc://two/model")),
        pod(template(serviceAccountName="other")),
        pod(template(credentials=[HF_TOKEN])),
        pod(template(model={"env": [{"name": "AWS_ENDPOINT_URL", "value": "http://other"}]})),
        pod(template(model={"envFrom": [{"secretRef": {"name": "s"}}]})),
        pod(template(**secret_file)),
    ]
    assert len(set(map(sibling_group, strangers))) == len(strangers)
    tuned = {"args": ["--dtype=half"], "env": [{"name": "VLLM_X", "value": "1"}], **GPU}
    _, prefetch = prefetch_children(manifest(), template(), ["node"])
    siblings = [template("another-service"), template(model=tuned), prefetch["spec"]["template"]]
    assert {sibling_group(pod(spec)) for spec in siblings} == {sibling_group(pod())}


def test_a_starting_pod_is_told_its_oldest_siblings_of_any_service():
    directory = SiblingDirectory("token")
    pods = [pod(number=number) for number in range(MAX_SIBLINGS + 3)]
    probes = {str(number): Probe("") for number in range(len(pods))}
    probes["1"].reported = ReplicaStatus(phase="ready")  # of a release that shares nothing
    directory.update("n/a", pods[:5], probes)
    directory.update("n/b", pods[5:], probes)
    directory.update("other/a", [pod(namespace="other")], probes)

    token, first = directory.introduce("n/a", "0", PULLING)
    other_token, last = directory.introduce("n/b", str(len(pods) - 1), PULLING)
    assert first.urls == tuple(f"http://10.0.0.{n}:9479" for n in range(2, MAX_SIBLINGS + 1))
    assert last.urls == ("http://10.0.0.0:9479", *first.urls)
    assert (first.is_listed, last.is_listed) == (True, False)
    assert first.key == last.key and token != other_token
    _, stranger = directory.introduce("other/a", "0", PULLING)
    assert (stranger.urls, stranger.key == first.key) == ((), False)
    _, ready = directory.introduce("n/a", "0", ReplicaStatus(phase="ready"))
    assert (ready.urls, ready.key) == ((), first.key)
    directory.update("n/b", [], {})
    assert len(directory.introduce("n/a", "0", PULLING)[1].urls) == 3


def test_prefetch_pods_stay_where_they_are_and_otherwise_join_the_replicas():
    def node(name, taint=""):
        taints = [{"key": f"node.kubernetes.io/{taint}"}] if taint else []
        return {"metadata": {"name": name}, "spec": {"taints": taints}, "schedulable": not taint}

    nodes = [*map(node, "abc"), node("full", "disk-pressure"), node("cordoned", "unschedulable")]
    taken = {node_suffix("full"), node_suffix("cordoned"), node_suffix("gone")}
    assert choose_nodes(nodes, 2, taken, {"b"}, "n/a") == ["full", "b"]
    assert set(choose_nodes(nodes, 9, set(), set(), "n/a")) == set("abc")
    assert len({choose_nodes(nodes, 1, set(), set(), f"n/{n}")[0] for n in range(20)}) == 3


def put_node(scene, name, gpus):
    ready = [{"type": "Ready", "status": "True"}]
    status = {"allocatable": {"nvidia.com/gpu": str(gpus)}, "conditions": ready}
    scene.api.put(NODES.path(name=name), {"spec": {}, "status": status})


def prefetch_nodes(scene):
    return {
        term["matchFields"][0]["values"][0]
        for item in scene.api.objects.values()
        if item.get("kind") == "Deployment" and PREFETCH_LABEL in item["metadata"]["labels"]
        for terms in item["spec"]["template"]["spec"]["affinity"]["nodeAffinity"].values()
        for term in terms["nodeSelectorTerms"]
    }


@pytest.mark.looptime
async def test_a_prefetch_follows_the_nodes_and_the_manifest_and_then_writes_nothing():
    async with running_scene() as scene:
        for name, gpus in (("cpu", 0), ("small", 1), ("one", 8)):
            put_node(scene, name, gpus)
        scene.put_service("c", model=UNCHECKED, metadata=PREFETCH, minReplicas=0)
        await scene.until(lambda: prefetch_nodes(scene) == {"one"}, "a prefetch pod")
        await scene.until(lambda: "warnings" in scene.status("c"), "a warning")
        assert "only 1 node(s) could run a replica" in scene.status("c")["warnings"][0]
        put_node(scene, "two", 2)
        await scene.until(lambda: prefetch_nodes(scene) == {"one", "two"}, "a second")
        put_node(scene, "three", 8)
        put_node(scene, "one", 0)  # its device plugin restarts
        await asyncio.sleep(3)
        assert await scene.writes_during(130) == []
        assert "warnings" not in scene.status("c")
        assert (prefetch_nodes(scene), scene.count("c")) == ({"one", "two"}, 0)
        assert not scene.loop.states["n/c"].replicas

        scene.put_service("c", model=UNCHECKED, minReplicas=0)
        await scene.until(lambda: not prefetch_nodes(scene), "the prefetch pods to go")
        assert CHILD_KINDS["NetworkPolicy"].path("n", "c-prefetch") not in scene.api.objects


@pytest.mark.looptime
async def test_a_prefetch_that_is_refused_holds_up_no_replica():
    async def refuse(method, path):
        if "-prefetch" in path:
            raise KubeError(403, "a policy forbids it")

    async with running_scene() as scene:
        scene.api.before_request = refuse
        scene.put_service("c", metadata=PREFETCH)
        await scene.until(lambda: scene.count("c") and scene.status("c"), "a replica")
        assert "a policy forbids it" in scene.status("c")["warnings"][0]


@pytest.mark.looptime
async def test_a_prefetch_that_waits_for_its_store_says_why():
    async with running_scene() as scene:
        put_node(scene, "one", 0)
        scene.put_service("c", metadata=PREFETCH, minReplicas=0)
        await scene.until(lambda: prefetch_nodes(scene), "a prefetch pod")
        path = CHILD_KINDS["Deployment"].path("n", f"c-prefetch-{node_suffix('one')}")
        labels = scene.api.objects[path]["metadata"]["labels"]
        scene.replica_status = ReplicaStatus(phase="pulling", pull_wait="SlowDown")
        scene.put_pod(PODS.path("n", "c-pod"), labels, REPLICA_PORT_NAME, ready="False")
        await scene.until(lambda: "SlowDown" in str(scene.status("c")), "the cause", within_s=70)
        assert not scene.loop.states["n/c"].replicas
