"""Speaks the OCI distribution API to one repository, and logs in when it is asked to."""

import base64
import hashlib
import ipaddress
import itertools
import json
import os
import re
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import httpx

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.text import abridge
from manifests.stores.image import DIGEST_PATTERN, ImageUri
from manifests.stores.logins import IDENTITY_TOKEN_USER, Login, login_server
from serve.weights.image.logins import machine_logins
from serve.weights.retry import Retries
from serve.weights.source import (
    MAX_REASON_CHARACTERS,
    File,
    StoreBusy,
    StoreUnreachable,
    is_busy_status,
)

_TIMEOUT = httpx.Timeout(30, connect=15)
_MAX_DOCUMENT_BYTES = 4 << 20  # what registries accept of a manifest
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_REFUSED = (401, 403)


class Registry:
    """Reads the manifests and blobs of one repository, and checks each against its digest."""

    def __init__(self, uri: ImageUri, logins: Sequence[Login] = ()) -> None:
        self._uri, self._logins = uri, logins  # these are tried before this machine's
        self._scheme = "https"
        self._authorization = ""
        self._login_lock = threading.Lock()
        try:
            # httpx drops the authorization when a blob is redirected to another host.
            self._http = httpx.Client(
                headers={"accept-encoding": "identity"},
                follow_redirects=True,
                timeout=_TIMEOUT,
                verify=httpx.create_ssl_context(),
            )
        except OSError as error:
            raise BadInput(f"SSL_CERT_FILE cannot be read: {error.strerror}") from None

    def manifest(self, reference: str) -> bytes:
        """Returns the manifest or the index that has this tag or digest."""
        headers = {"accept": ", ".join(_MANIFEST_TYPES)}
        with self._get(f"manifests/{reference}", headers) as response:
            body = self._read_document(response)
        digest = reference if ":" in reference else response.headers.get("docker-content-digest")
        if digest and re.fullmatch(DIGEST_PATTERN, digest):
            algorithm, _, expected = digest.partition(":")
            if hashlib.new(algorithm, body).hexdigest() != expected:
                raise self._damaged(f"the manifest {digest}")
        return body

    def blob(
        self, layer: File, retries: Retries, stop: threading.Event
    ) -> Generator[bytes, None, None]:
        """Yields a layer, and raises at its end if it was damaged. A retry resumes it."""
        algorithm, _, expected = layer.version.partition(":")
        digest, position = hashlib.new(algorithm), 0
        with retries.attempts(stop) as attempts:
            while position < layer.size:
                try:
                    for chunk in self._blob_from(layer, position):
                        position += len(chunk)
                        if position > layer.size:
                            raise self._damaged(f"the layer {layer.version}")
                        digest.update(chunk)
                        attempts.note_progress()
                        yield chunk
                    break
                except StoreUnreachable as error:
                    attempts.wait_after(error)
        if position != layer.size or digest.hexdigest() != expected:
            raise self._damaged(f"the layer {layer.version}")

    def _blob_from(self, layer: File, start: int) -> Iterator[bytes]:
        headers = {"range": f"bytes={start}-"} if start else {}
        with self._get(f"blobs/{layer.version}", headers) as response:
            skip_bytes = 0 if response.status_code == 206 else start  # ranges are optional
            for chunk in response.iter_raw():
                if len(chunk) > skip_bytes:
                    yield chunk[skip_bytes:]
                skip_bytes = max(0, skip_bytes - len(chunk))

    @contextmanager
    def _get(self, path: str, headers: dict[str, str]) -> Iterator[httpx.Response]:
        """Yields a successful answer. A token that has expired is replaced on the way."""
        try:
            response = self._send(path, headers, self._authorization)
            # A challenge from the host of a redirect must not be given the registry's login.
            if response.status_code == 401 and not response.history:
                response.close()
                with self._login_lock:
                    response = self._log_in(response, path, headers)
            with closing(response):
                if not response.is_success:
                    raise self._status_error(response, path)
                yield response
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise self._transport_error(error) from None

    def _send(self, path: str, headers: dict[str, str], authorization: str) -> httpx.Response:
        url = f"{self._scheme}://{self._uri.registry}/v2/{self._uri.repository}/{path}"
        login = {"authorization": authorization} if authorization else {}
        request = self._http.build_request("GET", url, headers=headers | login)
        try:
            return self._http.send(request, stream=True)
        except httpx.ConnectError as error:
            speaks_no_tls = "[SSL" in str(error) and not _is_untrusted(error)
            may_change = self._scheme == "https" and not self._authorization
            if not (speaks_no_tls and may_change and _allows_http(request.url.host)):
                raise
        self._scheme = "http"
        return self._send(path, headers, authorization)

    def _log_in(
        self, refusal: httpx.Response, path: str, headers: dict[str, str]
    ) -> httpx.Response:
        """Tries each login and then none, and returns the first answer that is no refusal."""
        kind, _, rest = refusal.headers.get("www-authenticate", "").partition(" ")
        challenge = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', rest)}
        for login in itertools.chain(self._logins, machine_logins(self._uri), [None]):
            is_bearer = kind.lower() == "bearer"
            authorization = self._bearer(challenge, login) if is_bearer else _basic(login)
            if not authorization:
                continue
            response = self._send(path, headers, authorization)
            if response.status_code not in _REFUSED:
                self._authorization = authorization
                return response
            response.close()
        return refusal

    def _bearer(self, challenge: dict[str, str], login: Login | None) -> str:
        """Trades a login for a token at the service that a challenge names. "" is a refusal."""
        realm = httpx.URL(challenge.get("realm", ""))
        if realm.scheme not in ("https", self._scheme):
            raise HeadraceError(f"cannot read {self._uri}: its token service is not on HTTPS")
        fields = {
            "service": challenge.get("service", ""),
            "scope": f"repository:{self._uri.repository}:pull",
        }
        if login and login.user == IDENTITY_TOKEN_USER:
            fields |= {"grant_type": "refresh_token", "refresh_token": login.password}
            request = self._http.build_request(
                "POST", realm, data=fields | {"client_id": "headrace"}
            )
        else:
            headers = {"authorization": _basic(login)} if login else {}
            url = realm.copy_merge_params(fields)
            request = self._http.build_request("GET", url, headers=headers)
        # A redirect would carry a refresh token, which is in the body, to wherever it leads.
        follow = request.method == "GET"
        with closing(self._http.send(request, stream=True, follow_redirects=follow)) as response:
            if is_busy_status(response.status_code):
                raise self._status_error(response, "")
            if not response.is_success:
                return ""
            body = self._read_document(response)
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            answer = json.loads(body)
            if re.fullmatch(r"[!-~]+", token := answer.get("token") or answer.get("access_token")):
                return f"Bearer {token}"
        raise StoreUnreachable(f"cannot read {self._uri}: its token service sent no token")

    def _read_document(self, response: httpx.Response) -> bytes:
        body = bytearray()
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise HeadraceError(
                    f"cannot read {self._uri}: an answer is over the limit of 4 MiB"
                )
        return bytes(body)

    def _damaged(self, what: str) -> HeadraceError:
        return HeadraceError(
            f"cannot read {self._uri}: {what} does not match its digest; push the image again"
        )

    def _status_error(self, response: httpx.Response, path: str) -> HeadraceError:
        uri, status = self._uri, response.status_code
        if status in _REFUSED:  # many registries do not tell a private image from a missing one
            return BadInput(
                f"{uri} was refused ({status}); check the name, and for a private image name a "
                f"Secret in imagePullSecrets or run `docker login {login_server(uri)}`"
                f"{self._reason(response)}"
            )
        if status == 404 and path.startswith("blobs/"):
            digest = path.removeprefix("blobs/")
            return HeadraceError(f"cannot read {uri}: its layer {digest} is gone; push it again")
        if status == 404:
            return BadInput(f"{uri} was not found; check the repository and the tag")
        message = f"cannot read {uri}: {uri.registry} answered {status}{self._reason(response)}"
        if is_busy_status(status):
            return StoreBusy(message, response.headers)
        return HeadraceError(message)

    def _reason(self, response: httpx.Response) -> str:
        """Returns the registry's own words from the body of an error, if that is still unread."""
        try:
            words = str(json.loads(self._read_document(response))["errors"][0]["message"])
        except (HeadraceError, httpx.HTTPError, RuntimeError, LookupError, TypeError, ValueError):
            return ""
        return f"; it says: {abridge(words, MAX_REASON_CHARACTERS)}"

    def _transport_error(self, error: Exception) -> HeadraceError:
        cause = str(error) or "timed out"
        if _is_untrusted(error):
            cause += "; for a private CA, set SSL_CERT_FILE"
        elif isinstance(error, httpx.ConnectError) and "[SSL" in cause:
            cause += "; if it speaks plain HTTP, set KSERVE_OCI_INSECURE_REGISTRY=true"
        return StoreUnreachable(
            f"cannot read {self._uri}: {self._uri.registry} did not answer: {cause}"
        )


def _basic(login: Login | None) -> str:
    if not login:
        return ""
    return "Basic " + base64.b64encode(":".join(login).encode(errors="replace")).decode()


def _is_untrusted(error: Exception) -> bool:
    return "CERTIFICATE_VERIFY_FAILED" in str(error)


def _allows_http(host: str) -> bool:
    """Returns whether a registry without TLS may be read. As for Docker, one on loopback may."""
    if os.environ.get("KSERVE_OCI_INSECURE_REGISTRY", "").lower() in ("1", "true", "yes"):
        return True
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
