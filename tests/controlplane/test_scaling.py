"""Scaling, and the failover of the autoscaler's leader."""

from contextlib import contextmanager
from functools import partial

import pytest

from manifests.parse.merge import env_items
from tests.testbed import compiling_vllm
from tests.testbed.cluster_client import AUTOSCALERS, SYSTEM, pod_url
from tests.testbed.product import manifest, metric
from tests.testbed.proxy import proxy_to
from tests.testbed.services import SLOW_TOKENS, names, no_pod_restarted, synthetic, users
from tests.testbed.siblings import shard
from tests.testbed.streams import assert_finished, open_stream
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


def scaling_events(cluster, namespace):
    selector = "involvedObject.kind=InferenceService,involvedObject.name=demo,type=Normal"
    return [e["message"] for e in cluster.get(namespace, "events", f"--field-selector={selector}")]


def test_replicas_follow_steady_streams_and_another_service_sleeps_and_wakes(cluster, namespace):
    service = synthetic(model=SLOW_TOKENS, minReplicas=2, maxReplicas=8, scaleTarget=5)
    cluster.apply(namespace, service, synthetic("sleeper", minReplicas=0))
    cluster.wait_for(namespace, ready=2)
    cluster.wait_for(namespace, "sleeper", desired=0)
    ask = {"model": f"{namespace}/sleeper", "prompt": "a"}
    assert cluster.http.post("/v1/completions", json=ask).status_code == 200

    with users(cluster, namespace, 23) as first:
        cluster.wait_for(namespace, ready=5)
        enough = len(first.answers) + 5 * 23
        wait_until(lambda: len(first.answers) > enough, "five more answers for each user")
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
    cluster.wait_for_condition(namespace, "Ready", "isvc/sleeper")
    by_host = {"host": f"sleeper-predictor.{namespace}"}
    answer = cluster.http.post("/v1/completions", json={"prompt": "a"}, headers=by_host)
    assert answer.status_code == 200


def test_the_busy_pod_stays_and_any_pod_drains_safely(cluster, namespace):
    def busy_replicas(autoscaler):
        answer = cluster.http.get(f"{pod_url(autoscaler, 8081)}/status/{namespace}/demo")
        return [r["id"] for r in answer.raise_for_status().json()["replicas"] if r["running"]]

    cluster.apply(namespace, synthetic(minReplicas=3))
    cluster.wait_for(namespace, ready=3)
    with open_stream(cluster.http, f"{namespace}/demo", max_tokens=1200) as rest:
        for pod in cluster.pods(SYSTEM, AUTOSCALERS):
            (busy,) = wait_until(partial(busy_replicas, pod), "an autoscaler to see the stream")
        cluster.apply(namespace, synthetic(minReplicas=1))
        wait_until(lambda: len(cluster.pods(namespace)) == 1, "one pod to be left")
        assert names(cluster.pods(namespace)) == {busy}
        cluster.kubectl("delete", "-n", namespace, "pod", busy, "--wait=false")
        assert_finished(rest)


@pytest.mark.slow
def test_a_learnt_capacity_outlives_every_autoscaler(cluster, namespace):
    def stored():
        return cluster.get(namespace, "isvc", "demo")["status"].get("learnt")

    def holder():
        return cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"].get("holderIdentity")

    def restored():
        objective = cluster.status(namespace).get("objective")
        return objective if objective and objective["capacity"] else None

    def service(tpot):
        model = {"args": ['--profile={"step_s": 0.01, "step_per_sequence_s": 0.02}']}
        return synthetic(annotations={"headrace.dev/slo-tpot": tpot}, model=model)

    cluster.apply(namespace, service("200ms"))
    cluster.wait_for(namespace, ready=1)
    with no_pod_restarted(cluster, namespace):
        with users(cluster, namespace, 3):
            wait_until(stored, "a capacity in the status")
        (replica,) = cluster.status(namespace)["replicas"]
        timings_url = f"{replica['url']}/status?timings=true"
        wait_until(lambda: not cluster.http.get(timings_url).json()["timings"], "no more timings")
        # The standby has learnt the same for itself, so both must go.
        leader = holder()
        cluster.kubectl("delete", "pods", "-n", SYSTEM, "-l", AUTOSCALERS)
        wait_until(lambda: holder() not in (leader, "", None), "a new leader")
        learnt = stored()
        objective = wait_until(restored, "the new autoscalers' first decision")
        assert objective["capacity"] == pytest.approx(learnt["capacity"], abs=0.01)
        assert (objective["attainment"], stored()) == (None, learnt)

        cluster.apply(namespace, service("5ms"))
        with users(cluster, namespace, 3):
            wait_until(lambda: "bestTpotSeconds" in stored(), "the new leader to store its finding")
        warnings = cluster.get(namespace, "isvc", "demo")["status"]["warnings"]
        assert "no number of replicas can meet" in warnings[-1]


