"""Builds a local replica's environment from the manifests' Secrets and the user's shell."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace_core.errors import bounded_warnings
from headrace_core.kube.objects import Object, decode_secret, dig
from manifests.names import known_pod_fields
from manifests.parse.command_line import API_KEY_VARIABLE
from manifests.parse.documents import Document, find_object
from manifests.parse.environment import container_variables, lookup_in
from manifests.parse.uri import parse_uri
from manifests.render.credentials import (
    Credentials,
    MissingSecret,
    resolve_credentials,
    service_account,
)
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec
from manifests.stores.image import ImageUri
from manifests.stores.logins import LOGINS_VARIABLE, Login, find_logins
from serve.protocol import TOKEN_VARIABLE

# If the manifests set one of these keys, the shell's values of its list would conflict with it.
_CONFLICTING_VARIABLES = {
    "AWS_SECRET_ACCESS_KEY": ("AWS_SESSION_TOKEN", "AWS_PROFILE"),
    "S3_ENDPOINT": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "AWS_ENDPOINT_URL": ("AWS_ENDPOINT_URL_S3",),
    "AZURE_STORAGE_ACCESS_KEY": ("AZURE_CLIENT_ID", "AZ_CLIENT_ID"),
    "AZURE_CLIENT_ID": ("AZ_TENANT_ID", "AZ_CLIENT_ID", "AZ_CLIENT_SECRET"),
}


def with_secrets(service: ServiceSpec, documents: Sequence[Document]) -> ServiceSpec:
    """Resolves a service's variables and storage credentials from the objects in the manifests.

    A value that cannot be found there is left to the shell, with a warning.
    """
    warnings: list[str] = []
    env = [
        *_storage_credentials(service, documents, warnings).env,
        *service.container.get("env", []),
    ]
    container = service.container | {"env": env}
    fields = known_pod_fields(service.name, service.namespace, service.pod)
    values = container_variables(
        container, lookup_in(documents, service.namespace), fields, warnings
    )
    values = {name: text for name, text in values.items() if name not in service.key_variables}
    if logins := _registry_logins(service, documents, warnings):
        values[LOGINS_VARIABLE] = json.dumps(logins)
    return replace(
        service, resolved_env=values, warnings=(*service.warnings, *bounded_warnings(warnings))
    )


def replica_environment(service: ServiceSpec, shell: Mapping[str, str]) -> dict[str, str]:
    """Returns the shell's variables, overridden by those of the manifests.

    A replica gets no API key, and not the token from which every service's own is derived.
    """
    from_manifests = service.env | service.resolved_env
    conflicting = {
        other for name in from_manifests for other in _CONFLICTING_VARIABLES.get(name, ())
    }
    inherited = {name: value for name, value in shell.items() if name not in conflicting}
    withheld = {TOKEN_VARIABLE, API_KEY_VARIABLE, *service.key_variables}
    variables = inherited | from_manifests
    return {name: value for name, value in variables.items() if name not in withheld}


def _storage_credentials(
    service: ServiceSpec, documents: Sequence[Document], warnings: list[str]
) -> Credentials:
    async def lookup(kind: str, name: str) -> Object | None:
        item = find_object(documents, kind, service.namespace, name)
        if not item and kind == "ServiceAccount" and name != "default":
            raise MissingSecret(f"the ServiceAccount {name} is not among the manifests")
        return item

    try:
        if service.storage_secret:  # it replaces the Secrets of the pod's ServiceAccount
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


def _registry_logins(
    service: ServiceSpec, documents: Sequence[Document], warnings: list[str]
) -> dict[str, list[Login]]:
    """Returns the logins that a service's pull secrets have for its model images, by image name."""
    uris = [parse_uri(source.uri) for source in service.sources]
    images = {uri.completed().name: uri for uri in uris if isinstance(uri, ImageUri)}
    if not images:
        return {}
    logins: dict[str, list[Login]] = {}
    for name in _pull_secret_names(service, documents):
        try:
            auths = _read_auths(find_object(documents, "Secret", service.namespace, name))
            for image_name, uri in images.items():
                if found := find_logins(auths, uri):
                    logins.setdefault(image_name, []).extend(found)
        except ValueError as error:
            warnings.append(
                f"the pull secret {name} is skipped, and this machine's logins apply: {error}"
            )
    return logins


def _pull_secret_names(service: ServiceSpec, documents: Sequence[Document]) -> list[str]:
    """Returns the pod's pull secrets or, as Kubernetes does if it has none, its account's."""
    account_name = service_account(service, Settings()) or "default"
    account = find_object(documents, "ServiceAccount", service.namespace, account_name) or {}
    references = service.pod.get("imagePullSecrets") or account.get("imagePullSecrets")
    if not isinstance(references, list):
        return []
    return [str(reference["name"]) for reference in references if dig(reference, "name")]


def _read_auths(secret: Object | None) -> object:
    """Returns a pull secret's logins by registry. Raises `ValueError`, which quotes none of it."""
    if not secret:
        raise ValueError("it is not among the manifests")
    try:
        entries = decode_secret(secret)
        if ".dockercfg" in entries:  # the older type of Secret, which OpenShift still makes
            return json.loads(entries[".dockercfg"])
        return json.loads(entries[".dockerconfigjson"])["auths"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("it needs the key .dockerconfigjson, with JSON that has auths") from None
