"""LLMInferenceServices, their configs, their routes and claimed GPUs, on a real API server."""

import json

import pytest

from tests.testbed import controlplane
from tests.testbed.cluster_client import SYSTEM
from tests.testbed.llm_services import MODEL, addresses, llm_config, llm_service, pod
from tests.testbed.product import write
from tests.testbed.services import SYNTHETIC, names, synthetic
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
GATEWAY_API = "gateway.networking.k8s.io"
LLM_CRD = "llminferenceservices.serving.kserve.io"


def open_crd(kind, group, *versions):
    """Makes a CRD that takes any fields, in the place of another project's."""
    plural, schema = (
        f"{kind.lower()}s",
        {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
    )
    served = {"served": True, "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}}
    annotations = {"api-approved.kubernetes.io": "unapproved, for tests"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": annotations},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": v, "storage": v == versions[0], **served} for v in versions],
        },
    }


def status_of(cluster, namespace, kind="llmisvc"):
    return cluster.get(namespace, kind, "demo").get("status", {})


def wait_for_reason(cluster, namespace, reason, kind="llmisvc"):
    def has_it():
        conditions = status_of(cluster, namespace, kind).get("conditions", [])
        return any((c["type"], c.get("reason")) == ("Ready", reason) for c in conditions)

    wait_until(has_it, f"the reason {reason}")


def refusals(cluster, namespace):
    """Asks each address for too many tokens. The answers name the revision's context length."""
    ask = {"model": MODEL, "prompt": "a", "max_tokens": 5000}
    return [
        cluster.http.post(f"{prefix}/v1/completions", json=ask, headers=headers).text
        for prefix, headers in addresses(namespace)
    ]


def test_a_service_follows_its_config_at_each_address(cluster, namespace, tmp_path):
    service = llm_service(annotations=SYNTHETIC, configs=["base"], router={"route": {}})
    cluster.apply(namespace, service | {"apiVersion": "serving.kserve.io/v1alpha1"})
    wait_for_reason(cluster, namespace, "ConfigNotFound")
    cluster.apply(namespace, llm_config(template=pod("--max-model-len 901")))
    cluster.wait_for_condition(namespace, "Ready", "llmisvc/demo")
    cluster.wait_for(namespace, ready=1)
    assert all("901" in text for text in refusals(cluster, namespace))
    header, row = cluster.kubectl("get", "-n", namespace, "llmisvc").stdout.splitlines()
    url = f"http://demo-kserve-workload-svc.{namespace}.svc.cluster.local:8000"
    assert header.split() == ["NAME", "URL", "READY", "REASON", "AGE"]
    assert row.split()[:3] == ["demo", url, "True"]
    assert cluster.http.get(f"http://{cluster.ip('headrace-gateway')}:8000/ready").is_success
    assert "no Gateway API" in str(status_of(cluster, namespace)["warnings"])

    old = names(cluster.pods(namespace))
    cluster.apply(namespace, llm_config(template=pod("--max-model-len 902")))
    cluster.wait_until_gone(namespace, old)
    assert all("902" in text for text in refusals(cluster, namespace))

    # `apply` finds the config in the cluster, and the operator a Gateway API that comes later.
    cluster.apply(namespace, open_crd("HTTPRoute", GATEWAY_API, "v1"))
    cluster.apply(namespace, open_crd("ReferenceGrant", GATEWAY_API, "v1beta1"))
    service["metadata"]["namespace"] = namespace
    done = cluster.headrace("apply", write(tmp_path / "m.yaml", service))
    assert done.returncode == 0, done.stderr
    wait_until(lambda: cluster.get(namespace, "httproutes"), "the HTTPRoute", timeout_s=120)
    assert names(cluster.get(SYSTEM, "referencegrants")) == {f"routes-of-{namespace}"}
    del service["spec"]["router"]
    cluster.apply(namespace, service)
    wait_until(lambda: not cluster.get(namespace, "httproutes"), "the HTTPRoute to go")

    cluster.kubectl("delete", "-n", namespace, "llmisvcconfig", "base")
    wait_for_reason(cluster, namespace, "ConfigNotFound")
    assert all("902" in text for text in refusals(cluster, namespace))


@pytest.mark.slow
def test_a_rollout_without_surge_replaces_one_replica_at_a_time(cluster, namespace):
    def revision(length):
        template, strategy = pod(f"--max-model-len {length}"), {"maxSurge": 0, "maxUnavailable": 1}
        return llm_service(
            annotations=SYNTHETIC, replicas=2, template=template, rolloutStrategy=strategy
        )

    cluster.apply(namespace, revision(901))
    cluster.wait_for(namespace, ready=2)
    (old,) = names(cluster.get(namespace, "deployments"))
    cluster.apply(namespace, revision(902))
    seen = set()  # the counts of the old and of the new revision

    def is_replaced():
        deployments = cluster.get(namespace, "deployments")
        counts = {d["metadata"]["name"] == old: d["spec"]["replicas"] for d in deployments}
        seen.add((counts.get(True, 0), counts.get(False, 0)))
        return (0, 2) in seen

    wait_until(is_replaced, "the rollout")
    assert (1, 1) in seen and (2, 2) not in seen


