"""Tests that a revision with GPUs waits for its listing check, and only as long as that helps."""

import asyncio
import os

import pytest

from autoscaler.fleets.kubernetes.listing_check import PATIENCE_S
from headrace_core.kube.client import PODS, KubeError
from headrace_core.kube.pods import condition
from manifests.names import LISTING_CHECK_LABEL, MODEL_CONTAINER
from tests.autoscaler.fleets.kubernetes.test_fleet import KEYED, running_scene
from tests.autoscaler.fleets.kubernetes.test_siblings import PREFETCH, prefetch_nodes, put_node
from tests.manifests.builders import TWO_GPUS

pytestmark = [pytest.mark.looptime, pytest.mark.heavy]
POINTER = "model.safetensors is a git-lfs pointer"
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False"}]}


def checks(scene):
    deployments = (o for o in scene.api.objects.values() if o.get("kind") == "Deployment")
    return [o for o in deployments if LISTING_CHECK_LABEL in o["metadata"]["labels"]]


def exited(code, message=""):
    end = {"terminated": {"exitCode": code, "message": message}}
    container = {"name": MODEL_CONTAINER, "ready": False, "restartCount": 1, "lastState": end}
    return {"containerStatuses": [container]}


async def put_pod(scene, status, name="check"):
    await scene.until(lambda: checks(scene), "a check")
    (check,) = checks(scene)
    pod = {"metadata": {"labels": check["metadata"]["labels"]}, "status": status}
    scene.api.put(PODS.path("n", name), pod | {"spec": check["spec"]["template"]["spec"]})


def reason(scene, name, kind):
    return condition({"status": scene.status(name)}, kind).get("reason")


async def test_a_mistake_holds_the_revision_back_across_leaders_until_the_store_is_mended():
    async with running_scene() as scene:
        scene.put_service("c", model=TWO_GPUS)
        await scene.until(lambda: reason(scene, "c", "Ready") == "ListingModel", "the status")
        await asyncio.sleep(2)
        assert not scene.routes[-1].failure  # so requests wait
        await put_pod(scene, exited(os.EX_DATAERR, POINTER))
        await scene.until(lambda: POINTER in scene.routes[-1].failure, "callers to be told")
        assert reason(scene, "c", "Ready") == "InvalidModel"
        assert POINTER in scene.loop.states["n/c"].refused_edit.cause
        assert await scene.writes_during(3 * PATIENCE_S) == []

        await put_pod(scene, exited(1, "the store is away"))  # so only the status has the mistake
        scene.give_lease_to("another")
        await scene.until(lambda: not scene.loop.states["n/c"].is_leader, "a standby", 20)
        scene.give_lease_to("")
        await asyncio.sleep(3 * PATIENCE_S)
        assert scene.loop.states["n/c"].is_leader
        assert not scene.deployment("c")
        assert POINTER in scene.routes[-1].failure

        await put_pod(scene, exited(0))
        await scene.until(lambda: scene.deployment("c") and not checks(scene), "the revision")


async def test_a_new_leader_does_not_hold_an_edit_back_for_the_mistake_before_it():
    async def refuse_the_status(method, path):
        if path.partition("?")[0].endswith("/c/status"):
            raise KubeError(503, "etcd has no leader")

    async with running_scene() as scene:
        scene.put_service("c", model=TWO_GPUS)
        await put_pod(scene, exited(os.EX_DATAERR, POINTER))
        await scene.until(lambda: POINTER in str(scene.status("c")), "the mistake")
        mistaken, before = checks(scene), scene.api.before_request
        scene.api.before_request = refuse_the_status
        scene.put_service("c", uri="s3://models/other", model=TWO_GPUS)
        await scene.until(lambda: checks(scene) not in ([], mistaken), "the edit's check")
        scene.give_lease_to("another")
        await scene.until(lambda: not scene.loop.states["n/c"].is_leader, "a standby", 20)
        assert POINTER in str(scene.status("c"))
        scene.api.before_request = before
        scene.give_lease_to("")
        await scene.until(lambda: scene.deployment("c"), "the revision", 3 * PATIENCE_S)


