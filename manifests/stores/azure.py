"""Describes Azure Blob Storage as a store, with the Secrets that KServe reads for it."""

import re
from dataclasses import dataclass, field
from typing import Self

from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object
from manifests.stores.store import (
    Credentials,
    StoreUri,
    entry_names,
    percent_decode,
    secret_variable,
)

KEY_VARIABLE = "AZURE_STORAGE_ACCESS_KEY"
# The variables of a service principal, each with the older spelling that KServe also reads.
PRINCIPAL_VARIABLES = {
    "AZURE_TENANT_ID": "AZ_TENANT_ID",
    "AZURE_CLIENT_ID": "AZ_CLIENT_ID",
    "AZURE_CLIENT_SECRET": "AZ_CLIENT_SECRET",
}
_HOST = re.compile(
    r"[a-z0-9-]+\.(z\d{1,2}\.)?(?P<service>blob|file|dfs)\."
    r"(core\.(windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)|storage\.azure\.net)"
)
_FORM = "https://ACCOUNT.blob.core.windows.net/CONTAINER/PATH"


def _find_login(account: Object, secrets: list[Object]) -> Credentials:
    """Takes a service principal or an access key from the first Secret that has either."""
    for secret in secrets:
        entries = entry_names(secret)
        env = [
            secret_variable(variable, secret, variable if variable in entries else older)
            for variable, older in (PRINCIPAL_VARIABLES | {KEY_VARIABLE: KEY_VARIABLE}).items()
            if entries.intersection((variable, older))
        ]
        if env:
            return Credentials(tuple(env))
    return Credentials()


@dataclass(frozen=True)
class AzureUri(StoreUri):
    """A prefix or a blob in a container: `https://ACCOUNT.blob.core.windows.net/CONTAINER/PATH`."""

    schemes = ("https",)
    reader = "serve.weights.azure:open_reader"
    credentials = _find_login

    host: str
    container: str
    prefix: str  # without a slash at either end
    signature: str = field(default="", repr=False)  # a shared access signature, as a query

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self | None:
        address, _, signature = location.partition("?")
        host, _, path = address.partition("/")
        if not (match := _HOST.fullmatch(host.lower())):
            return None
        if match["service"] == "file":
            raise BadInput("an Azure file share is not read; mount it as a claim, and write pvc://")
        container, _, prefix = percent_decode(path).partition("/")
        if not re.fullmatch(r"\$?[a-z0-9][a-z0-9-]{0,62}", container):
            raise BadInput(f"the address names no container; write {_FORM}")
        # A Data Lake account serves the same files as blobs.
        return cls(match[0].replace(".dfs.", ".blob."), container, prefix.strip("/"), signature)

    @property
    def account(self) -> str:
        return self.host.partition(".")[0]

    def __str__(self) -> str:
        return f"https://{self.host}/{self.container}/{self.prefix}"
