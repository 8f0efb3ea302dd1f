"""Turns the storage credentials that a service names into environment variables for its pod.

KServe has three ways to name them: a ServiceAccount and its Secrets, an entry of the Secret
`storage-config`, and an OpenShift AI data connection. Secret values go to the pod by reference.
"""

import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from headrace_core.errors import HeadraceError
from headrace_core.kube.objects import Object, decode_secret, dig
from manifests.parse.command_line import escape_variables
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec

# Finds a Secret or a ServiceAccount, by kind and name, in the service's own namespace.
Lookup = Callable[[str, str], Awaitable[Object | None]]

_STORAGE_CONFIG_SECRET = "storage-config"
_ACCESS_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# The two spellings of the access key's id and secret among a Secret's entries.
_ACCESS_KEY_ENTRIES = (_ACCESS_KEY_VARIABLES, ("awsAccessKeyID", "awsSecretAccessKey"))
_KSERVE_PREFIX = "serving.kserve.io/"
_VARIABLE_BY_ANNOTATION = {
    "s3-endpoint": "S3_ENDPOINT",
    "s3-usehttps": "S3_USE_HTTPS",
    "s3-region": "AWS_DEFAULT_REGION",
    "s3-verifyssl": "S3_VERIFY_SSL",
    "s3-useanoncredential": "awsAnonymousCredential",
    "s3-usevirtualbucket": "S3_USER_VIRTUAL_BUCKET",
    "s3-useaccelerate": "S3_USE_ACCELERATE",
    "s3-cabundle": "AWS_CA_BUNDLE",
}
_VARIABLE_BY_CONNECTION_ENTRY = {
    "AWS_ACCESS_KEY_ID": "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY": "AWS_SECRET_ACCESS_KEY",
    "AWS_DEFAULT_REGION": "AWS_DEFAULT_REGION",
    "AWS_S3_BUCKET": "AWS_S3_BUCKET",
    "AWS_S3_ENDPOINT": "S3_ENDPOINT",
}


class MissingSecret(HeadraceError):
    """A Secret that a service's credentials depend on does not exist, or cannot be used."""


class Credentials(NamedTuple):
    """What a pod needs to reach its storage.

    Both fields enter the revision hash, and so does the order of the variables.
    """

    env: tuple[Object, ...] = ()
    ca_config_map: str = ""  # the ConfigMap with the CA bundle of the S3 endpoint


def service_account(service: ServiceSpec, settings: Settings) -> str:
    """Returns the name of a pod's ServiceAccount, or "" for the namespace's default."""
    name = service.pod.get("serviceAccountName") or service.pod.get("serviceAccount")
    return str(name or settings.service_account)


async def resolve_credentials(
    service: ServiceSpec, settings: Settings, lookup: Lookup
) -> Credentials:
    """Finds the credentials for a service's storage. Raises `MissingSecret`."""

    async def require_secret(name: str, named_by: str) -> Object:
        if secret := await lookup("Secret", name):
            return secret
        raise MissingSecret(
            f"the Secret {name}, named by {named_by}, does not exist in {service.namespace}"
        )

    if service.storage is not None:
        key = service.storage.get("key")
        if key and key not in _entry_names(await lookup("Secret", _STORAGE_CONFIG_SECRET) or {}):
            connection = await lookup("Secret", key) or {}
            if "AWS_S3_ENDPOINT" in _entry_names(connection):
                return _from_data_connection(service.storage, connection)
        storage_config = await require_secret(_STORAGE_CONFIG_SECRET, "model.storage")
        return _from_storage_config(service.storage, storage_config)

    schemes = {source.uri.lower().partition("://")[0] for source in service.sources}
    if not schemes & {"s3", "hf"}:
        return Credentials()
    account_name = service_account(service, settings) or "default"
    # A missing ServiceAccount is left to Kubernetes, which refuses the pods and says so.
    account = await lookup("ServiceAccount", account_name) or {}
    if service.storage_secret:
        secret_names, named_by = [service.storage_secret], "the storageSecretName annotation"
    else:
        named_by = f"the ServiceAccount {account_name}"
        references = account.get("secrets", [])
        if not isinstance(references, list):
            raise MissingSecret(f"the secrets of {named_by} are not a list")
        secret_names = [reference["name"] for reference in references if dig(reference, "name")]
    secrets = [await require_secret(name, named_by) for name in secret_names]

    credentials = _from_service_account(account, secrets) if "s3" in schemes else Credentials()
    if "hf" in schemes:
        credentials = credentials._replace(env=(*credentials.env, *_hub_token_env(secrets)))
    return credentials


