"""Rendering. What a cluster makes of the result is tested in tests/cluster."""

import asyncio
import json
from importlib.metadata import version

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from manifests.names import predictor_name
from manifests.parse.documents import parse_documents
from manifests.render.children import RevisionRecord, revision_name
from manifests.render.crd import crd_text
from manifests.render.credentials import MissingSecret
from manifests.render.installation import FOLDER
from manifests.render.services import render_services
from manifests.render.settings import Settings, read_settings
from tests.testbed.product import headrace, manifest, write

GPU = {"resources": {"requests": {"nvidia.com/gpu": 2}}}


def render(*objects, settings=None):
    documents = parse_documents(json.dumps(objects).encode(), "f.json")
    return asyncio.run(render_services(documents, settings or Settings()))[0]


def pod(*objects, **options):
    return render(*objects, **options)[0]["spec"]["template"]["spec"]


def env(spec):
    return {v["name"]: v.get("value") or v["valueFrom"] for v in spec["containers"][0]["env"]}


def account(annotations=None, secrets=(), namespace="default"):
    metadata = {"name": "default", "namespace": namespace, "annotations": annotations or {}}
    return {
        "kind": "ServiceAccount",
        "metadata": metadata,
        "secrets": [{"name": s} for s in secrets],
    }


def secret(annotations=None, namespace="default"):
    metadata = {"name": "s3", "namespace": namespace, "annotations": annotations or {}}
    keys = {"AWS_ACCESS_KEY_ID": "my-id", "AWS_SECRET_ACCESS_KEY": "my-secret"}
    return {"kind": "Secret", "metadata": metadata, "stringData": keys}


def test_the_crd_agrees_with_the_schema():
    assert (FOLDER / "crd.yaml").read_text() == crd_text(), "run `make crd`"


def test_the_shipped_settings_are_the_defaults_and_name_this_version():
    assert read_settings(yaml.safe_load((FOLDER / "settings.yaml").read_text())) == Settings()
    assert Settings().image == f"headrace:{version('headrace')}"


def test_render_prints_the_objects(tmp_path):
    printed = headrace("render", write(tmp_path / "m.yaml", manifest(minReplicas=2))).stdout
    objects = list(yaml.safe_load_all(printed))
    kinds = ["Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"]
    assert [item["kind"] for item in objects] == kinds
    assert objects[0]["spec"]["replicas"] == 2


