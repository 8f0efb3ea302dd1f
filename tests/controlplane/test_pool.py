"""More models than GPUs, with the real scheduler."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.testbed import pool as scenarios
from tests.testbed.cluster_client import SYSTEM
from tests.testbed.listing_check import a_mistake_is_named_before_a_gpu_is_held
from tests.testbed.pool import Pool, model
from tests.testbed.services import names
from tests.testbed.streams import assert_finished, open_stream
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture
def pool(cluster, namespace):
    return Pool(cluster, namespace)


def test_idle_replicas_give_way(pool):
    scenarios.idle_replicas_give_way(pool, gpus_each=2)


@pytest.mark.slow
def test_a_wait_is_told_and_neither_billed_nor_taken_for_a_start(pool):
    scenarios.a_wait_is_told_and_neither_billed_nor_taken_for_a_start(pool)


@pytest.mark.slow
def test_what_cannot_fit_holds_nothing_and_says_so(pool, tmp_path):
    scenarios.what_cannot_fit_holds_nothing_and_says_so(pool, tmp_path)


def test_a_new_leader_finishes_a_hand_over_and_the_victim_drains(pool):
    cluster, namespace = pool.cluster, pool.namespace

    def nominations():
        return cluster.get(namespace, "isvc", "urgent")["status"].get("gpus", {}).get("nominations")

    def holder():
        return cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"].get("holderIdentity")

    pool.apply(scenarios.HIGH, model("victim", 8), model("urgent", 8, priorityClassName="high"))
    with (
        open_stream(cluster.http, f"{namespace}/victim", max_tokens=120) as rest,
        ThreadPoolExecutor() as threads,
    ):
        answer = threads.submit(pool.ask, "urgent")
        wait_until(nominations, "the hand-over to be stored")
        pool.wait_for("victim", draining=1)
        queued = threads.submit(pool.ask, "victim")  # it needs a replacement from now on
        killed = holder()
        cluster.process_of(pool.leader()).kill()
        wait_until(lambda: holder() != killed, "a new leader")
        assert_finished(rest)
        assert answer.result().status_code == 200
        assert not queued.done()
        assert queued.result().status_code == 200
    assert pool.events("Preempted") == []
    assert sorted(name for name, _ in pool.events("GaveWay")) == ["urgent", "victim"]


@pytest.mark.slow
def test_a_quota_is_shared_too(pool):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "team"}}
    quota["spec"] = {"hard": {"requests.nvidia.com/gpu": "2"}}
    pool.apply(quota, model("first", 2), model("second", 2), model("huge", 4))
    pool.cluster.wait_for_problem(pool.namespace, "ResourceQuota team allows 2", "huge")
    pool.wake_and_leave("first")
    assert pool.ask("second").status_code == 200
    assert [name for name, _ in pool.events("GaveWay")] == ["first"]
    assert pool.events("FailedCreate") == []


@pytest.mark.slow
def test_an_idle_replica_gives_way_for_the_cpu_that_it_holds(pool):
    idle, late = model("idle", 1), model("late", 1)
    for each in (idle, late):
        each["spec"]["predictor"]["model"]["resources"]["requests"] = {"cpu": "40"}
    pool.apply(idle, late)
    pool.wake_and_leave("idle")
    assert pool.ask("late").status_code == 200
    assert [name for name, _ in pool.events("GaveWay")] == ["idle"]


@pytest.mark.slow
def test_without_the_right_to_read_nodes_it_says_so_and_scales_each_alone(pool):
    cluster = pool.cluster
    rules = cluster.get(SYSTEM, "clusterrole", "headrace-autoscaler")["rules"]
    index = next(n for n, rule in enumerate(rules) if "nodes" in rule["resources"])
    change = f'[{{"op": "replace", "path": "/rules/{index}/verbs", "value": ["list"]}}]'
    cluster.kubectl("patch", "clusterrole", "headrace-autoscaler", "--type=json", "-p", change)
    cluster.kubectl("rollout", "restart", "-n", SYSTEM, "deploy/headrace-autoscaler")
    cluster.kubectl("rollout", "status", "-n", SYSTEM, "deploy/headrace-autoscaler")
    pool.apply(model("idle", 8), model("late", 8))
    pool.wake_and_leave("idle")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(pool.ask, "late")
        cluster.wait_for_problem(pool.namespace, "waiting for a node with free GPUs", "late")
        assert any("may not list and watch nodes" in n for n in pool.wait_for("late")["notes"])
        assert len(names(pool.pods("idle"))) == 1
        cluster.install()
        assert answer.result().status_code == 200


def test_a_mistake_in_the_listing_is_named_before_a_gpu_is_held(cluster, namespace, bucket):
    a_mistake_is_named_before_a_gpu_is_held(cluster, namespace, bucket)
