"""Reads weights from Google Cloud Storage through its JSON API."""

import json
import os
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote

import google.auth
import httpx
from google.auth import exceptions
from google.auth.transport.requests import Request
from google.oauth2 import credentials as user_credentials
from google.oauth2 import service_account

from headrace_core.errors import BadInput, HeadraceError
from manifests.stores.gcs import KEY_VARIABLE, GcsUri
from serve.weights.archive import unpacked_if_archive
from serve.weights.http_store import AccessDenied, HttpStore, NotFound, changed, chunks_of, parsing
from serve.weights.source import (
    BadCredentials,
    Checksum,
    File,
    PackedSource,
    Source,
    StoreUnreachable,
)

_ENDPOINT = "https://storage.googleapis.com"
_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]
_TOKEN_TIMEOUT_S = 30
_ACCESS_HINT = (
    "it takes the role Storage Object Viewer, for the key in GOOGLE_APPLICATION_CREDENTIALS "
    "or a Secret's gcloud-application-credentials.json, or for the pod's workload identity"
)


def open_reader(uri: GcsUri) -> Source | PackedSource:
    return unpacked_if_archive(GcsSource(uri))


class GcsSource:
    """Implements `Source` for a prefix, which is read as a folder, or for a single object."""

    def __init__(self, uri: GcsUri) -> None:
        self._uri = uri
        self._emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        endpoint = self._emulator or _ENDPOINT
        if "://" not in endpoint:
            endpoint = f"http://{endpoint}"
        try:
            self._objects_url = httpx.URL(f"{endpoint}/storage/v1/b/{uri.bucket}/o")
        except httpx.InvalidURL as error:
            raise BadInput(f"STORAGE_EMULATOR_HOST is no URL: {error}") from None
        self._store = HttpStore(self._authorize, _ACCESS_HINT)
        self._token_lock = threading.Lock()
        self._objects: dict[str, dict[str, Any]] = {}
        self.name = str(uri)
        self.identity = f"{endpoint} {uri}"

    def list_files(self) -> list[File]:
        with parsing(self.name):
            try:
                self._objects = dict(self._list_folder()) or self._list_single_object()
            except AccessDenied:  # the right to get an object does not include that to list
                self._objects = self._list_single_object()
                if not self._objects:
                    raise
            files = [
                File(path, int(item["size"]), self._version(item))
                for path, item in self._objects.items()
            ]
        if not files:
            raise BadInput(f"nothing is stored under {self.name}; check the address")
        return files

    def checksums(self, file: File) -> list[Checksum]:
        """Returns the object's CRC32C, and its MD5 unless it was composed from parts."""
        item = self._objects[file.path]
        md5 = Checksum.from_base64("md5", item.get("md5Hash"))
        return list(filter(None, [md5, Checksum.from_base64("crc32c", item.get("crc32c"))]))

    def read(self, file: File, start: int, end: int) -> Generator[bytes, None, None]:
        item = self._objects[file.path]
        name, generation = f"gs://{self._uri.bucket}/{item['name']}", str(item["generation"])
        if item.get("contentEncoding") == "gzip":  # its size and hashes are not those of the file
            raise BadInput(f"{name} is stored with gzip encoding; upload it again without -z or -Z")
        url = self._object_url(item["name"], alt="media", generation=generation)
        with self._store.open_range(name, url, start, end) as response:
            if response.headers.get("x-goog-generation", generation) != generation:
                raise changed(name)
            yield from chunks_of(response)

    def _list_folder(self) -> Iterator[tuple[str, dict[str, Any]]]:
        folder = f"{self._uri.prefix}/" if self._uri.prefix else ""  # it keeps `m-v2/` out of `m`
        query = {"prefix": folder}
        while True:
            url = self._objects_url.copy_with(params=query)
            page = json.loads(self._store.get(f"list {self.name}", url))
            for item in page.get("items", []):
                if not item["name"].endswith("/"):  # a folder marker
                    yield item["name"].removeprefix(folder), item
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def _list_single_object(self) -> dict[str, dict[str, Any]]:
        """Lists the object whose name is exactly the prefix, if there is one."""
        if name := self._uri.prefix:
            with suppress(NotFound, AccessDenied):
                item = self._store.get(f"read {self.name}", self._object_url(name))
                return {name.rpartition("/")[2]: json.loads(item)}
        return {}

    def _object_url(self, name: str, **query: str) -> httpx.URL:
        return httpx.URL(f"{self._objects_url}/{quote(name, safe='')}", params=query)

    def _version(self, item: dict[str, Any]) -> str:
        """Returns the MD5 as S3 would, so that the cache links a copy from either store."""
        md5 = Checksum.from_base64("md5", item.get("md5Hash", ""))
        return md5.hex if md5 else f"{self.identity} {item['generation']}"

    def _authorize(self, request: httpx.Request) -> None:
        """Adds an access token, which is renewed when it is about to expire."""
        if request.url.netloc != self._objects_url.netloc:
            return
        try:
            with self._token_lock:
                if self._credentials and not self._credentials.valid:
                    self._credentials.refresh(partial(Request(), timeout=_TOKEN_TIMEOUT_S))
        except exceptions.GoogleAuthError as error:
            causes = error, error.__cause__
            is_silent = any(isinstance(cause, exceptions.TransportError) for cause in causes)
            kind = StoreUnreachable if is_silent or error.retryable else HeadraceError
            raise kind(f"cannot get Google's token for {self.name}: {error}") from None
        if self._credentials:
            request.headers["authorization"] = f"Bearer {self._credentials.token}"

    @cached_property
    def _credentials(self) -> Any:
        """Returns a key that was named, or else Google's default credentials, or else None."""
        try:
            if key := os.environ.get(KEY_VARIABLE):
                return _parse_key(key)
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):  # the chain then goes no further
                return google.auth.default(_SCOPES)[0]
        except (exceptions.DefaultCredentialsError, ValueError, TypeError) as error:
            raise BadCredentials(f"Google's key cannot be used: {error.args[0]}") from None
        if not self._emulator:  # an emulator is never sent the machine's own credentials
            with suppress(exceptions.DefaultCredentialsError):
                return google.auth.default(_SCOPES)[0]
        return None


def _parse_key(text: str) -> Any:
    key = json.loads(text)
    kind = key.get("type") if isinstance(key, dict) else None
    if kind == "service_account":
        return service_account.Credentials.from_service_account_info(key, scopes=_SCOPES)
    if kind == "authorized_user":
        return user_credentials.Credentials.from_authorized_user_info(key)
    raise ValueError(
        "it is neither a service account's nor a user's; mount any other kind as a file, "
        "and name that in GOOGLE_APPLICATION_CREDENTIALS"
    )