@pytest.mark.slow
def test_of_two_kinds_with_one_name_the_first_keeps_it(cluster, namespace, tmp_path):
    old = synthetic() | {"apiVersion": "serving.kubeflow.org/v1beta1"}
    old["metadata"]["namespace"] = namespace
    assert cluster.headrace("apply", write(tmp_path / "m.yaml", old)).returncode == 0
    cluster.wait_for_condition(namespace, "Ready", "isvc/demo")
    before = names(cluster.get(namespace, "deployments,services,pods"))
    cluster.apply(namespace, llm_service(annotations=SYNTHETIC))
    wait_for_reason(cluster, namespace, "NameTaken")
    assert names(cluster.get(namespace, "deployments,services,pods")) == before
    cluster.kubectl("delete", "-n", namespace, "isvc", "demo")
    cluster.wait_for_condition(namespace, "Ready", "llmisvc/demo")


def test_claimed_gpus_count_in_the_pool(cluster, namespace):
    request = {"name": "a", "exactly": {"deviceClassName": "gpu.example.com", "count": 3}}
    template = {
        "metadata": {"name": "three"},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    devices = {
        "driver": "gpu.example.com",
        "nodeName": "node1",
        "pool": {"name": "node1", "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "gpu-0"}, {"name": "gpu-1"}],
    }
    version = {"apiVersion": "resource.k8s.io/v1"}
    claiming = pod(resources={"claims": [{"name": "gpus"}]})
    claiming["resourceClaims"] = [{"name": "gpus", "resourceClaimTemplateName": "three"}]
    cluster.apply(
        namespace,
        version | {"kind": "ResourceClaimTemplate", **template},
        version | {"kind": "ResourceSlice", "metadata": {"name": "node1"}, "spec": devices},
        llm_service(annotations=SYNTHETIC, template=claiming),
    )
    cluster.wait_for_problem(
        namespace, "needs 3 of headrace.dev/claimed-gpu, and the largest has 2"
    )


@pytest.mark.slow
def test_once_the_crd_is_kserves_its_objects_are_left_alone(cluster, namespace, tmp_path):
    ours = cluster.kubectl("get", "crd", LLM_CRD, "-o", "jsonpath={.spec.versions}").stdout
    theirs = open_crd("LLMInferenceService", "serving.kserve.io", "v1alpha2", "v1alpha1")

    def set_versions(text):
        patch = f'{{"spec": {{"versions": {text}}}}}'
        cluster.kubectl("patch", "crd", LLM_CRD, "--type=merge", "-p", patch)

    cluster.apply(namespace, llm_service("before", annotations=SYNTHETIC, replicas=0))
    wait_until(lambda: cluster.status(namespace, "before"), "the service to be read")
    set_versions(json.dumps(theirs["spec"]["versions"]))
    try:
        wait_until(lambda: not cluster.status(namespace, "before"), "the service to be dropped")
        cluster.apply(namespace, llm_service(annotations=SYNTHETIC), synthetic("later"))
        cluster.wait_for_condition(namespace, "Ready", "isvc/later")
        assert not status_of(cluster, namespace)
        assert LLM_CRD not in cluster.headrace("install", "--dry-run").stdout
        assert f"{namespace}/demo" not in cluster.headrace("uninstall", "--dry-run").stdout
        refused = cluster.headrace("apply", write(tmp_path / "m.yaml", llm_service()))
        assert "this kind is KServe's" in refused.stderr
    finally:
        set_versions(ours)


@pytest.mark.slow
def test_beside_kserves_crds_it_uses_its_own_group_and_their_configs(tmp_path_factory, tmp_path):
    kinds = ("LLMInferenceService", "LLMInferenceServiceConfig")
    theirs = [open_crd(kind, "serving.kserve.io", "v1alpha2") for kind in kinds]
    service = llm_service(annotations=SYNTHETIC, configs=["base"])
    with controlplane.running(tmp_path_factory.mktemp("controlplane")) as cluster:
        cluster.apply("default", *theirs)
        cluster.wait_for_condition("default", "Established", "crd", "--all")
        cluster.apply("default", llm_config(template=pod("--max-model-len 901")), service)
        cluster.install()
        done = cluster.headrace("apply", write(tmp_path / "m.yaml", service))
        assert done.returncode == 0, done.stderr
        cluster.wait_for_condition("default", "Ready", "hllmisvc/demo")
        cluster.wait_for("default", ready=1)
        assert all("901" in text for text in refusals(cluster, "default"))

        assert cluster.headrace("uninstall", "--yes").returncode == 0
        assert names(cluster.get("default", "crds")) == names(theirs)
        assert not cluster.get("default", "deployments")
        assert not status_of(cluster, "default", LLM_CRD)
