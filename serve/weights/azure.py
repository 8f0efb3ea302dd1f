"""Reads weights from Azure Blob Storage through its REST API."""

import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote
from xml.etree import ElementTree

import httpx

from headrace_core.errors import BadInput
from manifests.stores.azure import AzureUri
from serve.weights.archive import unpacked_if_archive
from serve.weights.azure_login import AzureLogin
from serve.weights.http_store import AccessDenied, HttpStore, NotFound, chunks_of, parsing
from serve.weights.source import Checksum, File, PackedSource, Source

_ENDPOINT_VARIABLE = "AZURE_STORAGE_SERVICE_ENDPOINT"  # as for Azure's own command line
_API_VERSION = "2023-11-03"
_ACCESS_HINT = (
    "it takes AZURE_STORAGE_ACCESS_KEY, a signature in the address, or an AZURE_CLIENT_ID "
    "with the role Storage Blob Data Reader"
)


class _Blob(NamedTuple):
    name: str
    size: int
    etag: str  # without quotes
    md5: str  # in base64; empty unless the uploader gave one, or sent the blob in one piece


def open_reader(uri: AzureUri) -> Source | PackedSource:
    return unpacked_if_archive(AzureSource(uri))


class AzureSource:
    """Implements `Source` for a prefix, which is read as a folder, or for a single blob."""

    def __init__(self, uri: AzureUri) -> None:
        self._uri = uri
        endpoint = os.environ.get(_ENDPOINT_VARIABLE, "").rstrip("/") or f"https://{uri.host}"
        self._container_url = f"{endpoint}/{uri.container}"
        try:
            self._host = httpx.URL(endpoint).netloc
        except httpx.InvalidURL as error:
            raise BadInput(f"{_ENDPOINT_VARIABLE} is no URL: {error}") from None
        self._login = AzureLogin(uri.account)
        self._store = HttpStore(self._authorize, _ACCESS_HINT)
        self._blobs: dict[str, _Blob] = {}
        self.name = str(uri)
        self.identity = f"{endpoint} {uri}"

    def list_files(self) -> list[File]:
        with parsing(self.name):
            try:
                self._blobs = dict(self._list_folder()) or self._list_single_blob()
            except (AccessDenied, NotFound):  # a signature, or public access, may be for one blob
                self._blobs = self._list_single_blob()
                if not self._blobs:
                    raise
        if not self._blobs:
            raise BadInput(f"nothing is stored under {self.name}; check the address")
        # Azure does not check an MD5 that an uploader sets, so it cannot stand for the content.
        return [
            File(path, blob.size, f"{self.identity} {blob.etag}")
            for path, blob in self._blobs.items()
        ]

    def checksums(self, file: File) -> list[Checksum]:
        md5 = Checksum.from_base64("md5", self._blobs[file.path].md5)
        return [md5] if md5 else []

    def read(self, file: File, start: int, end: int) -> Generator[bytes, None, None]:
        blob = self._blobs[file.path]
        name = f"https://{self._uri.host}/{self._uri.container}/{blob.name}"
        headers = {"if-match": f'"{blob.etag}"'}
        with self._store.open_range(name, self._url(blob.name), start, end, headers) as response:
            yield from chunks_of(response)

    def _list_folder(self) -> Iterator[tuple[str, _Blob]]:
        query = {"restype": "container", "comp": "list", "include": "metadata"}
        if folder := f"{self._uri.prefix}/".removeprefix("/"):  # it keeps `m-v2/` out of `m`
            query["prefix"] = folder
        while True:
            page = ElementTree.fromstring(
                self._store.get(f"list {self.name}", self._url("", query))
            )
            if page.tag != "EnumerationResults":
                raise ValueError(f"it starts with <{page.tag}>")
            for item in page.iterfind("Blobs/Blob"):
                blob = _parse_blob(item)
                # An account with a hierarchical namespace lists its folders too.
                if not blob.name.endswith("/") and item.findtext("Metadata/hdi_isfolder") != "true":
                    yield blob.name.removeprefix(folder), blob
            if not (marker := page.findtext("NextMarker")):
                return
            query["marker"] = marker

    def _list_single_blob(self) -> dict[str, _Blob]:
        """Lists the blob whose name is exactly the prefix, if there is one."""
        if name := self._uri.prefix:
            with (
                suppress(NotFound, AccessDenied),
                self._store.open(f"read {self.name}", self._url(name), method="HEAD") as response,
            ):
                headers = response.headers
                size, etag = int(headers["content-length"]), headers["etag"].strip('"')
                if headers.get("x-ms-meta-hdi_isfolder") != "true":
                    blob = _Blob(name, size, etag, headers.get("content-md5", ""))
                    return {name.rpartition("/")[2]: blob}
        return {}

    def _url(self, blob_name: str, query: dict[str, str] | None = None) -> httpx.URL:
        path = f"/{quote(blob_name)}" if blob_name else ""
        # The signature is passed on as it is, and a space must not become a plus.
        items = [f"{name}={quote(value, safe='')}" for name, value in (query or {}).items()]
        text = "&".join(filter(None, [*items, self._uri.signature]))
        return httpx.URL(self._container_url + path + (f"?{text}" if text else ""))

    def _authorize(self, request: httpx.Request) -> None:
        request.headers["x-ms-version"] = _API_VERSION
        if request.url.netloc == self._host and not self._uri.signature:
            self._login.authorize(request)


def _parse_blob(item: ElementTree.Element) -> _Blob:
    name = item.findtext("Name", "")
    if item.find("Name[@Encoded='true']") is not None:  # it has a character that XML cannot hold
        name = unquote(name)
    return _Blob(
        name,
        int(item.findtext("Properties/Content-Length", "")),
        item.findtext("Properties/Etag", "").strip('"'),
        item.findtext("Properties/Content-MD5", ""),
    )
