"""What Kubernetes would put in a replica's environment, from objects among the manifests."""

import asyncio
import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace

from manifests.documents import Document
from manifests.flags import expand
from manifests.kube.credentials import Credentials, MissingSecret, resolve_credentials
from manifests.kube.names import Object, dig
from manifests.kube.settings import Settings
from manifests.read import find_object
from manifests.service import Service

_SOURCES = {"secret": "Secret", "configMap": "ConfigMap"}
# Where the manifests give the first, the shell's values of the others would spoil it.
_OVERRULED = {
    "AWS_SECRET_ACCESS_KEY": ("AWS_SESSION_TOKEN", "AWS_PROFILE"),
    "S3_ENDPOINT": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "AWS_ENDPOINT_URL": ("AWS_ENDPOINT_URL_S3",),
}


class _Unusable(Exception):
    """Its message names an object and never what stands in it."""


def with_secrets(service: Service, documents: Sequence[Document]) -> Service:
    """What cannot be found is left to the shell, with a warning."""
    values: dict[str, str] = {}
    warnings: list[str] = []
    for source in service.container.get("envFrom", []):
        try:
            entries = _entries(service, documents, source, "Ref")
            values |= {f"{source.get('prefix', '')}{name}": text for name, text in entries.items()}
        except _Unusable as error:
            warnings.append(f"envFrom is left to this shell: {error}")
    credentials = _credentials(service, documents, warnings)
    for variable in [*credentials.env, *service.container.get("env", [])]:
        name, source = variable["name"], variable.get("valueFrom")
        if not source:
            values[name] = expand(variable.get("value", ""), values)
            continue
        key = str(next(filter(None, (dig(ref, "key") for ref in source.values())), ""))
        try:
            if key not in (entries := _entries(service, documents, source, "KeyRef")):
                raise _Unusable(f"its source has no key {key}")
            values[name] = entries[key]
        except _Unusable as error:
            warnings.append(f"{name} is taken from this shell: {error}")
    return replace(service, resolved_env=values, warnings=(*service.warnings, *warnings))


def replica_environment(service: Service, shell: Mapping[str, str]) -> dict[str, str]:
    given = service.env | service.resolved_env
    spoiling = {name for first, others in _OVERRULED.items() if first in given for name in others}
    return {name: value for name, value in shell.items() if name not in spoiling} | given


def _credentials(
    service: Service, documents: Sequence[Document], warnings: list[str]
) -> Credentials:
    async def lookup(kind: str, name: str) -> Object | None:
        found = find_object(documents, kind, service.namespace, name)
        if not found and kind == "ServiceAccount" and name != "default":
            raise MissingSecret(f"the ServiceAccount {name} is not among the manifests")
        return found

    try:
        if service.storage_secret:  # which stands in for the account's own Secrets
            service = replace(service, pod={})
        credentials = asyncio.run(resolve_credentials(service, Settings(), lookup))
    except MissingSecret as error:
        warnings.append(f"storage credentials are taken from this shell: {error}")
        return Credentials()
    if credentials.ca_config_map:
        warnings.append(
            f"the CA bundle {credentials.ca_config_map} is not mounted; set AWS_CA_BUNDLE"
        )
    return credentials


def _entries(
    service: Service, documents: Sequence[Document], source: Object, suffix: str
) -> dict[str, str]:
    field = next((field for field in _SOURCES if field + suffix in source), None)
    if not field:
        raise _Unusable("only Secrets and ConfigMaps can be read outside a cluster")
    kind, name = _SOURCES[field], str(dig(source, field + suffix, "name"))
    if not (holder := find_object(documents, kind, service.namespace, name)):
        raise _Unusable(f"the {kind} {name} of {service.namespace} is not among the manifests")
    try:
        entries = {key: _text(value) for key, value in holder.get("data", {}).items()}
        if kind == "Secret":
            entries = {
                key: base64.b64decode("".join(text.split()), validate=True).decode()
                for key, text in entries.items()
            }
        entries |= {key: _text(value) for key, value in holder.get("stringData", {}).items()}
    except (ValueError, AttributeError):
        raise _Unusable(f"the {kind} {name} needs text, and base64 under a Secret's data") from None
    if any("\0" in key + text or "=" in key for key, text in entries.items()):
        raise _Unusable(f"the {kind} {name} has an entry that cannot be a variable")
    return entries


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError
    return str(value).lower() if isinstance(value, bool) else str(value)
