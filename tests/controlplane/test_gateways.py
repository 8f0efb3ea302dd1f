"""The gateways' count: it follows their load between bounds, and no install undoes it."""

from contextlib import ExitStack

import httpx
import pytest
import yaml

from tests.testbed import controlplane
from tests.testbed.cluster_client import AUTOSCALERS, GATEWAYS, INSTALL, SYSTEM
from tests.testbed.gateway_scaling import (
    DEPLOYMENT,
    MEMORY_LIMIT_BYTES,
    assert_gateways_follow_their_memory,
    count,
    events,
    install,
    scaling_by_memory,
    stream_through,
)
from tests.testbed.product import metric
from tests.testbed.services import SLOW_TOKENS, names, synthetic
from tests.testbed.streams import steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.slow


def leader_metric(cluster, name, **labels):
    urls = [f"http://{pod['status']['podIP']}:8081" for pod in cluster.pods(SYSTEM, AUTOSCALERS)]
    leader, *_ = wait_until(
        lambda: [url for url in urls if metric(url, "headrace_autoscaler_leader")], "a leader"
    )
    return metric(leader, f"headrace_autoscaler_{name}", **labels)


def test_the_count_follows_the_load_and_the_least_busy_gateway_drains(cluster, namespace):
    assert count(cluster) == 2 and "ScaledUp 1 -> 2 gateways: minGateways is 2" in events(cluster)
    cluster.apply(namespace, synthetic(), synthetic("slow", model=SLOW_TOKENS))
    cluster.wait_for(namespace, ready=1)
    # A target that a few streams exceed on any machine.
    install(cluster, "--max-gateways=3", "--gateway-cpu-percent=1")
    with steady_streams(cluster.openai, 8, f"{namespace}/demo") as streams:
        wait_until(lambda: count(cluster) == 3, "a third gateway")
        wait_until(lambda: "of one gateway's CPU, at a target of 1%" in events(cluster), "why")
        wait_until(lambda: leader_metric(cluster, "gateways", state="ready") == 3, "it to be ready")
    assert streams.failures == []

    cluster.wait_for(namespace, "slow", ready=1)
    # Left to itself, the ReplicaSet would remove the newest.
    oldest, *others = sorted(
        cluster.pods(SYSTEM, GATEWAYS), key=lambda pod: pod["metadata"]["creationTimestamp"]
    )
    with ExitStack() as stack:
        slow = f"{namespace}/slow"
        leaving = stack.enter_context(stream_through(oldest, slow))
        for pod in others * 2:
            stack.enter_context(stream_through(pod, slow))
        install(cluster, "--gateway-cpu-percent=100", "--gateway-scale-down-seconds=5")
        wait_until(lambda: len(cluster.pods(SYSTEM, GATEWAYS)) == 2, "a gateway to leave")
        assert names(cluster.pods(SYSTEM, GATEWAYS)) == names(others)
        wait_until(lambda: "ScaledDown 3 -> 2 gateways" in events(cluster), "the event")

        def stopped_listening():
            next(leaving)
            try:
                httpx.get(f"http://{oldest['status']['podIP']}:8080/health")
            except httpx.ConnectError:
                return True

        wait_until(stopped_listening, "the gateway to accept no more connections")
        assert all("choices" in next(leaving) for _ in range(200))
        assert cluster.status(namespace, "slow")["running"] == 5
        assert leader_metric(cluster, "gateways", state="draining") == 1
        assert leader_metric(cluster, "desired_gateways", reason="minimum") == 2
    cluster.wait_until_gone(SYSTEM, names([oldest]))


def test_memory_adds_a_gateway_and_one_leaves_without_cutting_a_stream(cluster, namespace):
    # These pods are plain processes, with no cgroup to read a limit from.
    path = "/spec/template/spec/containers/0/args/-"
    limit = {"op": "add", "path": path, "value": f"--gateway-memory={MEMORY_LIMIT_BYTES}"}
    with scaling_by_memory(cluster, limit):
        assert_gateways_follow_their_memory(cluster, namespace)


def test_equal_bounds_fix_the_count_and_applying_again_leaves_it(cluster):
    install(cluster, "--min-gateways=3", "--max-gateways=3")
    pods = names(cluster.pods(SYSTEM, GATEWAYS))
    generation = cluster.get(SYSTEM, DEPLOYMENT)["metadata"]["generation"]
    install(cluster)
    objects = cluster.headrace("install", "--dry-run").stdout
    cluster.kubectl("apply", "--server-side", "--field-manager=gitops", "-f-", input=objects)
    assert cluster.get(SYSTEM, DEPLOYMENT)["metadata"]["generation"] == generation
    assert len(pods) == 3 and names(cluster.pods(SYSTEM, GATEWAYS)) == pods

    refused = cluster.headrace("install", "--max-gateways=2")
    assert (refused.returncode, "less than minGateways" in refused.stderr) == (2, True)
    install(cluster, "--min-gateways=", "--max-gateways=1")
    assert count(cluster) == 1


def test_an_upgrade_keeps_the_count_that_the_release_applied_or_the_user_chose(tmp_path):
    # No pod runs on this image, so no autoscaler could put a wrong count right.
    options = [*INSTALL, "--image=localhost/absent:1", "--no-wait"]

    def install_as_the_release(replicas):
        text = yaml.safe_dump_all(released)
        apply = ["apply", "--server-side", "--force-conflicts", "--field-manager=headrace"]
        cluster.kubectl("delete", "-n", SYSTEM, DEPLOYMENT, "--ignore-not-found")
        cluster.kubectl(*apply, "-f-", input=text)
        if replicas != 2:
            cluster.kubectl("scale", "-n", SYSTEM, DEPLOYMENT, f"--replicas={replicas}")

    def upgrade(*more_options):
        install(cluster, *options[1:], *more_options)
        stored = cluster.get(SYSTEM, "configmap/headrace-settings")["data"]["settings.yaml"]
        return count(cluster), {k: v for k, v in yaml.safe_load(stored).items() if "Gateway" in k}

    with controlplane.running(tmp_path) as cluster:
        released = list(yaml.safe_load_all(cluster.headrace(*options, "--dry-run").stdout))
        for item in released:
            if item["kind"] == "Deployment":
                item["spec"]["replicas"] = 2
                item["metadata"]["labels"].pop("app.kubernetes.io/managed-by", None)

        install_as_the_release(2)
        assert upgrade() == (2, {})
        # From here on the count is the autoscaler's, and no longer taken for the user's choice.
        cluster.kubectl("scale", "-n", SYSTEM, DEPLOYMENT, "--replicas=5")
        assert upgrade() == (5, {})

        install_as_the_release(12)
        assert "minGateways: 12" in cluster.headrace(*options, "--dry-run").stdout
        assert upgrade() == upgrade() == (12, {"minGateways": 12})

        install_as_the_release(12)
        assert upgrade("--max-gateways=4") == (12, {"maxGateways": 4})

        install_as_the_release(3)
        cluster.kubectl("autoscale", "-n", SYSTEM, DEPLOYMENT, "--min=3", "--max=9")
        assert upgrade() == (3, {"scaleGateways": False})
        assert upgrade("--scale-gateways") == (3, {})
