"""KServe's ways to name S3 credentials, turned into variables. Secret values go by reference."""

import base64
import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from headrace_core.errors import HeadraceError
from headrace_core.kube.objects import Object, dig
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec

# Finds a Secret or a ServiceAccount, by kind and name, in the service's own namespace.
Lookup = Callable[[str, str], Awaitable[Object | None]]

_STORAGE_CONFIG = "storage-config"
_KEY_NAMES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("awsAccessKeyID", "awsSecretAccessKey"),
)
_VARIABLES = {
    "s3-endpoint": "S3_ENDPOINT",
    "s3-usehttps": "S3_USE_HTTPS",
    "s3-region": "AWS_DEFAULT_REGION",
    "s3-verifyssl": "S3_VERIFY_SSL",
    "s3-useanoncredential": "awsAnonymousCredential",
    "s3-usevirtualbucket": "S3_USER_VIRTUAL_BUCKET",
    "s3-useaccelerate": "S3_USE_ACCELERATE",
    "s3-cabundle": "AWS_CA_BUNDLE",
}


class MissingSecret(HeadraceError):
    pass


class Credentials(NamedTuple):
    env: tuple[Object, ...] = ()
    ca_config_map: str = ""


def service_account(service: ServiceSpec, settings: Settings) -> str:
    named = service.pod.get("serviceAccountName") or service.pod.get("serviceAccount")
    return str(named or settings.service_account)


async def resolve_credentials(
    service: ServiceSpec, settings: Settings, lookup: Lookup
) -> Credentials:
    async def secret(name: str, named_by: str) -> Object:
        if found := await lookup("Secret", name):
            return found
        raise MissingSecret(
            f"the Secret {name}, named by {named_by}, does not exist in {service.namespace}"
        )

    if service.storage is not None:
        key = service.storage.get("key")
        if key and key not in _keys(await lookup("Secret", _STORAGE_CONFIG) or {}):
            connection = await lookup("Secret", key) or {}
            if "AWS_S3_ENDPOINT" in _keys(connection):
                return _from_connection(service.storage, connection)
        return _from_storage_config(service.storage, await secret(_STORAGE_CONFIG, "model.storage"))
    schemes = {source.uri.lower().partition("://")[0] for source in service.sources}
    if not schemes & {"s3", "hf"}:
        return Credentials()
    account_name = service_account(service, settings) or "default"
    # A missing ServiceAccount is left to Kubernetes, which refuses the pods and says so.
    account = await lookup("ServiceAccount", account_name) or {}
    if service.storage_secret:
        secrets = [await secret(service.storage_secret, "the storageSecretName annotation")]
    else:
        if not isinstance(listed := account.get("secrets", []), list):
            raise MissingSecret(f"the secrets of the ServiceAccount {account_name} are not a list")
        names = [name for entry in listed if (name := dig(entry, "name"))]
        secrets = [await secret(name, f"the ServiceAccount {account_name}") for name in names]
    found = _from_account(account, secrets) if "s3" in schemes else Credentials()
    tokens = [_reference("HF_TOKEN", s, "HF_TOKEN") for s in secrets if "HF_TOKEN" in _keys(s)]
    return found._replace(env=(*found.env, *tokens[:1])) if "hf" in schemes else found


def _from_account(account: Object, secrets: list[Object]) -> Credentials:
    env: list[Object] = []
    chosen: Object = {}
    for secret in secrets:
        if names := next((names for names in _KEY_NAMES if names[1] in _keys(secret)), None):
            chosen = secret
            env += [_reference(v, secret, key) for v, key in zip(_KEY_NAMES[0], names, strict=True)]
            break
    # With cloud identity there are no keys, and the settings stand on the ServiceAccount.
    chosen = chosen or next(filter(_annotations, secrets), {})
    annotations = _annotations(account) | _annotations(chosen)
    for annotation, variable in _VARIABLES.items():
        if annotation in annotations:
            env.append({"name": variable, "value": annotations[annotation].replace("$", "$$")})
        elif variable in _keys(chosen):
            env.append(_reference(variable, chosen, variable))
    for variable in ("AWS_ENDPOINT_URL", "AWS_SESSION_TOKEN"):
        overridden = variable == "AWS_ENDPOINT_URL" and "s3-endpoint" in annotations
        if variable in _keys(chosen) and not overridden:
            env.append(_reference(variable, chosen, variable))
    return Credentials(tuple(env), annotations.get("s3-cabundle-configmap", ""))


def _from_storage_config(storage: Object, secret: Object) -> Credentials:
    parameters = storage.get("parameters", {})
    key = storage.get("key") or ("default_s3" if "type" in parameters else "default")
    if key not in _keys(secret):
        raise MissingSecret(f"the Secret {_STORAGE_CONFIG} has no key {key}")
    try:
        text = dig(secret, "stringData", key) or base64.b64decode(secret["data"][key])
        ca_config_map = str((json.loads(text) | parameters).get("cabundle_configmap", ""))
    except (ValueError, TypeError, KeyError):
        raise MissingSecret(f"the key {key} of {_STORAGE_CONFIG} is not a JSON object") from None
    env = [_reference("STORAGE_CONFIG", secret, key)]
    if parameters:
        overrides = json.dumps(parameters, sort_keys=True).replace("$", "$$")
        env.append({"name": "STORAGE_OVERRIDE_CONFIG", "value": overrides})
    return Credentials(tuple(env), ca_config_map)


def _from_connection(storage: Object, secret: Object) -> Credentials:
    """OpenShift AI's data connection, from which its controller would write storage-config."""
    names = {name: name for name in (*_KEY_NAMES[0], "AWS_DEFAULT_REGION", "AWS_S3_BUCKET")}
    names["AWS_S3_ENDPOINT"] = "S3_ENDPOINT"
    env = [
        _reference(variable, secret, key) for key, variable in names.items() if key in _keys(secret)
    ]
    written = {
        name: text.replace("$", "$$") for name, text in storage.get("parameters", {}).items()
    }
    bucket = {"bucket": "$(AWS_S3_BUCKET)"} if "AWS_S3_BUCKET" in _keys(secret) else {}
    return Credentials(
        (*env, {"name": "STORAGE_OVERRIDE_CONFIG", "value": json.dumps(bucket | written)})
    )


def _keys(secret: Object) -> set[str]:
    parts = secret.get("data"), secret.get("stringData")
    return {key for part in parts if isinstance(part, dict) for key in part}


def _annotations(holder: Object) -> dict[str, str]:
    prefix = "serving.kserve.io/"
    if not isinstance(found := dig(holder, "metadata", "annotations"), dict):
        return {}
    return {
        k.removeprefix(prefix): str(v) for k, v in found.items() if k.startswith(prefix + "s3-")
    }


def _reference(variable: str, secret: Object, key: str) -> Object:
    source = {"secretKeyRef": {"name": secret["metadata"]["name"], "key": key}}
    return {"name": variable, "valueFrom": source}