async def test_the_revision_before_a_mistaken_edit_serves_on_and_the_next_edit_has_its_own_check():
    async with running_scene() as scene:
        before = scene.status("a")["components"]
        scene.put_service("a", model=TWO_GPUS, metadata=KEYED)
        await scene.until(lambda: reason(scene, "a", "LatestDeploymentReady"), "the status")
        assert scene.status("a")["modelStatus"] == {
            "transitionStatus": "InProgress",
            "states": {"activeModelState": "Loaded"},
        }
        await put_pod(scene, exited(os.EX_DATAERR, POINTER))
        await scene.until(lambda: POINTER in str(scene.status("a")), "the mistake")
        assert (reason(scene, "a", "Ready"), scene.status("a")["components"]) == (None, before)
        assert len(scene.routes[0].endpoints) == 1

        mistaken = checks(scene)
        scene.put_service("a", uri="s3://models/other", model=TWO_GPUS, metadata=KEYED)
        await scene.until(lambda: POINTER not in str(scene.status("a")), "the next check")
        assert len(checks(scene)) == 1
        assert checks(scene) != mistaken
        scene.put_service("a", metadata=KEYED)
        await scene.until(lambda: not checks(scene), "the check to go with its edit")


async def test_only_a_check_that_passes_undoes_a_mistake_and_an_evicted_pod_has_no_say():
    async with running_scene() as scene:
        scene.put_service("c", model=TWO_GPUS)
        await put_pod(scene, exited(os.EX_DATAERR, POINTER))
        await scene.until(lambda: POINTER in str(scene.status("c")), "the mistake")
        for status in (exited(1, "the store is away"), exited(137) | {"phase": "Failed"}):
            await put_pod(scene, status)
            await asyncio.sleep(2 * PATIENCE_S)
            assert (scene.deployment("c"), reason(scene, "c", "Ready")) == (None, "InvalidModel")
        await put_pod(scene, exited(os.EX_DATAERR, POINTER) | {"phase": "Failed"})
        await put_pod(scene, exited(0), "successor")
        await scene.until(lambda: scene.deployment("c"), "the revision")


async def test_a_held_edit_leaves_the_prefetch_alone_and_a_stop_removes_both():
    async with running_scene() as scene:
        put_node(scene, "one", 8)
        scene.put_service("c", model=TWO_GPUS, metadata=PREFETCH, minReplicas=0)
        await put_pod(scene, exited(0))
        await scene.until(lambda: prefetch_nodes(scene) and not checks(scene), "a prefetch")
        edit = {"uri": "s3://models/typo", "model": TWO_GPUS, "minReplicas": 0}
        scene.put_service("c", metadata=PREFETCH, **edit)
        await put_pod(scene, exited(os.EX_DATAERR, POINTER))
        await scene.until(lambda: POINTER in str(scene.status("c")), "the mistake")

        def with_typo():
            deployments = (o for o in scene.api.objects.values() if o.get("kind") == "Deployment")
            return [o for o in deployments if "typo" in str(o)]

        assert with_typo() == checks(scene)
        stop = {"annotations": PREFETCH["annotations"] | {"serving.kserve.io/stop": "true"}}
        scene.put_service("c", metadata=stop, **edit)
        await scene.until(lambda: not prefetch_nodes(scene) and not with_typo(), "both to go")


async def test_a_hiccup_of_the_api_server_does_not_skip_the_check():
    failures = [KubeError(503, "etcd has no leader")]

    async def fail_once(method, path):
        if "-check-" in path and failures:
            raise failures.pop()

    async with running_scene() as scene:
        scene.api.before_request = fail_once
        scene.put_service("c", model=TWO_GPUS)
        await scene.until(lambda: checks(scene), "the check")
        assert (failures, scene.deployment("c")) == ([], None)


@pytest.mark.parametrize("status", [exited(1, "access denied"), exited(2), UNSCHEDULABLE])
async def test_a_check_that_cannot_tell_holds_nothing_back(status):
    async with running_scene() as scene:
        scene.put_service("c", model=TWO_GPUS)
        await put_pod(scene, status)
        await scene.until(lambda: scene.deployment("c") and not checks(scene), "the revision")


async def test_a_check_without_a_result_is_given_up():
    async with running_scene() as scene:
        scene.put_service("c", model=TWO_GPUS, minReplicas=0)
        await asyncio.sleep(PATIENCE_S - 5)
        assert (scene.deployment("c"), reason(scene, "c", "Ready")) == (None, "ListingModel")
        await scene.until(lambda: scene.deployment("c") and not checks(scene), "its end", 10)


@pytest.mark.parametrize("refused", ["-check-", "c-predictor-"])
async def test_a_refusal_by_the_cluster_does_not_start_check_after_check(refused):
    async def refuse(method, path):
        if refused in path and method != "GET":
            raise KubeError(403, "a policy forbids it")

    async with running_scene() as scene:
        scene.api.before_request = refuse
        scene.put_service("c", model=TWO_GPUS)
        if refused == "-check-":
            await scene.until(lambda: scene.deployment("c"), "the revision")
        else:
            await put_pod(scene, exited(0))
            await scene.until(lambda: "forbids" in str(scene.status("c")), "the refusal")
        await asyncio.sleep(3)
        assert not [path for path in await scene.writes_during(30) if "-check-" in path]
