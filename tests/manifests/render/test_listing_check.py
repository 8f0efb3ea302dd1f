"""Tests which revisions get a listing check, and what its pod has of a replica's."""

import pytest

from headrace_core.kube.scheduling import matches_selector, pod_requests
from manifests.kinds.table import INFERENCE_SERVICE
from manifests.names import selector
from manifests.parse.merge import env_items
from manifests.render.children import listing_check
from manifests.render.credentials import Credentials
from manifests.render.pod import PodContext
from manifests.render.settings import Settings
from tests.manifests.builders import TWO_GPUS
from tests.testbed.product import manifest

OFF = {"HEADRACE_LISTING_CHECK": "false"}


def check_of(body, credentials=(), **settings):
    context = PodContext(Settings(**settings), Credentials(env=list(credentials)))
    return listing_check(body, INFERENCE_SERVICE.parse(body), context)


@pytest.mark.parametrize(
    "body",
    [
        manifest(),
        manifest(uri="pvc://claim/m", model=TWO_GPUS),
        manifest(uri="oci://registry.example.com/m:1", model=TWO_GPUS),
        manifest(uri="file:///models/m", model=TWO_GPUS),
        manifest(model=TWO_GPUS, metadata={"annotations": {"headrace.dev/engine": "synthetic"}}),
        manifest(model=TWO_GPUS | {"args": ["--config=/mnt/models/vllm.yaml"]}),
        manifest(model=TWO_GPUS | {"env": env_items(OFF)}),
    ],
)
def test_there_is_none_without_gpus_or_where_a_listing_cannot_tell(body):
    assert check_of(body) is None


def test_the_installation_may_switch_it_off_and_a_manifest_on_again():
    on = {"env": env_items({"HEADRACE_LISTING_CHECK": "true"})}
    assert check_of(manifest(model=TWO_GPUS), env=OFF) is None
    assert check_of(manifest(model=TWO_GPUS | on), env=OFF)


def test_its_pod_stays_in_a_sandbox():
    check = check_of(manifest(model=TWO_GPUS, runtimeClassName="gvisor"))
    assert check["spec"]["template"]["spec"]["runtimeClassName"] == "gvisor"


def test_its_pod_has_the_credentials_and_the_flags_and_needs_nothing_of_a_gpu_node():
    volumes = [
        {"name": "key", "secret": {"secretName": "google"}},
        {"name": "scratch", "persistentVolumeClaim": {"claimName": "fast"}},
    ]
    model = TWO_GPUS | {
        "args": ["--tokenizer=other"],
        "volumeMounts": [{"name": v["name"], "mountPath": f"/{v['name']}"} for v in volumes],
    }
    placement = {"nodeSelector": {"gpu": "h100"}, "runtimeClassName": "nvidia"}
    body = manifest(model=model, volumes=volumes, serviceAccountName="team", **placement)
    key = {"name": "AWS_ACCESS_KEY_ID", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    template = check_of(body, [key], image="small", nodeCache="/cache")["spec"]["template"]
    pod = template["spec"]
    (container,) = pod["containers"]
    assert (container["image"], pod["serviceAccountName"]) == ("small", "team")
    assert key in container["env"]
    assert container["args"][:2] == ["check-listing", "--for=vllm"]
    assert container["args"][-3:] == ["--", "s3://models/demo", "--tokenizer=other"]
    assert [volume for volume in pod["volumes"] if "emptyDir" not in volume] == volumes[:1]
    assert pod_requests(pod).keys() == {"cpu", "memory"}
    assert not pod.keys() & {*placement, "initContainers", "affinity"}
    assert not matches_selector({"matchLabels": selector("demo")}, template["metadata"]["labels"])
