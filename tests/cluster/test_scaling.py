"""Scaling, and the loss of what does the scaling, on a real cluster."""

from contextlib import contextmanager

import pytest

from tests.cluster.conftest import names, synthetic
from tests.testbed.kube import SYSTEM
from tests.testbed.streams import assert_finished, open_stream, steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
# Slow tokens, since the node, the clients and eight replicas share two cores.
SLOW = {"args": ['--profile={"step_s": 0.25}']}


def users(cluster, namespace, count):
    return steady_streams(cluster.openai, count, f"{namespace}/demo", max_tokens=12)


def scaling_events(cluster, namespace):
    events = cluster.get(
        namespace, "events", "--field-selector=involvedObject.kind=InferenceService"
    )
    return [
        e["message"]
        for e in events
        if e["involvedObject"]["name"] == "demo" and e["type"] == "Normal"
    ]


def test_replicas_follow_steady_streams_and_another_service_sleeps_and_wakes(cluster, namespace):
    service = synthetic(model=SLOW, minReplicas=2, maxReplicas=8, scaleTarget=5)
    cluster.apply(namespace, service, synthetic("sleeper", minReplicas=0))
    cluster.wait_for(namespace, ready=2)
    cluster.wait_for(namespace, "sleeper", desired=0)
    ask = {"model": f"{namespace}/sleeper", "prompt": "a"}
    assert cluster.http.post("/v1/completions", json=ask).status_code == 200

    with users(cluster, namespace, 23) as first:
        cluster.wait_for(namespace, ready=5)
        enough = len(first.answers) + 5 * 23
        wait_until(lambda: len(first.answers) > enough)
        assert len(cluster.pods(namespace, "headrace.dev/service=demo")) == 5
        with users(cluster, namespace, 37) as more:
            cluster.wait_for(namespace, ready=8)
    cluster.wait_for(namespace, ready=2, desired=2, draining=0)
    assert first.failures == more.failures == []
    assert any(
        "-> 8 replicas: " in event and "target of 5" in event
        for event in scaling_events(cluster, namespace)
    )

    cluster.wait_for(namespace, "sleeper", replicas=[])
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", "isvc/sleeper")
    by_host = {"host": f"sleeper-predictor.{namespace}"}
    assert (
        cluster.http.post("/v1/completions", json={"prompt": "a"}, headers=by_host).status_code
        == 200
    )


@pytest.mark.slow
def test_the_busy_pod_stays_and_any_pod_drains_safely(cluster, namespace):
    cluster.apply(namespace, synthetic(minReplicas=3))
    cluster.wait_for(namespace, ready=3)
    with open_stream(cluster.http, f"{namespace}/demo", max_tokens=1200) as rest:
        for _ in range(100):  # two seconds of it, by which time both autoscalers have seen it
            next(rest)
        (busy,) = (r["id"] for r in cluster.status(namespace)["replicas"] if r["running"])
        cluster.apply(namespace, synthetic(minReplicas=1))
        wait_until(lambda: len(cluster.pods(namespace)) == 1)
        assert names(cluster.pods(namespace)) == {busy}
        cluster.kubectl("delete", "-n", namespace, "pod", busy, "--wait=false")
        assert_finished(rest)


def leader(cluster):
    return cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"]["holderIdentity"]


@contextmanager
def same_pods_throughout(cluster, namespace):
    def running():
        pods = cluster.pods(namespace)
        return {
            (p["metadata"]["uid"], p["status"]["containerStatuses"][0]["restartCount"])
            for p in pods
        }

    before = running()
    yield
    assert running() == before


@pytest.mark.slow
def test_it_survives_its_leader_and_the_api_server(cluster, namespace):
    cluster.apply(namespace, synthetic(model=SLOW, maxReplicas=8, scaleTarget=5))
    cluster.wait_for(namespace, ready=1)
    with users(cluster, namespace, 13) as first:
        cluster.wait_for(namespace, ready=3)
        with same_pods_throughout(cluster, namespace):
            killed = leader(cluster)
            (container,) = cluster.get(SYSTEM, "pod", killed.partition("_")[0])["status"][
                "containerStatuses"
            ]
            cluster.script(
                "ctr", "task", "kill", "-s", "KILL", container["containerID"].partition("//")[2]
            )
            wait_until(lambda: leader(cluster) != killed, "a new leader")

            def api_answers():
                return cluster.kubectl("get", "--raw", "/readyz", check=False).returncode == 0

            cluster.script("bounce")
            wait_until(lambda: not api_answers())
            wait_until(api_answers)
            renewed = cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"]
            wait_until(
                lambda: cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"] != renewed
            )
        with users(cluster, namespace, 5) as more:
            cluster.wait_for(namespace, ready=4)
        assert "ScaledDown" not in cluster.kubectl("get", "-n", namespace, "events").stdout
    cluster.wait_for(namespace, ready=1)
    assert first.failures == more.failures == []


@pytest.mark.slow
def test_an_upgrade_restarts_no_model_pod_and_fails_no_request(cluster, namespace):
    cluster.script("ctr", "images", "tag", "localhost/headrace:test", "localhost/headrace:next")
    cluster.apply(namespace, synthetic(model=SLOW, minReplicas=2))
    cluster.wait_for(namespace, ready=2)
    old = names(cluster.get(SYSTEM, "pods"))
    with users(cluster, namespace, 8) as streams, same_pods_throughout(cluster, namespace):
        upgrade = ["install", "--image=localhost/headrace:next", "--toleration=new:NoSchedule"]
        assert cluster.headrace(*upgrade).returncode == 0
        wait_until(lambda: not old & names(cluster.get(SYSTEM, "pods")), "the old release to end")
        assert leader(cluster).partition("_")[0] not in old
    assert streams.failures == []

    cluster.apply(namespace, synthetic("later"))
    (pod,) = wait_until(lambda: cluster.pods(namespace, "headrace.dev/service=later"))
    assert pod["spec"]["containers"][0]["image"] == "localhost/headrace:next"
    assert "new" in [toleration["key"] for toleration in pod["spec"]["tolerations"]]
    assert "AWS_EC2_METADATA_DISABLED" in str(pod["spec"]), "settings outlive an upgrade"