def test_a_gpu_pod_is_fit_for_a_gpu_node():
    spec = pod(manifest(model=GPU, timeout=900))
    (container,) = spec["containers"]
    assert container["image"] == Settings().vllm_image
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert "--gpus=2" in container["args"]
    assert spec["enableServiceLinks"] is False
    assert spec["terminationGracePeriodSeconds"] > 900
    assert spec["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert spec["topologySpreadConstraints"][0]["topologyKey"] == "kubernetes.io/hostname"
    sources = {volume["name"]: volume["emptyDir"] for volume in spec["volumes"]}
    mounted = {mount["mountPath"]: sources[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted.pop("/dev/shm") == {"medium": "Memory"}
    assert mounted == {"/mnt/models": {}, env(spec)["XDG_CACHE_HOME"]: {}, env(spec)["HOME"]: {}}


def test_a_mig_slice_is_a_gpu_and_its_toleration_joins_the_manifest_s():
    slice = {"resources": {"limits": {"nvidia.com/mig-3g.40gb": 1}}}
    spec = pod(manifest(model=slice, tolerations=[{"key": "spot"}]))
    assert spec["containers"][0]["image"] == Settings().vllm_image
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["spot", "nvidia.com/gpu"]


def test_the_manifest_s_pod_fields_win_over_the_installation_s():
    fields = {
        "nodeSelector": {"pool": "mine"},
        "tolerations": [{"key": "mine"}],
        "affinity": {"nodeAffinity": {}},
        "serviceAccountName": "mine",
        "priorityClassName": "high",
        "hostIPC": True,
    }
    settings = Settings(nodeSelector={"pool": "all"}, serviceAccount="all", pullSecrets=["all"])
    assert pod(manifest(), settings=settings)["nodeSelector"] == {"pool": "all"}
    model = {
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        "env": [{"name": "HOME", "value": "/home"}],
        "resources": {"requests": {"ephemeral-storage": "40Gi"}},
    }
    extras = {
        "containers": [{"name": "logs", "image": "logs:1"}],
        "volumes": [{"name": "shm", "emptyDir": {}}],
        "imagePullSecrets": [{"name": "mine"}],
    }
    spec = pod(manifest(model=model, **fields, **extras), settings=settings)
    assert fields.items() <= spec.items()
    assert spec["containers"][1:] == extras["containers"]
    assert spec["imagePullSecrets"] == [{"name": "all"}, {"name": "mine"}]
    assert spec["containers"][0]["resources"] == model["resources"]
    assert [m["name"] for m in spec["containers"][0]["volumeMounts"] if "shm" in m["name"]] == [
        "shm"
    ]
    assert env(spec)["HOME"] == "/home"


def test_credentials_go_by_reference_with_their_settings():
    settings = {
        "serving.kserve.io/s3-verifyssl": "0",
        "serving.kserve.io/s3-cabundle-configmap": "ca",
    }
    spec = pod(manifest(), account(secrets=["s3"]), secret(settings))
    reference = {"secretKeyRef": {"name": "s3", "key": "AWS_SECRET_ACCESS_KEY"}}
    assert env(spec)["AWS_SECRET_ACCESS_KEY"] == reference
    assert env(spec)["S3_VERIFY_SSL"] == "0"
    assert env(spec)["AWS_CA_BUNDLE"] == "/etc/headrace/ca/cabundle.crt"
    assert "my-secret" not in json.dumps(spec)


def test_cloud_identity_needs_no_secret():
    role = {"eks.amazonaws.com/role-arn": "arn", "serving.kserve.io/s3-region": "eu-west-1"}
    variables = env(pod(manifest(), account(role)))
    assert variables["AWS_DEFAULT_REGION"] == "eu-west-1"
    assert "AWS_ACCESS_KEY_ID" not in variables


def test_a_secret_in_another_namespace_is_not_found():
    with pytest.raises(MissingSecret, match="does not exist in default"):
        render(manifest(), account(secrets=["s3"]), secret(namespace="other"))


def test_a_name_is_not_expanded_by_the_kubelet():
    args = pod(manifest(model={"args": ["--model_name=$(HOME)"]}))["containers"][0]["args"]
    assert "--name=$$(HOME)" in args


def test_a_revision_s_name_is_a_stored_format():
    """If this changes, an upgrade replaces every model pod in every cluster."""
    objects = (
        manifest(model=GPU | {"args": ["--seed=1"]}, nodeSelector={"a": "b"}),
        account(secrets=["s3"]),
        secret(),
    )
    for settings in (Settings(), Settings(vllmImage="other:2", nodeCache="/cache")):
        assert (
            render(*objects, settings=settings)[0]["metadata"]["name"] == "demo-predictor-b1207bfe"
        )


def test_a_version_1_record_is_read():
    text = '{"manifest":{"kind":"InferenceService"},"template":{"spec":{}},"version":1}'
    record = RevisionRecord.of({"metadata": {"annotations": {"headrace.dev/record": text}}})
    assert (record.template, record.to_text()) == ({"spec": {}}, text)


@given(st.from_regex(r"[a-z][-a-z0-9]{40,120}", fullmatch=True))
def test_long_names_give_valid_and_distinct_children(stem):
    for child in (predictor_name, lambda name: revision_name(name, "0123abcd")):
        first, second = child(stem + "a"), child(stem + "b")
        assert first != second and len(first) <= 63
