"""Weights on the Hugging Face Hub, read by ranges like any other source."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from huggingface_hub import constants, get_token, hf_hub_url

from headrace_core.errors import BadInput, HeadraceError
from manifests.parse.uri import HubUri
from serve.weights.source import CHUNK_BYTES, File, StoreUnreachable


class HubSource:
    def __init__(self, uri: HubUri) -> None:
        self._uri = uri
        self._commit = uri.revision
        self.name = f"hf://{uri.repository}"
        self.identity = f"{constants.ENDPOINT} {uri}"
        token = get_token()
        self._http = httpx.Client(
            headers={"authorization": f"Bearer {token}"} if token else {},
            follow_redirects=True,
            timeout=httpx.Timeout(max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT), connect=15),
        )

    def list_files(self) -> list[File]:
        if constants.HF_HUB_OFFLINE:
            raise StoreUnreachable(f"cannot list {self.name}: HF_HUB_OFFLINE is set")
        api = f"{constants.ENDPOINT}/api/models/{self._uri.repository}"
        revision = self._uri.revision.replace("/", "%2F")
        with self._get(f"{api}/revision/{revision}") as response:
            response.read()
            self._commit = response.json()["sha"]  # every later read is pinned to this
        files = []
        page: str | None = f"{api}/tree/{self._commit}?recursive=true"
        while page:
            with self._get(page) as response:
                response.read()
            files += [
                File(item["path"], item["size"], (item.get("lfs") or item)["oid"])
                for item in response.json()
                if item["type"] == "file"
            ]
            page = response.links.get("next", {}).get("url")
        return files

    def read(self, file: File, start: int, end: int) -> Iterator[bytes]:
        url = hf_hub_url(self._uri.repository, file.path, revision=self._commit)
        headers = {"range": f"bytes={start}-{end - 1}", "accept-encoding": "identity"}
        with self._get(url, headers) as response:
            if response.status_code != 206 and end - start != file.size:
                raise HeadraceError(f"{constants.ENDPOINT} does not serve ranges of {file.path}")
            yield from response.iter_bytes(CHUNK_BYTES)

    @contextmanager
    def _get(self, url: str, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream("GET", url, headers=headers) as response:
                self._check(response.status_code)
                yield response
        except httpx.TransportError as error:
            raise StoreUnreachable(
                f"cannot read {self.name}: {constants.ENDPOINT} did not answer: {error}"
            ) from None

    def _check(self, status: int) -> None:
        if status in (401, 403, 404):  # the Hub does not tell a private model from a missing one
            raise BadInput(
                f"{self._uri} was not found ({status}); check the name and revision, "
                "and for a private or gated model set HF_TOKEN"
            )
        if status >= 400:
            kind = StoreUnreachable if status >= 500 or status == 429 else HeadraceError
            raise kind(f"cannot read {self.name}: {constants.ENDPOINT} answered {status}")