def _from_service_account(account: Object, secrets: list[Object]) -> Credentials:
    """Takes the S3 access key from the first Secret that has one, and the S3 settings beside it."""
    secret, env = _find_access_key(secrets)
    if not secret:
        # With cloud identity there is no key. The settings are then on the ServiceAccount, or on
        # any of its Secrets.
        secret = next(filter(_s3_annotations, secrets), {})
    annotations = _s3_annotations(account) | _s3_annotations(secret)
    entry_names = _entry_names(secret)
    for annotation, variable in _VARIABLE_BY_ANNOTATION.items():
        if annotation in annotations:
            env.append({"name": variable, "value": escape_variables(annotations[annotation])})
        elif variable in entry_names:
            env.append(_secret_variable(variable, secret, variable))
    if "AWS_ENDPOINT_URL" in entry_names and "s3-endpoint" not in annotations:
        env.append(_secret_variable("AWS_ENDPOINT_URL", secret, "AWS_ENDPOINT_URL"))
    if "AWS_SESSION_TOKEN" in entry_names:
        env.append(_secret_variable("AWS_SESSION_TOKEN", secret, "AWS_SESSION_TOKEN"))
    return Credentials(tuple(env), annotations.get("s3-cabundle-configmap", ""))


def _find_access_key(secrets: list[Object]) -> tuple[Object, list[Object]]:
    """Returns the first Secret with an S3 access key and the key's variables, or both empty."""
    id_variable, secret_variable = _ACCESS_KEY_VARIABLES
    for secret in secrets:
        for id_entry, secret_entry in _ACCESS_KEY_ENTRIES:
            if secret_entry in _entry_names(secret):
                return secret, [
                    _secret_variable(id_variable, secret, id_entry),
                    _secret_variable(secret_variable, secret, secret_entry),
                ]
    return {}, []


def _hub_token_env(secrets: list[Object]) -> list[Object]:
    """Returns the variable HF_TOKEN from the first Secret that has it, if one does."""
    for secret in secrets:
        if "HF_TOKEN" in _entry_names(secret):
            return [_secret_variable("HF_TOKEN", secret, "HF_TOKEN")]
    return []


def _from_storage_config(storage: Object, secret: Object) -> Credentials:
    """Passes on one entry of `storage-config`, a JSON object, and the parameters to override it."""
    parameters = storage.get("parameters", {})
    default_key = "default_s3" if "type" in parameters else "default"
    key = storage.get("key") or default_key
    if key not in _entry_names(secret):
        raise MissingSecret(f"the Secret {_STORAGE_CONFIG_SECRET} has no key {key}")
    try:
        config = json.loads(_decode_entry(secret, key)) | parameters
        ca_config_map = str(config.get("cabundle_configmap", ""))
    except (ValueError, TypeError, KeyError):
        problem = f"the key {key} of {_STORAGE_CONFIG_SECRET} is not a JSON object"
        raise MissingSecret(problem) from None
    env = [_secret_variable("STORAGE_CONFIG", secret, key)]
    if parameters:
        overrides = escape_variables(json.dumps(parameters, sort_keys=True))
        env.append({"name": "STORAGE_OVERRIDE_CONFIG", "value": overrides})
    return Credentials(tuple(env), ca_config_map)


def _from_data_connection(storage: Object, secret: Object) -> Credentials:
    """Reads an OpenShift AI data connection, from which its controller writes `storage-config`."""
    entry_names = _entry_names(secret)
    env = [
        _secret_variable(variable, secret, entry)
        for entry, variable in _VARIABLE_BY_CONNECTION_ENTRY.items()
        if entry in entry_names
    ]
    overrides = {"bucket": "$(AWS_S3_BUCKET)"} if "AWS_S3_BUCKET" in entry_names else {}
    for name, value in storage.get("parameters", {}).items():
        overrides[name] = escape_variables(value)
    env.append({"name": "STORAGE_OVERRIDE_CONFIG", "value": json.dumps(overrides)})
    return Credentials(tuple(env))


def _entry_names(secret: Object) -> set[str]:
    """Returns the names of a Secret's entries. Their values are not decoded, and may be wrong."""
    parts = secret.get("data"), secret.get("stringData")
    return {name for part in parts if isinstance(part, dict) for name in part}


def _decode_entry(secret: Object, name: str) -> bytes:
    """Decodes one entry of a Secret, so that another service's wrong entry does no harm."""
    field = "stringData" if dig(secret, "stringData", name) else "data"
    return decode_secret({field: {name: secret[field][name]}})[name]


def _s3_annotations(item: Object) -> dict[str, str]:
    """Returns KServe's S3 annotations of a Secret or a ServiceAccount, without their prefix."""
    annotations = dig(item, "metadata", "annotations")
    if not isinstance(annotations, dict):
        return {}
    return {
        name.removeprefix(_KSERVE_PREFIX): str(value)
        for name, value in annotations.items()
        if name.startswith(f"{_KSERVE_PREFIX}s3-")
    }


def _secret_variable(variable: str, secret: Object, entry: str) -> Object:
    """Returns an item of `env` that takes its value from an entry of a Secret."""
    source = {"secretKeyRef": {"name": secret["metadata"]["name"], "key": entry}}
    return {"name": variable, "valueFrom": source}
