"""A node that is drained, and one that is lost, under streaming load."""

import threading
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.testbed import kube
from tests.testbed.cluster_client import GATEWAYS, SYSTEM, pod_url
from tests.testbed.pool import Pool
from tests.testbed.services import names, synthetic
from tests.testbed.streams import steady_streams
from tests.testbed.two_nodes import FAST_TOKENS, cordoned, nodes_of
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.slow
SLOW_START = {"args": ['--profile={"step_s": 0.1, "start_s": 20}']}
GANG = {"workerSpec": {"tensorParallelSize": 2, "pipelineParallelSize": 2}}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    kube.require_tools()
    return kube.build_images(tmp_path_factory.mktemp("images"), "slim")


@pytest.fixture
def pool(cluster, namespace):
    """Puts a gateway and the leading autoscaler on node2, and one of each on node1."""
    cluster.kubectl("rollout", "status", "-n", SYSTEM, "deployment")
    for name in ("headrace-gateway", "headrace-autoscaler"):
        pods = cluster.pods(SYSTEM, f"app.kubernetes.io/name={name}")
        if len(set(nodes_of(pods))) == 1:
            with cordoned(cluster, nodes_of(pods)[0]):
                cluster.kubectl("delete", "pod", "-n", SYSTEM, pods[0]["metadata"]["name"])
    cluster.kubectl("rollout", "status", "-n", SYSTEM, "deployment")
    pool = Pool(cluster, namespace)

    def leads_on_node2():
        """Deletes a leader on node1. Its successor there may win the Lease again."""
        if nodes_of([leader := wait_until(pool.leader, "a leader")]) == ["node2"]:
            return True
        with cordoned(cluster, "node2"):
            cluster.kubectl("delete", "pod", "-n", SYSTEM, leader["metadata"]["name"])
        cluster.kubectl("rollout", "status", "-n", SYSTEM, "deployment")
        return False

    wait_until(leads_on_node2, "the leader to be on node2")
    yield pool
    cluster.kubectl("uncordon", "node2")


def start_services(pool, model):
    """Starts `lone` on node2, and `pair` and the gang `spanning` on both nodes."""
    with cordoned(pool.cluster, "node1"):
        pool.apply(synthetic("lone", model=model))
        wait_until(lambda: nodes_of(pool.pods("lone")) == ["node2"], "lone to be scheduled")
    pool.apply(
        synthetic("pair", model=FAST_TOKENS, minReplicas=2),
        synthetic("spanning", model=model, **GANG),
    )
    for name, count in {"lone": 1, "pair": 2, "spanning": 1}.items():
        pool.wait_for(name, ready=count)
    assert nodes_of(pool.pods("pair")) == nodes_of(pool.pods("spanning")) == ["node1", "node2"]
    return ["lone", "pair", "spanning"]


@contextmanager
def no_answer_lost(client, namespace, services):
    """Streams from each service meanwhile, and asserts that its answers are whole and the same."""
    with ExitStack() as stack:
        results = {
            name: stack.enter_context(steady_streams(client, 2, f"{namespace}/{name}"))
            for name in services
        }
        wait_until(lambda: all(r.answers or r.failures for r in results.values()), "first answers")
        yield results
    assert {name: r.failures for name, r in results.items() if r.failures} == {}
    assert [len(set(result.answers)) for result in results.values()] == [1] * len(services)


@contextmanager
def watching_readiness(cluster, namespace, services):
    """Yields the set of the services that a gateway has, at some time, had no replica for."""
    unready, done = set(), threading.Event()

    def watch():
        while not done.wait(0.25):
            for name in services:
                if not cluster.http.get(f"/v1/models/{namespace}/{name}").json()["ready"]:
                    unready.add(name)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield unready
        assert watcher.is_alive()
    finally:
        done.set()
        watcher.join()


def test_a_drained_node_leaves_no_service_without_a_replica(cluster, namespace, pool):
    services = start_services(pool, SLOW_START)
    with (
        no_answer_lost(cluster.openai, namespace, services),
        watching_readiness(cluster, namespace, services) as unready,
    ):
        cluster.kubectl("drain", "node2", "--delete-emptydir-data")
        for name in services:
            pool.wait_for(name, starting=0, draining=0)
    assert unready == set()
    assert nodes_of(cluster.get(namespace, "pods")) == ["node1"] * 5


def test_a_lost_node_s_replicas_are_replaced_before_a_request_times_out(cluster, namespace, pool):
    services = start_services(pool, FAST_TOKENS)
    pool.apply(synthetic("asleep", model=FAST_TOKENS, minReplicas=0))
    pool.wait_for("asleep", desired=0, replicas=[])
    # The streams of a gateway that is lost are cut, so these go to the one that stays.
    (gateway,) = [pod for pod in cluster.pods(SYSTEM, GATEWAYS) if nodes_of([pod]) == ["node1"]]
    client = openai.OpenAI(base_url=f"{pod_url(gateway, 8080)}/v1", api_key="none", max_retries=0)

    def ready_on_node1():
        pods = [pod for pod in cluster.pods(namespace) if nodes_of([pod]) == ["node1"]]
        return sum(c["ready"] for pod in pods for c in pod["status"].get("containerStatuses", []))

    with no_answer_lost(client, namespace, services) as results:
        cluster.script("stop-node", "node2")
        wait_until(lambda: ready_on_node1() >= 5, "five pods to be ready on node1")
        answered = {name: len(result.answers) for name, result in results.items()}
        wait_until(lambda: all(len(results[n].answers) > answered[n] for n in services), "answers")
    # What is left on the dead node counts for nothing, and its silent gateway wakes no service.
    expected = {"lone": (1, 0), "pair": (2, 0), "spanning": (1, 4), "asleep": (0, 0)}

    def replicas_and_gpus():
        statuses = {name: cluster.status(namespace, name) for name in expected}
        return {name: (len(s["replicas"]), s["gpus"]) for name, s in statuses.items()}

    wait_until(lambda: replicas_and_gpus() == expected, f"the replicas and GPUs {expected}")

    successors = names(cluster.pods(namespace))
    cluster.script("start-node", "node2")
    wait_until(lambda: names(cluster.get(namespace, "pods")) == successors, "its pods to go")
    cluster.kubectl("rollout", "status", "-n", SYSTEM, "deployment")