@pytest.mark.slow
def test_it_survives_its_leader_and_the_api_server(cluster, namespace):
    def lease():
        return cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"]

    def leaders():
        return [
            pod
            for pod in autoscalers
            if metric(f"http://{pod['status']['podIP']}:8081", "headrace_autoscaler_leader")
        ]

    autoscalers = cluster.pods(SYSTEM, AUTOSCALERS)
    cluster.apply(namespace, synthetic(model=SLOW_TOKENS, maxReplicas=8, scaleTarget=5))
    cluster.wait_for(namespace, ready=1)
    with users(cluster, namespace, 13) as first:
        cluster.wait_for(namespace, ready=3)
        with no_pod_restarted(cluster, namespace):
            killed, (leader,) = lease()["holderIdentity"], leaders()
            cluster.process_of(leader).kill()
            wait_until(lambda: lease()["holderIdentity"] != killed, "a new leader")
            wait_until(leaders, "the new leader to say so")

            with cluster.api_server_down():
                wait_until(lambda: not leaders(), "the leader to step down, unable to renew")
            renewed = lease()
            wait_until(lambda: lease() != renewed, "a renewal of the Lease")
        with users(cluster, namespace, 5) as more:
            cluster.wait_for(namespace, ready=4)
        assert "ScaledDown" not in cluster.kubectl("get", "-n", namespace, "events").stdout
    cluster.wait_for(namespace, ready=1)
    assert first.failures == more.failures == []


@contextmanager
def roomier_node(cluster):
    """Adds a node that the scheduler would otherwise choose, for a pod that tolerates it."""
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "roomy", "labels": {"kubernetes.io/hostname": "roomy"}},
        "spec": {"taints": [{"key": "roomy", "effect": "NoSchedule"}]},
        "status": {"capacity": {"cpu": "640", "memory": "2560Gi", "pods": "110"}},
    }
    cluster.apply("default", node)
    try:
        yield
    finally:
        cluster.kubectl("delete", "node", "roomy")


def test_a_model_at_zero_is_prefetched_and_its_pods_take_from_each_other(
    cluster, namespace, bucket, tmp_path
):
    files = {"config.json": b"{}", "model.safetensors": shard(20 << 20)}
    bucket.put({f"m/{name}": content for name, content in files.items()})
    with proxy_to(bucket.server.port) as store:
        env = bucket.server.env | compiling_vllm.install(tmp_path)
        env["AWS_ENDPOINT_URL"] = f"http://{store.address}"
        env["HEADRACE_VLLM"] = f"/proc/self/root{env['HEADRACE_VLLM']}"  # not the pod's own /tmp
        model = {"image": "localhost/headrace:test", "env": env_items(env)}
        model["resources"] = {"requests": {"cpu": "20"}}
        annotations = {"headrace.dev/engine": "vllm", "headrace.dev/prefetch-nodes": "1"}

        def scale_to(replicas):
            metadata, bounds = {"annotations": annotations}, {"minReplicas": replicas}
            bounds["tolerations"] = [{"key": "roomy", "operator": "Exists"}]
            body = manifest("demo", bucket.uri("m"), model, metadata, maxReplicas=2, **bounds)
            cluster.apply(namespace, body)
            return cluster.wait_for(namespace, ready=replicas, prefetch=prefetched)["replicas"]

        prefetched = {"wanted": 1, "nodes": ["node1"], "problem": ""}
        assert scale_to(0) == []
        store.bytes_down = 0
        with roomier_node(cluster):  # on which no pod would ever start
            (first,) = scale_to(1)
        replicas = scale_to(2)
    assert store.bytes_down < 100_000
    assert [r["sibling_bytes"] for r in replicas] == [sum(map(len, files.values()))] * 2
    logs = {r["id"]: (cluster.folder / "pods" / namespace / r["id"] / "log") for r in replicas}
    assert [id for id, log in logs.items() if "compiling " in log.read_text()] == [first["id"]]
    assert cluster.get(namespace, "isvc", "demo")["status"]["prefetchedNodes"] == ["node1"]
