"""The operator: validation, repair, silence when idle, and faults in words."""

import json
import re

import pytest

from tests.cluster.conftest import names, s3_account, synthetic
from tests.testbed.kube import SYSTEM
from tests.testbed.product import manifest
from tests.testbed.streams import steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (manifest(minReplicas=3, maxReplicas=2), "minReplicas is above maxReplicas"),
        (manifest(minReplicas=-1), "greater than or equal to 0"),
        (manifest(maxReplica=2), 'unknown field "spec.predictor.maxReplica"'),
        (manifest("llama3.1"), "lower-case letters, digits and dashes"),
    ],
    ids=range(4),
)
def test_faults_are_refused_at_apply(cluster, body, message):
    assert message in cluster.apply("default", body, check=False).stderr


def test_the_autoscaler_s_rights_are_narrow_and_the_gateway_has_none(cluster):
    account = f"--as=system:serviceaccount:{SYSTEM}:headrace-autoscaler"
    for right in ("list secrets", "create secrets", "create pods", "delete inferenceservices"):
        assert (
            cluster.kubectl("auth", "can-i", *right.split(), account, check=False).stdout == "no\n"
        )
    for pod in cluster.pods(SYSTEM, "app.kubernetes.io/name=headrace-gateway"):
        assert "volumes" not in pod["spec"]


