"""Runs the operator's pool on unlike nodes, on a virtual clock. The test plays the scheduler."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from autoscaler.fleets.kubernetes.gpus.inventory import node_id
from headrace_core.kube.client import NODES, PODS
from headrace_core.kube.scheduling import REQUIRED
from tests.autoscaler.fleets.kubernetes.test_fleet import settled_cluster
from tests.manifests.builders import node
from tests.testbed.jobs import gpus

pytestmark = pytest.mark.looptime
GPU = "nvidia.com/gpu"
SYNTHETIC = {"annotations": {"headrace.dev/engine": "synthetic"}}  # so no listing is waited for
NO_GPUS = {"type": "PodScheduled", "status": "False", "message": f"1 Insufficient {GPU}."}


@asynccontextmanager
async def cluster_with(**nodes):
    """Yields a running operator. Each node is given by what it has besides its eight GPUs."""
    async with settled_cluster() as scene, scene.autoscaler():
        for name, fields in nodes.items():
            labels = {"host": name, **fields.get("labels", {})}
            scene.api.put(
                NODES.path(None, name), node(labels, name) | {"spec": fields.get("spec", {})}
            )
        yield scene


def put_pod(scene, name, count, on=None, labels=None, cpu="1", **spec):
    container = {"name": "c", "resources": {"limits": {GPU: count, "cpu": cpu}}}
    pod = {"metadata": {"labels": labels or {}}, "spec": {"containers": [container], **spec}}
    if on:
        pod["spec"]["nodeName"] = on
    scene.api.put(PODS.path("n", name), pod | {"status": {"conditions": [] if on else [NO_GPUS]}})


async def shape_of(scene, count=2, cpu="1", **predictor):
    """Creates the service `g`, and returns its shape when it lacks a replica."""
    resources = {"limits": gpus(count)["limits"] | {"cpu": cpu}}
    scene.put_service("g", model={"resources": resources}, metadata=SYNTHETIC, **predictor)
    await scene.until(lambda: "n/g" in scene.loop.pool.grants, "a grant")
    await asyncio.sleep(2)
    return current_shape(scene)


def current_shape(scene):
    state = scene.loop.states["n/g"]
    return scene.loop.fleet.gpus.shape(state, state.traffic_split.latest, lacks=True)


def ids(*names):
    return {node_id(name, GPU) for name in names}


async def test_selectors_taints_and_cordons_decide_the_nodes():
    h100 = {"labels": {"gpu": "h100"}}
    tainted = h100 | {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}}
    gpu_taint = h100 | {"spec": {"taints": [{"key": GPU, "effect": "NoSchedule"}]}}
    cordoned = h100 | {"spec": {"unschedulable": True}}
    async with cluster_with(a=h100, b=gpu_taint, c=tainted, d=cordoned, e={}) as scene:
        assert (await shape_of(scene, nodeSelector={"gpu": "h100"})).nodes == ids("a", "b")


async def test_other_peoples_pods_hold_gpus_and_rule_nodes_out():
    apart = [{"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "host"}]
    async with cluster_with(a={}, b={}, c={}, d={}) as scene:
        put_pod(scene, "job", 3, on="a", priority=-5, cpu="90")
        put_pod(scene, "greedy", 1, on="b", cpu="90")
        put_pod(scene, "disliked", 0, on="c", labels={"app": "x"})
        put_pod(scene, "pending", 2, nodeSelector={"host": "d"})
        shape = await shape_of(scene, cpu="10", affinity={"podAntiAffinity": {REQUIRED: apart}})
        assert (shape.unusable, shape.contested) == (ids("b", "c"), ids("d"))
        inventory = scene.loop.fleet.gpus.inventory
        assert [inventory.gpus[id] for id in sorted(ids(*"abcd"))] == [5, 7, 8, 8]
        assert inventory.preemptible == {node_id("a", GPU): 3}


async def test_gpus_are_not_set_aside_for_a_pod_that_the_scheduler_keeps_off_them():
    async with cluster_with(a={}) as scene:
        await shape_of(scene)
        put_pod(scene, "g-pod", 2, labels=scene.deployment("g")["metadata"]["labels"])
        await asyncio.sleep(10)
        assert (current_shape(scene).unusable, scene.loop.pool.grants["n/g"].waiting) == (set(), 0)
        await asyncio.sleep(15)
        assert (current_shape(scene).unusable, scene.loop.pool.grants["n/g"].waiting) == (
            ids("a"),
            1,
        )
        assert scene.count("g") == 1


@pytest.mark.heavy
async def test_a_cluster_on_which_a_service_waits_gets_no_writes():
    async with cluster_with(a={}) as scene:
        put_pod(scene, "theirs", 8, on="a")
        await shape_of(scene)
        put_pod(scene, "g-pod", 2, labels=scene.deployment("g")["metadata"]["labels"])
        await asyncio.sleep(5)
        assert scene.status("g")["gpus"] == {"version": 1, "held": 0, "waitingReplicas": 1}
        assert await scene.writes_during(130) == []


async def test_a_service_without_nodes_stays_ready_since_they_may_scale_from_zero():
    async with cluster_with() as scene:
        await shape_of(scene, minReplicas=0)
        conditions = {c["type"]: c for c in scene.status("g")["conditions"]}
        assert conditions["Ready"]["status"] == "True"
        assert conditions["GPUsAvailable"]["reason"] == "NoMatchingNode"
        assert "can never start on the present nodes" in scene.status("g")["warnings"][0]
