"""Lists weights on the Hugging Face Hub with its own library, and reads them by byte ranges."""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from huggingface_hub import HfApi, constants, get_token, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import RepoFile, RepoFolder

# The HTTP library whose errors `HfApi` raises, which differs between the library's major versions.
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.text import abridge
from manifests.stores.gguf import whole_name
from manifests.stores.hub import HubUri
from serve.weights.connections import MAX_CONNECTIONS
from serve.weights.listing import call_with_deadline
from serve.weights.source import (
    CHUNK_BYTES,
    MAX_REASON_CHARACTERS,
    BadCredentials,
    Checksum,
    File,
    StoreBusy,
    StoreSwitchedOff,
    StoreUnreachable,
    is_busy_status,
)

_CONNECT_TIMEOUT_S = 15
_MIN_READ_TIMEOUT_S = 30  # HF_HUB_DOWNLOAD_TIMEOUT may raise it
_EXPIRED_STATUSES = (400, 401, 403, 404, 410)


class HubSource:
    """Implements `Source` for one revision of a model on the Hub."""

    def __init__(self, uri: HubUri) -> None:
        self._uri = uri
        self._commit = uri.revision  # the listing resolves it, so that all reads see one commit
        self._endpoint = constants.ENDPOINT
        self.name = f"hf://{uri.repository}"
        self.identity = f"{self._endpoint} {uri}"
        token = get_token()
        self._api = HfApi(self._endpoint, token=token)
        self._read_timeout_s = max(_MIN_READ_TIMEOUT_S, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        self._login = {"authorization": f"Bearer {token}"} if token else {}
        self._locations: dict[File, httpx.URL] = {}
        self._resolve_locks: dict[File, threading.Lock] = {}
        self._http = httpx.Client(
            follow_redirects=True,  # which drops the token on the way to another host
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=MAX_CONNECTIONS),
            timeout=httpx.Timeout(self._read_timeout_s, connect=_CONNECT_TIMEOUT_S),
        )

    def list_files(self) -> list[File]:
        if constants.HF_HUB_OFFLINE:
            raise StoreSwitchedOff(f"cannot list {self.name}: HF_HUB_OFFLINE is set")
        with self._translate_errors():
            # This call does not retry, so an outage falls back to the cached copy at once.
            info = self._api.model_info(
                self._uri.repository,
                revision=self._uri.revision,
                expand=["sha"],  # leaves out the model card, which may not parse
                timeout=self._http.timeout,  # type: ignore[arg-type]  # it is passed on to httpx
            )
            self._commit = info.sha or self._commit
            tree = self._list_tree()
        gguf = whole_name(self._uri.gguf_path)
        # The versions enter the cache's digests, which are a stored format.
        files = [
            File(item.path, item.size, item.lfs.sha256 if item.lfs else item.blob_id)
            for item in tree
            if isinstance(item, RepoFile) and (not gguf or whole_name(item.path) == gguf)
        ]
        if gguf and not files:
            raise BadInput(f"{self.name} has no file {self._uri.gguf_path}; check its name")
        return files

    def _list_tree(self) -> list[RepoFile | RepoFolder]:
        """Lists the commit's files and folders, or raises `StoreBusy` after the read timeout.

        `list_repo_tree` takes no timeout, and waits out a rate limit for minutes. So it runs on a
        daemon thread, which is abandoned at the deadline.
        """

        def list_tree() -> list[RepoFile | RepoFolder]:
            repository = self._uri.repository
            return list(self._api.list_repo_tree(repository, recursive=True, revision=self._commit))

        try:
            return call_with_deadline(list_tree, self._read_timeout_s)
        except TimeoutError:
            raise StoreBusy(
                f"cannot list {self.name}: {self._endpoint} did not answer: timed out, "
                "as it does at its rate limit",
                {},
            ) from None

    def checksums(self, file: File) -> list[Checksum]:
        """Returns the version, which is the SHA-256 of an LFS file or else Git's id of the blob."""
        candidates = (Checksum.from_hex(name, file.version) for name in ("sha256", "git-sha1"))
        return [checksum for checksum in candidates if checksum]

    def read(self, file: File, start: int, end: int) -> Generator[bytes, None, None]:
        headers = {"range": f"bytes={start}-{end - 1}", "accept-encoding": "identity"}
        with self._translate_errors(), closing(self._get(file, headers)) as response:
            if response.is_error:
                raise self._status_error(response)
            if response.status_code != 206 and end - start != file.size:
                raise HeadraceError(f"{self._endpoint} does not serve ranges of {file.path}")
            yield from response.iter_bytes(CHUNK_BYTES)

    def _get(self, file: File, headers: dict[str, str]) -> httpx.Response:
        """Requests a file where the Hub last sent us, since the Hub counts each of its redirects.

        One thread at a time asks the Hub: at first, and when the signed address has expired.
        """
        expired = None
        while True:
            with self._resolve_locks.setdefault(file, threading.Lock()):
                location = self._locations.get(file)
                if location is None or location is expired:
                    url = hf_hub_url(self._uri.repository, file.path, revision=self._commit)
                    response = self._send(httpx.URL(url), headers)
                    if response.is_success:
                        self._locations[file] = response.url
                    return response
            response = self._send(location, headers)
            if response.status_code not in _EXPIRED_STATUSES:
                return response
            response.close()
            expired = location

    def _send(self, url: httpx.URL, headers: dict[str, str]) -> httpx.Response:
        hub = httpx.URL(self._endpoint)
        login = self._login if (url.scheme, url.netloc) == (hub.scheme, hub.netloc) else {}
        request = self._http.build_request("GET", url, headers=headers | login)
        return self._http.send(request, stream=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turns the errors of the Hub's library and of its HTTP client into Headrace's."""
        try:
            yield
        except HFValidationError as error:
            raise BadInput(f"{self._uri} names no model: {error}") from None
        except HfHubHTTPError as error:
            raise self._status_error(error.response) from None
        except (httpx.TransportError, TimeoutError) as error:
            cause = str(error) or "timed out"
            raise StoreUnreachable(
                f"cannot read {self.name}: {self._endpoint} did not answer: {cause}"
            ) from None
        except (KeyError, TypeError, ValueError) as error:  # such as a proxy's page of HTML
            raise StoreUnreachable(
                f"cannot read {self.name}: {self._endpoint} did not answer as the Hub does: {error}"
            ) from None

    def _status_error(self, response: httpx.Response) -> HeadraceError:
        status = response.status_code
        reason = abridge(response.headers.get("x-error-message", ""), MAX_REASON_CHARACTERS)
        answer = f"{status}: {reason}" if reason else str(status)
        if status in (401, 403, 404):  # the Hub does not tell a private model from a missing one
            return (BadInput if status == 404 else BadCredentials)(
                f"{self._uri} was not found ({answer}); check the name and revision, "
                "and for a private or gated model set HF_TOKEN"
            )
        message = f"cannot read {self.name}: {self._endpoint} answered {answer}"
        if is_busy_status(status):
            return StoreBusy(message, response.headers)
        return HeadraceError(message)
