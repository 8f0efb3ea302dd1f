"""Makes the requests of the stores that are read over plain HTTP, and translates their errors."""

import re
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import httpx

from headrace_core.errors import BadInput, HeadraceError
from serve.weights.connections import MAX_CONNECTIONS
from serve.weights.source import (
    CHUNK_BYTES,
    MAX_REASON_CHARACTERS,
    SourceChanged,
    StoreBusy,
    StoreUnreachable,
    is_busy_status,
)

_TIMEOUT = httpx.Timeout(30, connect=15)
_MAX_ERROR_BYTES = 4096
# Where Google's JSON and the XML of Azure and S3 have their reason.
_REASON = re.compile(r'"message":\s*"((?:[^"\\]|\\.)*)"|<Code>([^<]*)</Code>\s*<Message>([^<\n]*)')


class NotFound(BadInput):
    """The store has nothing at an address."""


class AccessDenied(HeadraceError):
    """The store refused the credentials, or asked for some."""


class HttpStore:
    """Holds the connections to one store. It never retries, since the download does."""

    def __init__(self, authorize: Callable[[httpx.Request], None], access_hint: str) -> None:
        """`authorize` is given every request, redirects included. The hint follows a refusal."""
        self._access_hint = access_hint
        try:
            self._client = httpx.Client(
                headers={"accept-encoding": "identity"},
                event_hooks={"request": [authorize]},
                follow_redirects=True,
                limits=httpx.Limits(
                    max_connections=None, max_keepalive_connections=MAX_CONNECTIONS
                ),
                timeout=_TIMEOUT,
            )
        except OSError as error:
            raise BadInput(f"SSL_CERT_FILE cannot be read: {error}") from None

    @contextmanager
    def open(
        self, action: str, url: httpx.URL, headers: Mapping[str, str] = {}, method: str = "GET"
    ) -> Iterator[httpx.Response]:
        """Yields a successful response, whose body is unread. `action` completes "cannot ..."."""
        prefix = f"cannot {action}: {url.netloc.decode()}"  # the URL may hold a signature
        try:
            with self._client.stream(method, url, headers=headers) as response:
                if not response.is_success:
                    raise self._status_error(prefix, response)
                yield response
        except (httpx.TooManyRedirects, httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
            raise HeadraceError(f"{prefix} redirects wrongly: {error}") from None
        except httpx.RequestError as error:
            if _is_untrusted(error):
                raise HeadraceError(
                    f"{prefix} is not trusted ({error}); for a private CA set SSL_CERT_FILE"
                ) from None
            cause = str(error) or "timed out"
            raise StoreUnreachable(f"{prefix} did not answer: {cause}") from None

    def get(self, action: str, url: httpx.URL) -> bytes:
        with self.open(action, url) as response:
            return response.read()

    @contextmanager
    def open_range(
        self, name: str, url: httpx.URL, start: int, end: int, headers: Mapping[str, str] = {}
    ) -> Iterator[httpx.Response]:
        """Yields the response with exactly these bytes of a file that has been listed."""
        asked = f"{start}-{end - 1}"
        try:
            with self.open(f"read {name}", url, {"range": f"bytes={asked}", **headers}) as response:
                is_range = response.headers.get("content-range", "").startswith(f"bytes {asked}/")
                is_whole = not start and response.headers.get("content-length") == str(end)
                if not (is_range if response.status_code == 206 else is_whole):
                    raise HeadraceError(f"cannot read {name}: it did not send the bytes {asked}")
                yield response
        except NotFound:
            raise changed(name) from None

    def _status_error(self, prefix: str, response: httpx.Response) -> HeadraceError:
        status = response.status_code
        message = f"{prefix} answered {status}: {_reason(response)}"
        if status in (401, 403):
            return AccessDenied(f"{message}; {self._access_hint}")
        if status in (404, 410):
            return NotFound(message)
        if status in (412, 416):
            return SourceChanged(f"{message}; it changed during the download")
        if is_busy_status(status):
            return StoreBusy(message, response.headers)
        return HeadraceError(message)


def changed(name: str) -> SourceChanged:
    return SourceChanged(f"cannot read {name}: it changed during the download")


def chunks_of(response: httpx.Response) -> Iterator[bytes]:
    """Yields a body as it is stored, whatever encoding the response claims for it."""
    return response.iter_raw(CHUNK_BYTES)


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turns the errors of reading a malformed answer, such as a proxy's page, into an outage."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
        raise StoreUnreachable(f"cannot list {name}: the answer is malformed: {error!r}") from None


def _reason(response: httpx.Response) -> str:
    """Returns the store's own reason for an error, from the start of its body."""
    body = next(response.iter_bytes(_MAX_ERROR_BYTES), b"").decode(errors="replace")
    if match := _REASON.search(body):
        return ": ".join(filter(None, match.groups()))[:MAX_REASON_CHARACTERS].rstrip(".")
    return str(response.headers.get("x-ms-error-code", response.reason_phrase))


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
