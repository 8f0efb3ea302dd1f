"""Turns the storage credentials that a service names into environment variables for its pod.

KServe has three ways to name them: a ServiceAccount and its Secrets, an entry of the Secret
`storage-config`, and an OpenShift AI data connection. Secret values go to the pod by reference.
"""

import json
from collections.abc import Awaitable, Callable

from headrace_core.errors import HeadraceError
from headrace_core.kube.objects import Object, dig
from manifests.parse.command_line import escape_variables
from manifests.parse.uri import parse_uri
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec
from manifests.stores import STORES
from manifests.stores.store import Credentials as Credentials
from manifests.stores.store import decode_entry, entry_names, secret_variable

# Finds a Secret or a ServiceAccount, by kind and name, in the service's own namespace.
Lookup = Callable[[str, str], Awaitable[Object | None]]

_STORAGE_CONFIG_SECRET = "storage-config"
_VARIABLE_BY_CONNECTION_ENTRY = {
    "AWS_ACCESS_KEY_ID": "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY": "AWS_SECRET_ACCESS_KEY",
    "AWS_DEFAULT_REGION": "AWS_DEFAULT_REGION",
    "AWS_S3_BUCKET": "AWS_S3_BUCKET",
    "AWS_S3_ENDPOINT": "S3_ENDPOINT",
}


class MissingSecret(HeadraceError):
    """A Secret that a service's credentials depend on does not exist, or cannot be used."""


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
        if key and key not in entry_names(await lookup("Secret", _STORAGE_CONFIG_SECRET) or {}):
            connection = await lookup("Secret", key) or {}
            if "AWS_S3_ENDPOINT" in entry_names(connection):
                return _from_data_connection(service.storage, connection)
        storage_config = await require_secret(_STORAGE_CONFIG_SECRET, "model.storage")
        return _from_storage_config(service.storage, storage_config)

    used = {type(parse_uri(source.uri)) for source in service.sources}
    finders = [store.credentials for store in STORES if store in used and store.credentials]
    if not finders:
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

    found = [find(account, secrets) for find in finders]
    env = tuple(_escaped(variable) for part in found for variable in part.env)
    return Credentials(env, next(filter(None, (part.ca_config_map for part in found)), ""))


def _escaped(variable: Object) -> Object:
    """Returns an item of `env` in whose value Kubernetes expands nothing."""
    if "value" not in variable:
        return variable
    return variable | {"value": escape_variables(variable["value"])}


def _from_storage_config(storage: Object, secret: Object) -> Credentials:
    """Passes on one entry of `storage-config`, a JSON object, and the parameters to override it."""
    parameters = storage.get("parameters", {})
    default_key = "default_s3" if "type" in parameters else "default"
    key = storage.get("key") or default_key
    if key not in entry_names(secret):
        raise MissingSecret(f"the Secret {_STORAGE_CONFIG_SECRET} has no key {key}")
    try:
        config = json.loads(decode_entry(secret, key)) | parameters
        ca_config_map = str(config.get("cabundle_configmap", ""))
    except (ValueError, TypeError, KeyError):
        problem = f"the key {key} of {_STORAGE_CONFIG_SECRET} is not a JSON object"
        raise MissingSecret(problem) from None
    env = [secret_variable("STORAGE_CONFIG", secret, key)]
    if parameters:
        overrides = escape_variables(json.dumps(parameters, sort_keys=True))
        env.append({"name": "STORAGE_OVERRIDE_CONFIG", "value": overrides})
    return Credentials(tuple(env), ca_config_map)


def _from_data_connection(storage: Object, secret: Object) -> Credentials:
    """Reads an OpenShift AI data connection, from which its controller writes `storage-config`."""
    entries = entry_names(secret)
    env = [
        secret_variable(variable, secret, entry)
        for entry, variable in _VARIABLE_BY_CONNECTION_ENTRY.items()
        if entry in entries
    ]
    overrides = {"bucket": "$(AWS_S3_BUCKET)"} if "AWS_S3_BUCKET" in entries else {}
    for name, value in storage.get("parameters", {}).items():
        overrides[name] = escape_variables(value)
    env.append({"name": "STORAGE_OVERRIDE_CONFIG", "value": json.dumps(overrides)})
    return Credentials(tuple(env))
