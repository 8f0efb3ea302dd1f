"""Rollouts, canaries, lost pods and keys, under streaming load on a real cluster."""

import json
from contextlib import contextmanager

import pytest

from tests.cluster.conftest import names, synthetic
from tests.testbed.kube import SYSTEM
from tests.testbed.streams import steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.slow
NO_WAIT = {"headrace.dev/node-wait-seconds": "1"}


def version(length, gpus=0, annotations=None, **predictor):
    """Revisions give the same answers, and name their context length in a refusal."""
    model = {"args": ['--profile={"step_s": 0.1}', f"--max-model-len={length}"]}
    if gpus:
        model["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    return synthetic(annotations=annotations, model=model, **predictor)


@contextmanager
def nothing_lost(cluster, namespace, users=4):
    """Every answer is whole, and the same as the first, which nothing disturbed."""
    with steady_streams(cluster.openai, users, f"{namespace}/demo") as streams:
        wait_until(lambda: streams.answers or streams.failures)
        yield
    assert streams.failures == []
    assert len(set(streams.answers)) == 1


def answering(cluster, namespace):
    ask = {"model": f"{namespace}/demo", "prompt": "a", "max_tokens": 5000}
    texts = [cluster.http.post("/v1/completions", json=ask).text for _ in range(60)]
    return {next(n for n in (901, 902, 903) if str(n) in text) for text in texts}


def predictor(cluster, namespace):
    return cluster.get(namespace, "isvc", "demo")["status"]["components"]["predictor"]


def wait_for_split(cluster, namespace, *percents):
    def shares():
        return tuple(share["percent"] for share in predictor(cluster, namespace)["traffic"])

    wait_until(lambda: shares() == percents, f"a split of {percents}")


def wait_until_gone(cluster, namespace, pods):
    wait_until(lambda: not pods & names(cluster.get(namespace, "pods")), f"{pods} to go")


def signal_until_restarted(cluster, namespace, pod, signal):
    def container_id():
        (container,) = cluster.get(namespace, "pod", pod)["status"]["containerStatuses"]
        return container["containerID"].partition("//")[2]

    before = container_id()
    cluster.script("ctr", "task", "kill", "-s", signal, before)
    wait_until(lambda: container_id() != before, f"a restart after {signal}")


def test_a_rollout_and_any_loss_of_a_pod_change_no_answer(cluster, namespace):
    def busy_pod():
        replicas = cluster.wait_for(namespace, ready=2, starting=0, draining=0)["replicas"]
        return next((replica["id"] for replica in replicas if replica["running"]), None)

    cluster.apply(namespace, version(901, minReplicas=2))
    cluster.wait_for(namespace, ready=2)
    old = names(cluster.pods(namespace))
    with nothing_lost(cluster, namespace):
        cluster.apply(namespace, version(902, minReplicas=2))
        wait_until_gone(cluster, namespace, old)
        assert answering(cluster, namespace) == {902}

        pod = wait_until(busy_pod)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        evict = ["create", "--raw", f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction", "-f-"]
        wait_until(
            lambda: not cluster.kubectl(*evict, input=json.dumps(eviction), check=False).returncode
        )
        wait_until_gone(cluster, namespace, {pod})

        pod = wait_until(busy_pod)
        cluster.kubectl("delete", "-n", namespace, "pod", pod, "--force", "--grace-period=0")
        wait_until(lambda: pod not in str(cluster.status(namespace)))

        # The kubelet gives even a forced deletion time to drain, and these get none.
        for signal in ("KILL", "STOP"):
            signal_until_restarted(cluster, namespace, wait_until(busy_pod), signal)


def test_a_canary_outlives_the_autoscalers_and_is_rolled_back_or_promoted(cluster, namespace):
    cluster.apply(namespace, version(901, minReplicas=2, canaryTrafficPercent=10))
    cluster.wait_for(namespace, ready=2)
    stable = names(cluster.pods(namespace))
    first = wait_until(lambda: predictor(cluster, namespace)["latestRolledoutRevision"])
    with nothing_lost(cluster, namespace):
        cluster.apply(namespace, version(902, minReplicas=2, canaryTrafficPercent=50))
        wait_for_split(cluster, namespace, 50, 50)
        both = names(cluster.pods(namespace))
        assert len(both - stable) == 1
        autoscalers = ["-n", SYSTEM, "pod", "-l", "app.kubernetes.io/name=headrace-autoscaler"]
        cluster.kubectl("delete", *autoscalers)
        cluster.wait_for(namespace, ready=3, desired=3)
        assert answering(cluster, namespace) == {901, 902}

        cluster.apply(namespace, version(902, minReplicas=2, canaryTrafficPercent=0))
        wait_for_split(cluster, namespace, 100, 0)
        wait_until(lambda: answering(cluster, namespace) == {901})
        assert names(cluster.pods(namespace)) == both
        cluster.apply(namespace, version(901, minReplicas=2))
        wait_until(lambda: len(cluster.get(namespace, "deployments")) == 1)
        assert names(cluster.pods(namespace)) == stable

        cluster.apply(namespace, version("x", minReplicas=2, canaryTrafficPercent=50))
        wait_until(lambda: "whole number" in cluster.status(namespace)["problem"])
        assert answering(cluster, namespace) == {901}
        cluster.apply(namespace, version(903, minReplicas=2, canaryTrafficPercent=30))
        wait_for_split(cluster, namespace, 70, 30)
        canary, status = names(cluster.pods(namespace)) - stable, predictor(cluster, namespace)
        assert status["latestRolledoutRevision"] == first != status["latestReadyRevision"]
        cluster.apply(namespace, version(903, minReplicas=2))
        wait_until_gone(cluster, namespace, stable)
        assert canary < names(cluster.pods(namespace))
        assert answering(cluster, namespace) == {903}
    assert predictor(cluster, namespace)["latestRolledoutRevision"] == status["latestReadyRevision"]


def test_with_no_spare_gpu_old_replicas_give_way_one_by_one_but_not_the_last(cluster, namespace):
    def problem():
        return cluster.status(namespace)["problem"]

    cluster.apply(namespace, version(901, gpus=2, minReplicas=4))
    cluster.wait_for(namespace, ready=4)
    old, ready = names(cluster.pods(namespace)), set()
    with nothing_lost(cluster, namespace):
        cluster.apply(namespace, version(902, gpus=2, minReplicas=4))
        wait_until(lambda: "after 300 s, old replicas give way" in problem())
        assert old < names(cluster.pods(namespace))
        cluster.apply(namespace, version(902, 2, NO_WAIT, minReplicas=4))

        def done():
            status = cluster.status(namespace)
            ready.add(status["ready"])
            return status["ready"] == 4 and not old & {r["id"] for r in status["replicas"]}

        wait_until(done, timeout_s=400)
        assert min(ready) == 3

        cluster.apply(namespace, version(902, 2, NO_WAIT))
        wait_until(lambda: len(cluster.get(namespace, "pods")) == 1)
        last = names(cluster.pods(namespace))
        cluster.apply(namespace, version(903, 8, NO_WAIT))
        wait_until(lambda: "last replica does not give up its own" in problem())
    assert last < names(cluster.pods(namespace))


def test_keys_in_a_secret_rotate_without_a_restart_and_faults_close_the_service(cluster, namespace):
    def apply_keys(text):
        secret = {"kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"team": text}}
        cluster.apply(namespace, {"apiVersion": "v1", **secret})

    def wait_until_admitted(*admitted):
        def as_expected(gateway, key):
            url = f"http://{gateway['status']['podIP']}:8080/v1/completions"
            ask = {"model": f"{namespace}/demo", "prompt": "a", "max_tokens": 1}
            answer = cluster.http.post(url, json=ask, headers={"authorization": f"Bearer {key}"})
            return answer.status_code == (200 if key in admitted else 401)

        gateways = cluster.pods(SYSTEM, "app.kubernetes.io/name=headrace-gateway")
        keys = ("sk-hush-1", "sk-hush-2", "sk-hush-flag")
        wait_until(lambda: all(as_expected(g, key) for g in gateways for key in keys), admitted)

    def keyed(**changes):
        named = {"headrace.dev/api-keys-secret": "keys"}
        return synthetic(annotations=named, model={"args": ["--api-key=sk-hush-flag"]}, **changes)

    cluster.apply(namespace, synthetic())
    cluster.wait_for(namespace, ready=1, keys=None)
    pods = names(cluster.pods(namespace))
    cluster.apply(namespace, synthetic(annotations={"headrace.dev/api-keys-file": "/etc/passwd"}))
    wait_until_admitted()
    wait_until(lambda: "is for `headrace up` alone" in cluster.status(namespace)["problem"])

    cluster.apply(namespace, keyed())
    describe = ["describe", "-n", namespace, "isvc"]
    wait_until(lambda: "the Secret keys does not exist" in cluster.kubectl(*describe).stdout)
    apply_keys("sk-hush-1 priority=high\n")
    wait_until_admitted("sk-hush-1", "sk-hush-flag")
    cluster.apply(namespace, keyed(uri="gs://b/m"))
    wait_until(lambda: "use s3://" in cluster.status(namespace)["problem"])
    apply_keys("sk-hush-2")
    wait_until_admitted("sk-hush-2", "sk-hush-flag")
    cluster.kubectl("delete", "-n", namespace, "secret", "keys")
    wait_until_admitted()

    assert names(cluster.pods(namespace)) == pods
    seen = [cluster.get(namespace, "deployments,pods,events"), cluster.status(namespace)]
    seen += [cluster.get(namespace, "isvc", "demo")["status"], cluster.report()]
    assert "hush" not in repr(seen)
