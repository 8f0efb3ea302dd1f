"""Tests how storage credentials reach a pod."""

import base64
import json

import pytest

from headrace.local.manifest_watcher import ManifestWatcher
from manifests.render.credentials import MissingSecret
from tests.manifests.builders import account, env_of, pod_of, render_objects, secret
from tests.testbed.product import manifest, write


def test_credentials_are_passed_by_reference_with_their_s3_settings():
    s3_settings = {
        "serving.kserve.io/s3-verifyssl": "0",
        "serving.kserve.io/s3-cabundle-configmap": "ca",
    }
    spec = pod_of(manifest(), account(secrets=["s3"]), secret(s3_settings))
    reference = {"secretKeyRef": {"name": "s3", "key": "AWS_SECRET_ACCESS_KEY"}}
    assert env_of(spec)["AWS_SECRET_ACCESS_KEY"] == reference
    assert env_of(spec)["S3_VERIFY_SSL"] == "0"
    assert env_of(spec)["AWS_CA_BUNDLE"] == "/etc/headrace/ca/cabundle.crt"
    assert "my-secret" not in json.dumps(spec)


def test_cloud_identity_needs_no_secret():
    role = {"eks.amazonaws.com/role-arn": "arn", "serving.kserve.io/s3-region": "eu-west-1"}
    variables = env_of(pod_of(manifest(), account(role)))
    assert variables["AWS_DEFAULT_REGION"] == "eu-west-1"
    assert "AWS_ACCESS_KEY_ID" not in variables


def test_a_secret_in_another_namespace_is_not_found():
    with pytest.raises(MissingSecret, match="does not exist in default"):
        render_objects(manifest(), account(secrets=["s3"]), secret(namespace="other"))


def storage_config(**fields):
    return {"kind": "Secret", "metadata": {"name": "storage-config"}, **fields}


def test_only_the_named_entry_of_storage_config_has_to_be_valid():
    entry = base64.b64encode(b'{"cabundle_configmap": "ca"}').decode()
    config = storage_config(data={"mine": entry, "other": "not base64!"})
    spec = pod_of(manifest(model={"storage": {"key": "mine"}}), config)
    assert {"name": "headrace-ca", "configMap": {"name": "ca"}} in spec["volumes"]
    with pytest.raises(MissingSecret, match="the key other of storage-config is not a JSON object"):
        pod_of(manifest(model={"storage": {"key": "other"}}), config)


def named_secret(name, **entries):
    return {"kind": "Secret", "metadata": {"name": name}, "stringData": entries}


OTHER_STORES = [
    account(secrets=["bad", "google", "azure", "web"]),
    {"kind": "Secret", "metadata": {"name": "bad"}, "data": {"https-host": "!", "headers": ""}},
    named_secret("google", **{"gcloud-application-credentials.json": "hidden"}),
    named_secret("azure", AZ_CLIENT_ID="hidden", AZURE_STORAGE_ACCESS_KEY="hidden"),
    named_secret("web", **{"https-host": "example.com\n", "headers": "hidden"}),
]


@pytest.mark.parametrize(
    ("uri", "name", "entries"),
    [
        (
            "gs://b/m",
            "google",
            {"GOOGLE_APPLICATION_CREDENTIALS_JSON": "gcloud-application-credentials.json"},
        ),
        (
            "https://a.blob.core.windows.net/c/m",
            "azure",
            {
                "AZURE_CLIENT_ID": "AZ_CLIENT_ID",
                "AZURE_STORAGE_ACCESS_KEY": "AZURE_STORAGE_ACCESS_KEY",
            },
        ),
        ("https://example.com/m.zip", "web", {"example.com-headers": "headers"}),
    ],
)
def test_each_store_gets_only_its_own_secret_in_a_pod_and_under_up(uri, name, entries, tmp_path):
    spec = pod_of(manifest(uri=uri), *OTHER_STORES)
    assert {
        variable: value for variable, value in env_of(spec).items() if "secretKeyRef" in value
    } == {
        variable: {"secretKeyRef": {"name": name, "key": key}} for variable, key in entries.items()
    }
    assert "hidden" not in json.dumps(spec)
    file = write(tmp_path / "m.yaml", manifest(uri=uri), *OTHER_STORES)
    assert ManifestWatcher([file]).services[0].resolved_env == dict.fromkeys(entries, "hidden")
