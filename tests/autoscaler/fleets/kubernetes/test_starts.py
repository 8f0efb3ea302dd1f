"""Tests what the status says of a start: its parts, a pull's wait, and an eviction."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from autoscaler.fleets.kubernetes.evictions import eviction_problem
from autoscaler.fleets.kubernetes.replicas import pod_replica
from headrace_core.kube.client import PODS
from headrace_core.kube.pods import condition
from serve.protocol import ReplicaStatus, StartTimes
from tests.autoscaler.fleets.kubernetes.test_fleet import running_scene

LOW_ON_DISK = "The node was low on resource: ephemeral-storage. Threshold quantity: 10Gi. "


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(created_s=0, placed_s=None, started_s=None, restarts=0, ready=False):
    container = {"name": "c", "ports": [{"name": "replica", "containerPort": 1}]}
    spec, status = {"containers": [container]}, {"conditions": []}
    if placed_s is not None:
        spec["nodeName"] = "n"
        status["conditions"] = [
            {"type": "PodScheduled", "status": "True", "lastTransitionTime": at(placed_s)},
            {"type": "Ready", "status": str(ready), "lastTransitionTime": at(placed_s)},
        ]
    if started_s is not None:
        state = {"running": {"startedAt": at(started_s)}}
        status["containerStatuses"] = [{"name": "c", "restartCount": restarts, "state": state}]
    metadata = {"name": f"p{created_s}", "creationTimestamp": at(created_s)}
    return {"metadata": metadata, "spec": spec, "status": status}


def evicted(message, at_s):
    item = pod(placed_s=at_s)
    item["status"] |= {"phase": "Failed", "reason": "Evicted", "message": message}
    return item


@pytest.mark.parametrize(
    ("item", "waiting_s", "image_s"),
    [
        (pod(), 100, 0),
        (pod(placed_s=30), 30, 70),
        (pod(placed_s=30, started_s=75), 30, 45),
        (pod(placed_s=30, started_s=75, restarts=1), 0, 0),
    ],
)
def test_the_wait_for_a_node_and_for_the_image_are_added_to_a_start(item, waiting_s, image_s):
    reported = ReplicaStatus(start_times=StartTimes(waiting_s=2, pull_s=9))
    times = pod_replica(item, reported, now_s=100).status.start_times
    assert times == StartTimes(waiting_s=waiting_s + 2, image_s=image_s, pull_s=9)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (LOW_ON_DISK, "EvictedForDisk"),
        ("Pod ephemeral local storage usage exceeds the total limit of 1Gi.", "EvictedForDisk"),
        ('Usage of EmptyDir volume "headrace-cache" exceeds the limit "1Gi".', "EvictedForDisk"),
        ("Pod was rejected: The node had condition: [DiskPressure]. ", "EvictedForDisk"),
        ("The node was low on resource: memory.", "Evicted"),
    ],
)
def test_an_eviction_is_named_with_the_kubelet_s_words(message, reason):
    problem = eviction_problem([evicted("old", 5), evicted(message, 50)], [pod(60)], 1, now_s=70)
    assert problem.reason == reason
    assert message.strip(". ") in problem.message


def test_an_eviction_is_named_though_the_replica_drained_and_exited_with_zero():
    drained = pod(placed_s=50)
    drained["status"]["phase"] = "Succeeded"
    assert eviction_problem([drained], [pod(60)], 1, now_s=70).reason == "EvictedForDisk"
    disruption = {"type": "DisruptionTarget", "message": "The node was low on resource: memory."}
    drained["status"]["conditions"].append(disruption)
    assert "evicted: The node was low" in eviction_problem([drained], [], 1, now_s=70).message
    drained["metadata"]["deletionTimestamp"] = drained["metadata"]["creationTimestamp"]
    assert not eviction_problem([drained], [pod(60)], 1, now_s=70)


def test_an_eviction_is_forgotten_once_it_is_made_good_or_old():
    gone = [evicted(LOW_ON_DISK, 50)]
    older, later = (pod(created_s, placed_s=created_s, ready=True) for created_s in (1, 60))
    assert eviction_problem(gone, [older, pod(60)], 2, now_s=70)
    assert not eviction_problem(gone, [older], 1, now_s=70)
    assert not eviction_problem(gone, [later, pod(65)], 2, now_s=70)
    assert not eviction_problem(gone, [pod(9000)], 1, now_s=9001)


@pytest.mark.looptime
async def test_a_pod_that_was_evicted_for_disk_shows_in_the_status():
    async with running_scene() as scene:
        path = PODS.path("n", "a-pod")
        status = evicted(LOW_ON_DISK, time.time())["status"]
        scene.api.put(path, scene.api.objects[path] | {"status": status})
        await scene.until(lambda: "lastFailureInfo" in scene.status("a")["modelStatus"], "a fault")
        assert condition({"status": scene.status("a")}, "Ready")["reason"] == "EvictedForDisk"
        assert "low on resource: ephemeral-storage" in scene.loop.states["n/a"].problem

        # Its successor waits, since the node now has a taint. The eviction still leads.
        tainted = {"type": "PodScheduled", "status": "False", "message": "untolerated taint"}
        successor = scene.api.objects[path] | {"status": {"conditions": [tainted]}}
        scene.api.put(PODS.path("n", "successor"), successor)
        await scene.until(lambda: "taint" in scene.loop.states["n/a"].problem, "the successor")
        assert scene.loop.states["n/a"].problem.startswith("the pod a-pod was evicted for disk")
        await asyncio.sleep(2)
        assert await scene.writes_during(30) == []


@pytest.mark.looptime
async def test_the_status_has_a_pull_s_wait_and_then_the_parts_of_the_start():
    async with running_scene() as scene:
        scene.replica_status = ReplicaStatus(phase="pulling", pull_wait="S3 answered 503")
        scene.put_replica(ready="False")
        await scene.until(lambda: scene.status("a").get("pullWait"), "the wait", within_s=25)
        ready = condition({"status": scene.status("a")}, "Ready")
        assert (ready["reason"], ready["message"]) == (
            "WaitingForStore",
            "the pull waits: S3 answered 503",
        )
        scene.replica_status = scene.replica_status.model_copy(update={"pull_wait_s": 9})
        assert await scene.writes_during(10) == []

        times = StartTimes(pull_s=20.2, load_s=7, warm_up_s=31)
        scene.replica_status = ReplicaStatus(phase="ready", start_s=58.2, start_times=times)
        path, started = PODS.path("n", "a-pod"), pod(placed_s=1735689604, started_s=1735689609)
        running = scene.api.objects[path]
        running["spec"] |= {"nodeName": "n"}
        running["spec"]["containers"][0]["name"] = "c"
        started["status"]["conditions"][1]["status"] = "True"
        scene.api.put(path, running | {"status": running["status"] | started["status"]})
        await scene.until(lambda: "lastStart" in scene.status("a"), "the start's parts")
        expected = {
            "waitingSeconds": 4,
            "imageSeconds": 5,
            "pullSeconds": 20,
            "loadSeconds": 7,
            "warmUpSeconds": 31,
        }
        assert scene.status("a")["lastStart"] == expected
        assert "pullWait" not in scene.status("a")
        await asyncio.sleep(2)
        assert await scene.writes_during(70) == []
        scene.api.remove(path)
        await scene.until(lambda: not scene.status("a")["readyReplicas"], "no replica")
        assert scene.status("a")["lastStart"] == expected
