"""The gateways' count: it follows their load between bounds, and no install undoes it."""

from contextlib import ExitStack, contextmanager

import httpx
import pytest
import yaml

from tests.testbed import controlplane
from tests.testbed.cluster_client import AUTOSCALERS, GATEWAYS, INSTALL, SYSTEM
from tests.testbed.product import metric
from tests.testbed.services import SLOW_TOKENS, names, synthetic
from tests.testbed.streams import open_stream, steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
DEPLOYMENT = "deployment/headrace-gateway"


def install(cluster, *options):
    done = cluster.headrace("install", *options)
    assert done.returncode == 0, done.stderr + cluster.report()


def count(cluster):
    return cluster.get(SYSTEM, DEPLOYMENT)["spec"]["replicas"]


def events(cluster):
    found = cluster.get(SYSTEM, "events", "--field-selector=source=headrace-autoscaler")
    return "\n".join(f"{event['reason']} {event['message']}" for event in found)


def leader_metric(cluster, name, **labels):
    urls = [f"http://{pod['status']['podIP']}:8081" for pod in cluster.pods(SYSTEM, AUTOSCALERS)]
    (leader,) = (url for url in urls if metric(url, "headrace_autoscaler_leader"))
    return metric(leader, f"headrace_autoscaler_{name}", **labels)


@contextmanager
def stream_through(pod, model):
    url = f"http://{pod['status']['podIP']}:8080"
    with httpx.Client(base_url=url, timeout=180) as http, open_stream(http, model) as stream:
        yield stream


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


def test_an_upgrade_keeps_the_count_that_the_release_applied(tmp_path):
    with controlplane.running(tmp_path) as cluster:
        # No pod runs on this image, so no autoscaler could put a wrong count right.
        options = [*INSTALL, "--image=localhost/absent:1", "--no-wait"]
        objects = list(yaml.safe_load_all(cluster.headrace(*options, "--dry-run").stdout))
        for item in objects:
            if item["kind"] == "Deployment":
                item["spec"]["replicas"] = 2
        text = yaml.safe_dump_all(objects)
        cluster.kubectl("apply", "--server-side", "--field-manager=headrace", "-f-", input=text)
        for _ in range(2):
            assert cluster.headrace(*options).returncode == 0
            assert count(cluster) == 2