def test_hand_edits_are_undone_and_then_nothing_is_written(cluster, namespace):
    cluster.apply(namespace, synthetic())
    cluster.wait_for(namespace, ready=1)
    (deployment,), pods = cluster.get(namespace, "deployments"), names(cluster.pods(namespace))
    name = f"deployment/{deployment['metadata']['name']}"
    kinds = "deployments,services,poddisruptionbudgets,networkpolicies"

    def specs():
        return [item["spec"] for item in cluster.get(namespace, kinds)]

    cluster.kubectl("wait", "-n", namespace, "--for=condition=Available", name)
    original, added = specs(), {"readinessGates": [{"conditionType": "example.com/never"}]}
    for edit in (
        ["set", "image", name, "kserve-container=localhost/other:1"],
        ["patch", name, "-p", json.dumps({"spec": {"template": {"spec": added}}})],
        ["scale", name, "--replicas=3"],
        ["patch", "service/demo-predictor", "-p", '{"spec": {"externalName": "elsewhere"}}'],
        ["label", "pdb/demo-predictor", "app.kubernetes.io/managed-by-"],
        ["delete", "networkpolicy/demo-predictor"],
    ):
        cluster.kubectl("-n", namespace, *edit)
        wait_until(lambda: specs() == original, f"the repair of {edit}")
    wait_until(lambda: names(cluster.get(namespace, "pods")) == pods, "only the first pod")
    assert cluster.get(namespace, "pdb", "-l", "app.kubernetes.io/managed-by=headrace")

    def writes():
        """As the API server counts them, so a write that changes nothing counts too."""
        resources = "inferenceservices|deployments|services|poddisruptionbudgets|networkpolicies"
        pattern = (
            rf'^apiserver_request_total{{.*resource="({resources})".*verb="(PATCH|APPLY|POST)".*'
        )
        metrics = cluster.kubectl("get", "--raw", "/metrics").stdout
        return [line[0] for line in re.finditer(pattern, metrics, re.M)]

    def quiet_through_three_renewals():
        before, renewals = writes(), set()
        while len(renewals) < 4:
            renewals.add(cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"]["renewTime"])
        return before and writes() == before

    wait_until(quiet_through_three_renewals, timeout_s=60)


def test_edits_roll_out_and_a_refused_one_leaves_the_service_running(cluster, namespace):
    cluster.apply(namespace, synthetic())
    cluster.wait_for(namespace, ready=1)
    first = names(cluster.pods(namespace))
    with steady_streams(cluster.openai, 2, f"{namespace}/demo") as streams:
        cluster.apply(namespace, synthetic(uri="gs://b/m"))
        wait_until(lambda: "use s3://" in cluster.status(namespace)["problem"])
        cluster.apply(namespace, synthetic(maxReplicas=3, scaleTarget=9))
        cluster.wait_for(namespace, problem="")
        assert names(cluster.pods(namespace)) == first
        cluster.apply(namespace, synthetic(minReplicas=2, model={"args": ["--max-model-len=x"]}))
        cluster.wait_for(namespace, ready=2)
        wait_until(lambda: "whole number" in cluster.status(namespace)["problem"])
        cluster.apply(namespace, synthetic(model={"args": ["--max-model-len=999"]}))
        wait_until(lambda: not first & names(cluster.get(namespace, "pods")), "the old pod to go")
        wait_until(lambda: len(cluster.get(namespace, "deployments")) == 1)
    assert streams.failures == []
    cluster.apply(namespace, synthetic(annotations={"security.opendatahub.io/enable-auth": "true"}))
    ask = {"model": f"{namespace}/demo", "prompt": "a"}
    wait_until(lambda: cluster.http.post("/v1/completions", json=ask).status_code == 401)
    wait_until(lambda: "an edit that asks for keys" in cluster.status(namespace)["problem"])


@pytest.mark.slow
def test_describe_tells_faults_apart_and_none_holds_up_a_good_service(cluster, namespace, store):
    from_secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}
    tiny, gpus = store.uri("tiny"), {"resources": {"limits": {"nvidia.com/gpu": 9}}}
    faults = {
        "bucket absent does not exist": manifest(
            "bucket", "s3://absent/m", serviceAccountName="s3"
        ),
        "refused the credentials": manifest("keys", tiny, serviceAccountName="wrong"),
        "the Secret gone, named by the ServiceAccount lost": manifest(
            "lost", serviceAccountName="lost"
        ),
        'secret "absent" not found': synthetic("env", model={"env": [from_secret]}),
        "killed for lack of memory at its limit of 24Mi": synthetic(
            "memory", model={"resources": {"limits": {"memory": "24Mi"}}}
        ),
        "Pod Security refused the pod": synthetic("security", hostNetwork=True),
        "waiting for a node with free GPUs": synthetic("gpus", model=gpus),
        "the cluster refused it": synthetic("invalid", tolerations=[{"key": 1}]),
        "weights cannot be read from": manifest("scheme", "gs://b/m"),
        "belongs to something else": synthetic("taken"),
    }
    lost = {"kind": "ServiceAccount", "metadata": {"name": "lost"}, "secrets": [{"name": "gone"}]}
    taken = {
        "kind": "Service",
        "metadata": {"name": "taken-predictor"},
        "spec": {"ports": [{"port": 1}]},
    }
    others = [{"apiVersion": "v1", **item} for item in (lost, taken)]
    others += s3_account(store) + s3_account(store, "wrong", "not-the-key")
    long_name = "good-" + "x" * 100
    cluster.apply(namespace, *others, *faults.values(), synthetic(long_name))

    cluster.wait_for(namespace, long_name, ready=1)
    for words, service in faults.items():
        describe = ["describe", "-n", namespace, "isvc", service["metadata"]["name"]]
        wait_until(lambda: words in cluster.kubectl(*describe).stdout, words)  # noqa: B023
    assert len(cluster.pods(namespace, "headrace.dev/service=gpus")) == 1
    assert "headrace" not in json.dumps(cluster.get(namespace, "service", "taken-predictor"))
    ask = {"model": f"{namespace}/bucket", "prompt": "a"}
    refused = cluster.http.post("/v1/completions", json=ask)
    assert (refused.status_code, "bucket absent does not exist" in refused.text) == (503, True)

    cluster.apply(namespace, s3_account(store, "wrong")[0])  # mending a Secret is enough
    cluster.wait_for(namespace, "keys", ready=1, problem="")
