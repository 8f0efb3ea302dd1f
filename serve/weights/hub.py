"""Lists weights on the Hugging Face Hub with its own library, and reads them by byte ranges."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from huggingface_hub import HfApi, constants, get_token, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import RepoFile, RepoFolder

# The HTTP library whose errors `HfApi` raises, which differs between the library's major versions.
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from headrace_core.errors import BadInput, HeadraceError
from manifests.stores.hub import HubUri
from serve.weights.source import CHUNK_BYTES, File, StoreUnreachable

_CONNECT_TIMEOUT_S = 15
_MIN_READ_TIMEOUT_S = 30  # HF_HUB_DOWNLOAD_TIMEOUT may raise it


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
        self._http = httpx.Client(
            headers={"authorization": f"Bearer {token}"} if token else {},
            follow_redirects=True,
            timeout=httpx.Timeout(self._read_timeout_s, connect=_CONNECT_TIMEOUT_S),
        )

    def list_files(self) -> list[File]:
        if constants.HF_HUB_OFFLINE:
            raise StoreUnreachable(f"cannot list {self.name}: HF_HUB_OFFLINE is set")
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
        # The versions enter the cache's digests, which are a stored format.
        return [
            File(item.path, item.size, item.lfs.sha256 if item.lfs else item.blob_id)
            for item in tree
            if isinstance(item, RepoFile)
        ]

    def _list_tree(self) -> list[RepoFile | RepoFolder]:
        """Lists the commit's files and folders, or raises `TimeoutError` after the read timeout.

        `list_repo_tree` takes no timeout, and waits out a rate limit for minutes. So it runs on a
        daemon thread, which is abandoned at the deadline.
        """
        tree: Future[list[RepoFile | RepoFolder]] = Future()

        def list_tree() -> None:
            try:
                items = self._api.list_repo_tree(
                    self._uri.repository, recursive=True, revision=self._commit
                )
                tree.set_result(list(items))
            except Exception as error:
                tree.set_exception(error)

        threading.Thread(target=list_tree, name="hub-listing", daemon=True).start()
        return tree.result(self._read_timeout_s)

    def read(self, file: File, start: int, end: int) -> Iterator[bytes]:
        url = hf_hub_url(self._uri.repository, file.path, revision=self._commit)
        headers = {"range": f"bytes={start}-{end - 1}", "accept-encoding": "identity"}
        with self._translate_errors(), self._http.stream("GET", url, headers=headers) as response:
            if response.is_error:
                raise self._status_error(response.status_code)
            if response.status_code != 206 and end - start != file.size:
                raise HeadraceError(f"{self._endpoint} does not serve ranges of {file.path}")
            yield from response.iter_bytes(CHUNK_BYTES)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turns the errors of the Hub's library and of its HTTP client into Headrace's."""
        try:
            yield
        except HFValidationError as error:
            raise BadInput(f"{self._uri} names no model: {error}") from None
        except HfHubHTTPError as error:
            raise self._status_error(error.response.status_code) from None
        except (httpx.TransportError, TimeoutError) as error:
            cause = str(error) or "timed out"
            raise StoreUnreachable(
                f"cannot read {self.name}: {self._endpoint} did not answer: {cause}"
            ) from None
        except (KeyError, TypeError, ValueError) as error:  # such as a proxy's page of HTML
            raise StoreUnreachable(
                f"cannot read {self.name}: {self._endpoint} did not answer as the Hub does: {error}"
            ) from None

    def _status_error(self, status: int) -> HeadraceError:
        if status in (401, 403, 404):  # the Hub does not tell a private model from a missing one
            return BadInput(
                f"{self._uri} was not found ({status}); check the name and revision, "
                "and for a private or gated model set HF_TOKEN"
            )
        message = f"cannot read {self.name}: {self._endpoint} answered {status}"
        if status >= 500 or status == 429:
            return StoreUnreachable(message)
        return HeadraceError(message)
