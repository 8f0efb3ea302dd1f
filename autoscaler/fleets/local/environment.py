"""Builds a local replica's environment from the manifests' Secrets and the user's shell."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace_core.errors import bounded_warnings
from headrace_core.kube.objects import Object
from manifests.names import known_pod_fields
from manifests.parse.command_line import API_KEY_VARIABLE
from manifests.parse.documents import Document, find_object
from manifests.parse.environment import container_variables, lookup_in
from manifests.render.credentials import Credentials, MissingSecret, resolve_credentials
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec
from serve.protocol import TOKEN_VARIABLE

# If the manifests set one of these keys, the shell's values of its list would conflict with it.
_CONFLICTING_VARIABLES = {
    "AWS_SECRET_ACCESS_KEY": ("AWS_SESSION_TOKEN", "AWS_PROFILE"),
    "S3_ENDPOINT": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "AWS_ENDPOINT_URL": ("AWS_ENDPOINT_URL_S3",),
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
