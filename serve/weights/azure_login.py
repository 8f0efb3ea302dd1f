"""Authorizes requests to Azure Blob Storage with the credentials in the environment."""

import base64
import hmac
import os
import re
import threading
import time
from email.utils import formatdate
from typing import Any

import httpx
from azure.core.credentials import AccessToken, TokenCredential
from azure.core.exceptions import AzureError, ServiceRequestError, ServiceResponseError
from azure.identity import (
    ClientSecretCredential,
    ManagedIdentityCredential,
    WorkloadIdentityCredential,
)

from headrace_core.errors import HeadraceError
from manifests.stores.azure import KEY_VARIABLE, PRINCIPAL_VARIABLES
from serve.weights.source import BadCredentials, StoreUnreachable

_SCOPE = "https://storage.azure.com/.default"
_RENEW_BEFORE_S = 120
# The headers that a Shared Key signature covers, in its order.
_SIGNED_HEADERS = """
    content-encoding content-language content-length content-md5 content-type date
    if-modified-since if-match if-none-match if-unmodified-since range
"""


class AzureLogin:
    """Uses a client's token, or else the account's key, or else nothing, as KServe does."""

    def __init__(self, account: str) -> None:
        self._account = account
        self._lock = threading.Lock()
        self._last_token = AccessToken("", 0)
        try:
            self._client = _client_credential()
            self._key = base64.b64decode(os.environ.get(KEY_VARIABLE, "").strip(), validate=True)
        except ValueError as error:
            raise BadCredentials(f"the Azure credentials are malformed: {error}") from None

    def authorize(self, request: httpx.Request) -> None:
        request.headers["x-ms-date"] = formatdate(usegmt=True)
        if self._client:
            request.headers["authorization"] = f"Bearer {self._token(self._client)}"
        elif self._key:
            text = _string_to_sign(self._account, request).encode()
            signature = base64.b64encode(hmac.digest(self._key, text, "sha256")).decode()
            request.headers["authorization"] = f"SharedKey {self._account}:{signature}"

    def _token(self, client: TokenCredential) -> str:
        """Returns the client's token. It is renewed when it is about to expire."""
        try:
            with self._lock:
                if self._last_token.expires_on - time.time() < _RENEW_BEFORE_S:
                    self._last_token = client.get_token(_SCOPE)
                return self._last_token.token
        except AzureError as error:
            kind = StoreUnreachable if _is_outage(error) else HeadraceError
            cause = str(error).strip().splitlines()[0]
            raise kind(f"cannot get Azure's token for {self._account}: {cause}") from None


def _client_credential() -> TokenCredential | None:
    """Returns the one kind of credential that the variables call for.

    Azure's default chain is not used: after a wrong secret it would try the node's identity.
    """
    tenant, client, secret = (
        (os.environ.get(older) or os.environ.get(name, "")).strip()
        for name, older in PRINCIPAL_VARIABLES.items()
    )
    if not client:
        return None
    options: dict[str, Any] = {"retry_total": 0, "connection_timeout": 15, "read_timeout": 30}
    if secret:
        return ClientSecretCredential(
            tenant, client, secret, disable_instance_discovery=True, **options
        )
    if os.environ.get("AZURE_FEDERATED_TOKEN_FILE"):
        return WorkloadIdentityCredential(
            tenant_id=tenant, client_id=client, disable_instance_discovery=True, **options
        )
    return ManagedIdentityCredential(client_id=client)


def _is_outage(error: BaseException | None) -> bool:
    """Returns whether an error, or one that it wraps, is for lack of a usable answer."""
    if re.search(r"HTTP Error: (429|5\d\d)", str(error)):  # MSAL gives the status only as text
        return True
    while error:
        status = getattr(error, "status_code", None) or 0
        if isinstance(error, ServiceRequestError | ServiceResponseError) or status >= 429:
            return True
        error = error.__cause__ or error.__context__
    return False


def _string_to_sign(account: str, request: httpx.Request) -> str:
    headers = request.headers
    lines = [request.method, *(headers.get(name, "") for name in _SIGNED_HEADERS.split())]
    lines += [f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")]
    lines.append(f"/{account}{request.url.raw_path.partition(b'?')[0].decode()}")
    lines += [f"{name}:{value}" for name, value in sorted(request.url.params.items())]
    return "\n".join(lines)
