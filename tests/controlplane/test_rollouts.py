"""Rollouts, canaries and lost pods, under streaming load."""

import pytest

from tests.testbed.cluster_client import AUTOSCALERS, SYSTEM
from tests.testbed.services import evict, names, no_answer_lost, revision, wait_for_busy_pod
from tests.testbed.two_nodes import cordoned
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
NO_WAIT = {"headrace.dev/node-wait-seconds": "1"}


def answering_revisions(cluster, namespace):
    ask = {"model": f"{namespace}/demo", "prompt": "a", "max_tokens": 5000}
    texts = [cluster.http.post("/v1/completions", json=ask).text for _ in range(60)]
    return {next(n for n in (901, 902, 903) if str(n) in text) for text in texts}


def predictor(cluster, namespace):
    return cluster.get(namespace, "isvc", "demo")["status"]["components"]["predictor"]


def wait_for_split(cluster, namespace, *percents):
    def shares():
        return tuple(share["percent"] for share in predictor(cluster, namespace)["traffic"])

    wait_until(lambda: shares() == percents, f"a split of {percents}")


@pytest.mark.slow
def test_an_evicted_lone_replica_serves_until_its_successor_is_ready(cluster, namespace):
    cluster.apply(namespace, revision(901))
    cluster.wait_for(namespace, ready=1)
    (old,) = names(cluster.pods(namespace))
    with no_answer_lost(cluster, namespace):
        with cordoned(cluster, "node1"):  # so the successor takes as long as the test likes
            evict(cluster, namespace, old)
            cluster.wait_for(namespace, ready=1, draining=1, starting=1)
            assert answering_revisions(cluster, namespace) == {901}
            assert cluster.get(namespace, "isvc", "demo")["status"]["readyReplicas"] == 1
        cluster.wait_until_gone(namespace, {old})
        cluster.wait_for(namespace, ready=1, draining=0, starting=0)


def test_a_rollout_and_any_loss_of_a_pod_change_no_answer(cluster, namespace):
    cluster.apply(namespace, revision(901, minReplicas=2))
    cluster.wait_for(namespace, ready=2)
    old = names(cluster.pods(namespace))
    with no_answer_lost(cluster, namespace):
        cluster.apply(namespace, revision(902, minReplicas=2))
        cluster.wait_until_gone(namespace, old)
        assert answering_revisions(cluster, namespace) == {902}

        pod = wait_for_busy_pod(cluster, namespace)
        evict(cluster, namespace, pod)
        cluster.wait_until_gone(namespace, {pod})

        pod = wait_for_busy_pod(cluster, namespace)
        cluster.kubectl("delete", "-n", namespace, "pod", pod, "--force", "--grace-period=0")
        wait_until(lambda: pod not in str(cluster.status(namespace)), f"{pod} to be forgotten")

        # Even a forced deletion leaves time to drain, and this leaves none.
        pod = wait_for_busy_pod(cluster, namespace)
        cluster.process_of(cluster.get(namespace, "pod", pod)).kill()
        restarted = "--for=jsonpath={.status.containerStatuses[0].restartCount}=1"
        cluster.kubectl("wait", "-n", namespace, f"pod/{pod}", restarted, "--timeout=3m")
        cluster.wait_for(namespace, ready=2)


def test_a_canary_outlives_the_autoscalers_and_is_rolled_back_or_promoted(cluster, namespace):
    def answering():
        return answering_revisions(cluster, namespace)

    cluster.apply(namespace, revision(901, minReplicas=2, canaryTrafficPercent=10))
    cluster.wait_for(namespace, ready=2)
    stable = names(cluster.pods(namespace))
    first = wait_until(
        lambda: predictor(cluster, namespace)["latestRolledoutRevision"], "a rolled-out revision"
    )
    with no_answer_lost(cluster, namespace):
        cluster.apply(namespace, revision(902, minReplicas=2, canaryTrafficPercent=50))
        wait_for_split(cluster, namespace, 50, 50)
        both = names(cluster.pods(namespace))
        assert len(both - stable) == 1
        cluster.kubectl("delete", "-n", SYSTEM, "pod", "-l", AUTOSCALERS)
        cluster.wait_for(namespace, ready=3, desired=3)
        assert answering() == {901, 902}

        cluster.apply(namespace, revision(902, minReplicas=2, canaryTrafficPercent=0))
        wait_for_split(cluster, namespace, 100, 0)
        wait_until(lambda: answering() == {901}, "only the stable revision to answer")
        assert names(cluster.pods(namespace)) == both
        cluster.apply(namespace, revision(901, minReplicas=2))
        wait_until(lambda: len(cluster.get(namespace, "deployments")) == 1, "the canary to go")
        assert names(cluster.pods(namespace)) == stable

        cluster.apply(namespace, revision("x", minReplicas=2, canaryTrafficPercent=50))
        cluster.wait_for_problem(namespace, "whole number")
        assert answering() == {901}
        cluster.apply(namespace, revision(903, minReplicas=2, canaryTrafficPercent=30))
        wait_for_split(cluster, namespace, 70, 30)
        canary, status = names(cluster.pods(namespace)) - stable, predictor(cluster, namespace)
        assert status["latestRolledoutRevision"] == first != status["latestReadyRevision"]
        cluster.apply(namespace, revision(903, minReplicas=2))
        cluster.wait_until_gone(namespace, stable)
        assert canary < names(cluster.pods(namespace))
        assert answering() == {903}
    assert predictor(cluster, namespace)["latestRolledoutRevision"] == status["latestReadyRevision"]


@pytest.mark.slow
def test_with_no_spare_gpu_old_replicas_give_way_one_by_one_but_not_the_last(cluster, namespace):
    cluster.apply(namespace, revision(901, gpus=2, minReplicas=4))
    cluster.wait_for(namespace, ready=4)
    old, ready = names(cluster.pods(namespace)), set()
    with no_answer_lost(cluster, namespace):
        cluster.apply(namespace, revision(902, gpus=2, minReplicas=4))
        cluster.wait_for_problem(namespace, "after 300 s, old replicas give way")
        assert old < names(cluster.pods(namespace))
        cluster.apply(namespace, revision(902, 2, NO_WAIT, minReplicas=4))

        def all_replaced():
            status = cluster.status(namespace)
            ready.add(status["ready"])
            return status["ready"] == 4 and not old & {r["id"] for r in status["replicas"]}

        wait_until(all_replaced, "four new replicas", timeout_s=400)
        assert min(ready) == 3

        cluster.apply(namespace, revision(902, 2, NO_WAIT))
        wait_until(lambda: len(cluster.get(namespace, "pods")) == 1, "one pod to be left")
        last = names(cluster.pods(namespace))
        cluster.apply(namespace, revision(903, 8, NO_WAIT))
        cluster.wait_for_problem(namespace, "last replica does not give up its own")
    assert last < names(cluster.pods(namespace))
