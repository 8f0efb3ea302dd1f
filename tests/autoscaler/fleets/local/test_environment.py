"""Tests what `up` takes from the Secrets, ConfigMaps and ServiceAccounts among its manifests."""

import base64
import json

import pytest

from autoscaler.fleets.local.environment import replica_environment
from headrace.local.manifest_watcher import ManifestWatcher
from manifests.stores.logins import LOGINS_VARIABLE
from tests.manifests.builders import account, secret
from tests.testbed.product import manifest, write
from tests.testbed.registries import USER, pull_secret

SHELL = {"AWS_ENDPOINT_URL": "http://shell", "AWS_SESSION_TOKEN": "shell", "TOKEN": "shell"}


def data_object(name, kind="Secret", **entries):
    if kind == "Secret":
        entries = {key: base64.b64encode(text.encode()).decode() for key, text in entries.items()}
    return {"kind": kind, "metadata": {"name": name}, "data": entries}


def from_secret(name, key="token"):
    return {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


@pytest.fixture
def load_service(tmp_path):
    return lambda *objects: ManifestWatcher([write(tmp_path / "m.yaml", *objects)]).services[0]


def test_an_account_s_secret_overrides_the_shell(load_service):
    endpoint = {"serving.kserve.io/s3-endpoint": "store:9000"}
    service = load_service(manifest(), account(secrets=["s3"]), secret(endpoint))
    assert replica_environment(service, SHELL) == {
        "AWS_ACCESS_KEY_ID": "my-id",
        "AWS_SECRET_ACCESS_KEY": "my-secret",
        "S3_ENDPOINT": "store:9000",
        "TOKEN": "shell",
    }
    assert "my-secret" not in repr(service)


def test_a_replica_gets_neither_the_master_token_nor_a_key(load_service):
    model = {"envFrom": [{"secretRef": {"name": "s"}}]}
    service = load_service(manifest(model=model), data_object("s", VLLM_API_KEY="sk", OTHER="1"))
    assert replica_environment(service, {"HEADRACE_TOKEN": "master"}) == {"OTHER": "1"}


def test_variables_come_from_secrets_and_config_maps_in_kubernetes_s_order(load_service):
    model = {
        "envFrom": [{"configMapRef": {"name": "c"}, "prefix": "C_"}, {"secretRef": {"name": "s"}}],
        "env": [from_secret("s"), {"name": "token", "value": "$(TOKEN) $$(TOKEN) $(ABSENT)"}],
    }
    service = load_service(
        manifest(model=model), data_object("s", token="a$$b"), data_object("c", "ConfigMap", N=1)
    )
    expected = {"C_N": "1", "TOKEN": "a$$b", "token": "a$$b $(TOKEN) $(ABSENT)"}
    assert (replica_environment(service, {}), service.warnings) == (expected, ())


def test_a_storage_key_is_an_entry_of_storage_config_or_a_data_connection(load_service):
    keyed = manifest(uri="", model={"storage": {"key": "models", "path": "m"}})
    entry = json.dumps({"type": "s3", "bucket": "b"})
    assert load_service(keyed, data_object("storage-config", models=entry)).resolved_env == {
        "STORAGE_CONFIG": entry
    }
    variables = load_service(
        keyed, data_object("models", AWS_S3_ENDPOINT="e", AWS_S3_BUCKET="b")
    ).resolved_env
    assert variables["S3_ENDPOINT"] == "e"
    assert json.loads(variables["STORAGE_OVERRIDE_CONFIG"]) == {"bucket": "b"}


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ([], "the Secret s of default is not among the manifests"),
        ([data_object("s", other="hidden")], "no key token"),
        ([data_object("s") | {"data": {"token": "hidden!"}}], "base64"),
        ([data_object("s") | {"data": ["hidden"]}], "base64"),
        ([data_object("s", token="hidden\0")], "cannot be a variable"),
    ],
)
def test_a_variable_that_cannot_be_resolved_is_left_to_the_shell_with_a_warning(
    load_service, others, cause
):
    service = load_service(manifest(model={"env": [from_secret("s")]}), *others)
    (warning,) = service.warnings
    assert cause in warning and "hidden" not in warning
    assert replica_environment(service, SHELL) == SHELL


@pytest.mark.parametrize("others", [[], [account() | {"metadata": {"name": "a"}, "secrets": 1}]])
def test_the_credentials_of_an_unreadable_account_are_left_to_the_shell(load_service, others):
    (warning,) = load_service(manifest(serviceAccountName="a"), *others).warnings
    assert warning.startswith("storage credentials are taken from this shell")


def test_pull_secrets_are_the_pod_s_or_else_its_account_s(load_service):
    uri = "oci://r.example/m:1"
    others = [
        account() | {"imagePullSecrets": [{"name": "pull"}]},
        pull_secret("r.example", "account's"),
        pull_secret("r.example", "pod's", name="own"),
        pull_secret("elsewhere.example", "unrelated", name="other"),
    ]

    def logins(**pod):
        service = load_service(manifest(uri=uri, **pod), *others)
        return json.loads(replica_environment(service, {})[LOGINS_VARIABLE])

    assert logins() == {"r.example/m": [[USER, "account's"]]}
    own = [{"name": "other"}, {"name": "own"}]
    assert logins(imagePullSecrets=own) == {"r.example/m": [[USER, "pod's"]]}
    assert load_service(manifest(), *others).resolved_env == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "not among the manifests"),
        ("hidden", "needs the key .dockerconfigjson"),
        ('{"auths": ["hidden"]}', "not a JSON object"),
        ('{"auths": {"r.example": {"auth": "hidden"}}}', "USER:PASSWORD in base64"),
    ],
)
def test_an_unusable_pull_secret_is_skipped_with_a_warning(load_service, text, cause):
    others = [data_object("pull", **{".dockerconfigjson": text})] if text else []
    body = manifest(uri="oci://r.example/m:1", imagePullSecrets=[{"name": "pull"}])
    (warning,) = load_service(body, *others).warnings
    assert "the pull secret pull" in warning and cause in warning and "hidden" not in warning


def test_an_azure_key_in_a_secret_wins_over_the_shell_s_client(load_service):
    key = {"AZURE_STORAGE_ACCESS_KEY": "AAAA"}
    service = manifest(uri="https://a.blob.core.windows.net/c/m")
    service = load_service(service, account(secrets=["azure"]), data_object("azure", **key))
    assert replica_environment(service, {"AZURE_CLIENT_ID": "shell"}) == key
