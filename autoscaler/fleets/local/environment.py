"""A replica's environment outside a cluster, its storage credentials included."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace_core.kube.objects import Object
from manifests.parse.documents import Document, find_object
from manifests.parse.environment import container_variables
from manifests.render.credentials import Credentials, MissingSecret, resolve_credentials
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec

# Where the manifests give the first, the shell's values of the others would spoil it.
_OVERRULED = {
    "AWS_SECRET_ACCESS_KEY": ("AWS_SESSION_TOKEN", "AWS_PROFILE"),
    "S3_ENDPOINT": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "AWS_ENDPOINT_URL": ("AWS_ENDPOINT_URL_S3",),
}


def with_secrets(service: ServiceSpec, documents: Sequence[Document]) -> ServiceSpec:
    """What cannot be found is left to the shell, with a warning."""
    warnings: list[str] = []
    env = [*_credentials(service, documents, warnings).env, *service.container.get("env", [])]
    container = service.container | {"env": env}
    values = container_variables(container, service.namespace, documents, warnings, {})
    return replace(service, resolved_env=values, warnings=(*service.warnings, *warnings))


def replica_environment(service: ServiceSpec, shell: Mapping[str, str]) -> dict[str, str]:
    given = service.env | service.resolved_env
    spoiling = {name for first, others in _OVERRULED.items() if first in given for name in others}
    return {name: value for name, value in shell.items() if name not in spoiling} | given


def _credentials(
    service: ServiceSpec, documents: Sequence[Document], warnings: list[str]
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
