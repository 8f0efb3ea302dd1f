"""Tests how storage credentials reach a pod."""

import base64
import json

import pytest

from manifests.render.credentials import MissingSecret
from tests.manifests.builders import account, env_of, pod_of, render_objects, secret
from tests.testbed.product import manifest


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
