"""The operator: validation, rights, repair, edits, API keys and what it renders."""

import json
import re
from pathlib import Path

import pytest

from tests.manifests.builders import BEST, TPU_SLICE, env_of, runtime
from tests.testbed.cluster_client import GATEWAYS, SYSTEM
from tests.testbed.jobs import train_job
from tests.testbed.product import manifest, write
from tests.testbed.services import names, synthetic
from tests.testbed.streams import steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
RUNTIMES = "servingruntimes.serving.kserve.io"
RUNTIMES_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": RUNTIMES},
    "spec": {
        "group": "serving.kserve.io",
        "scope": "Namespaced",
        "names": {"kind": "ServingRuntime", "plural": "servingruntimes"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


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
        answer = cluster.kubectl("auth", "can-i", *right.split(), account, check=False)
        assert answer.stdout == "no\n"
    assert ["volumes" in pod["spec"] for pod in cluster.pods(SYSTEM, GATEWAYS)] == [False, False]


def test_hand_edits_are_undone_and_then_nothing_is_written(cluster, namespace):
    cluster.apply(namespace, synthetic())
    cluster.wait_for(namespace, ready=1)
    (deployment,), pods = cluster.get(namespace, "deployments"), names(cluster.pods(namespace))
    name = f"deployment/{deployment['metadata']['name']}"
    kinds = "deployments,services,poddisruptionbudgets,networkpolicies"

    def specs():
        return [item["spec"] for item in cluster.get(namespace, kinds)]

    cluster.wait_for_condition(namespace, "Available", name)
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
        """Reads the API server's own counts, in which a write that changes nothing counts too."""
        resources = "inferenceservices|deployments|services|poddisruptionbudgets|networkpolicies"
        pattern = (
            rf'^apiserver_request_total{{.*resource="({resources})".*verb="(PATCH|APPLY|POST)".*'
        )
        metrics = cluster.kubectl("get", "--raw", "/metrics").stdout
        return [line[0] for line in re.finditer(pattern, metrics, re.M)]

    def quiet_through_three_renewals():
        before, renewals = writes(), set()

        def renewed_three_times():
            renewals.add(cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"]["renewTime"])
            return len(renewals) > 3

        wait_until(renewed_three_times, "three renewals of the Lease")
        return before and writes() == before

    wait_until(quiet_through_three_renewals, "the writes to stop", timeout_s=60)


def test_edits_roll_out_and_a_refused_one_leaves_the_service_running(cluster, namespace):
    cluster.apply(namespace, synthetic())
    cluster.wait_for(namespace, ready=1)
    first = names(cluster.pods(namespace))
    with steady_streams(cluster.openai, 2, f"{namespace}/demo") as streams:
        cluster.apply(namespace, synthetic(uri="hdfs://b/m"))
        cluster.wait_for_problem(namespace, "use s3://")
        cluster.apply(namespace, synthetic(maxReplicas=3, scaleTarget=9))
        cluster.wait_for(namespace, problem="")
        assert names(cluster.pods(namespace)) == first
        cluster.apply(namespace, synthetic(minReplicas=2, model={"args": ["--max-model-len=x"]}))
        cluster.wait_for(namespace, ready=2)
        cluster.wait_for_problem(namespace, "whole number")
        cluster.apply(namespace, synthetic(model={"args": ["--max-model-len=999"]}))
        cluster.wait_until_gone(namespace, first)
        wait_until(lambda: len(cluster.get(namespace, "deployments")) == 1, "one Deployment")
    assert streams.failures == []
    cluster.apply(namespace, synthetic(annotations={"security.opendatahub.io/enable-auth": "true"}))
    ask = {"model": f"{namespace}/demo", "prompt": "a"}
    wait_until(lambda: cluster.http.post("/v1/completions", json=ask).status_code == 401, "a 401")
    cluster.wait_for_problem(namespace, "an edit that asks for keys")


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

        gateways = cluster.pods(SYSTEM, GATEWAYS)
        keys = ("sk-hush-1", "sk-hush-2", "sk-hush-flag")
        wait_until(
            lambda: all(as_expected(gateway, key) for gateway in gateways for key in keys),
            f"every gateway to admit exactly {admitted}",
        )

    def keyed(**changes):
        named = {"headrace.dev/api-keys-secret": "keys"}
        return synthetic(annotations=named, model={"args": ["--api-key=sk-hush-flag"]}, **changes)

    cluster.apply(namespace, synthetic())
    cluster.wait_for(namespace, ready=1, keys=None)
    pods = names(cluster.pods(namespace))
    on_disk = cluster.folder / "keys"
    on_disk.write_text("sk-hush-1\n")
    cluster.apply(namespace, synthetic(annotations={"headrace.dev/api-keys-file": str(on_disk)}))
    wait_until_admitted()
    cluster.wait_for_problem(namespace, "is for `headrace up` alone")

    cluster.apply(namespace, keyed())
    missing, describe = "the Secret keys does not exist", ["describe", "-n", namespace, "isvc"]
    wait_until(lambda: missing in cluster.kubectl(*describe).stdout, f"the words {missing!r}")
    apply_keys("sk-hush-1 priority=high\n")
    wait_until_admitted("sk-hush-1", "sk-hush-flag")
    cluster.apply(namespace, keyed(uri="hdfs://b/m"))
    cluster.wait_for_problem(namespace, "use s3://")
    apply_keys("sk-hush-2")
    wait_until_admitted("sk-hush-2", "sk-hush-flag")
    cluster.kubectl("delete", "-n", namespace, "secret", "keys")
    wait_until_admitted()

    assert names(cluster.pods(namespace)) == pods
    seen = [cluster.get(namespace, "deployments,pods,events"), cluster.status(namespace)]
    seen += [cluster.get(namespace, "isvc", "demo")["status"], cluster.report()]
    assert "hush" not in repr(seen)


def test_a_key_by_env_from_is_checked_and_its_loss_closes_the_service(cluster, namespace):
    def apply_secret(**entries):
        cluster.kubectl("delete", "-n", namespace, "secret", "creds", "--ignore-not-found")
        secret = {"kind": "Secret", "metadata": {"name": "creds"}, "stringData": entries}
        cluster.apply(namespace, {"apiVersion": "v1", **secret})

    def status(key):
        ask = {"model": f"{namespace}/{name}", "prompt": "a", "max_tokens": 1}
        headers = {"authorization": f"Bearer {key}"}
        return cluster.http.post("/v1/completions", json=ask, headers=headers).status_code

    name = "demo"
    apply_secret(VLLM_API_KEY="sk-hush")
    cluster.apply(namespace, synthetic(model={"envFrom": [{"secretRef": {"name": "creds"}}]}))
    wait_until(lambda: status("sk-hush") == 200, "the key to be admitted")
    assert status("sk-wrong") == 401
    apply_secret(OTHER="1")
    cluster.wait_for_problem(namespace, "no longer sets its key")
    wait_until(lambda: status("sk-hush") == 401, "the service to close")

    name = "unread"
    unread = {"envFrom": [{"secretRef": {"name": "absent"}}]}
    cluster.apply(namespace, synthetic(name, model=unread, minReplicas=0))
    cluster.wait_for_problem(namespace, "envFrom may set a key", name)
    wait_until(lambda: status("sk-wrong") == 401, "its route")


def test_a_gpu_manifest_gives_two_pods_and_deleting_it_removes_everything(cluster, namespace):
    cluster.kubectl("apply", "-n", namespace, "-f", Path(__file__).with_name("llama-3-8b.yaml"))
    wait_until(lambda: len(cluster.pods(namespace)) == 2, "two pods")
    for pod in cluster.pods(namespace):
        (container,) = pod["spec"]["containers"]
        size = {"nvidia.com/gpu": "1", "memory": "20Gi"}
        assert container["resources"] == {"limits": size, "requests": size}
        assert container["image"] == "localhost/headrace-vllm:test"
    kinds = "deployments,replicasets,pods,services,poddisruptionbudgets,networkpolicies"
    assert len({item["kind"] for item in cluster.get(namespace, kinds)}) == 6
    cluster.kubectl("delete", "-n", namespace, "isvc", "llama-3-8b")
    wait_until(lambda: not cluster.get(namespace, kinds), "its objects to go")
    wait_until(lambda: "llama-3-8b" not in cluster.http.get("/v1/models").text, "its route to go")


def test_a_stopped_service_keeps_its_object_and_can_start_again(cluster, namespace):
    ask = {"model": f"{namespace}/demo", "prompt": "a"}
    cluster.apply(namespace, synthetic(annotations={"serving.kserve.io/stop": "True"}))
    cluster.wait_for_condition(namespace, "Stopped", "isvc/demo")
    assert "Created pod" not in cluster.kubectl("get", "-n", namespace, "events").stdout
    wait_until(
        lambda: "stopped" in cluster.http.post("/v1/completions", json=ask).text,
        "the gateway to say that it is stopped",
    )
    cluster.apply(namespace, synthetic())
    cluster.wait_for(namespace, ready=1)
    assert cluster.http.post("/v1/completions", json=ask).status_code == 200
    cluster.apply(namespace, synthetic(annotations={"serving.kserve.io/stop": "true"}))
    wait_until(lambda: not cluster.get(namespace, "pods"), "the pod to go")


def test_tpu_objects_are_accepted_and_a_missing_fabric_is_reported(cluster, namespace, tmp_path):
    cluster.allow_privileged_pods(namespace)
    chips, slice = {"limits": {"google.com/tpu": 4}}, {"nodeSelector": TPU_SLICE}
    cluster.apply(namespace, synthetic(annotations=BEST, model={"resources": chips}, **slice))
    job = train_job("jax-distributed", ["true"], slice, annotations=BEST, resourcesPerNode=chips)
    done = cluster.headrace("job", "run", write(tmp_path / "j.yaml", job), "-n", namespace, "-d")
    assert (done.returncode, "no fabric was found" in done.stderr) == (0, True)
    wait_until(lambda: len(cluster.get(namespace, "pods")) == 8, "the pods of two slices")
    for pod in cluster.get(namespace, "pods"):
        assert len(env_of(pod["spec"])["TPU_WORKER_HOSTNAMES"].split(",")) == 4
    assert "no fabric was found" in cluster.get(namespace, "isvc", "demo")["status"]["warnings"][0]


def test_a_service_follows_the_cluster_s_runtime_as_it_comes_changes_and_goes(
    cluster, namespace, tmp_path
):
    def serve_as(name):
        server = {"args": [f"--model_name={name}"], "resources": {}}
        cluster.apply(namespace, runtime(server=server))

    service = synthetic(model={"runtime": "fast"})
    service["metadata"]["namespace"] = namespace
    file = write(tmp_path / "m.yaml", service)
    assert "was not found" in cluster.headrace("apply", file).stderr
    cluster.wait_for(namespace, ready=1, served_name="demo")

    cluster.apply(namespace, RUNTIMES_CRD)
    try:
        cluster.wait_for_condition("default", "Established", "crd", RUNTIMES)
        serve_as("first")
        cluster.wait_for(namespace, ready=1, served_name="first")
        assert "stands in" in cluster.headrace("apply", file).stderr

        cluster.apply(namespace, runtime(disabled=True))
        wait_until(
            lambda: "switched off" in str(cluster.get(namespace, "isvc", "demo")["status"]),
            "the status to say that the runtime is switched off",
        )
        ask = {"model": "first", "prompt": "a", "max_tokens": 2}
        wait_until(lambda: cluster.http.post("/v1/completions", json=ask).is_success, "an answer")
        serve_as("second")
        cluster.wait_for(namespace, ready=1, served_name="second")
    finally:
        cluster.kubectl("delete", "crd", RUNTIMES)
    cluster.wait_for(namespace, ready=1, served_name="demo")
