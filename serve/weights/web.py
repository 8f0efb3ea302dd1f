"""Reads one file from a web server, by byte ranges if the server serves them."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Generator, Iterator

import httpx

from headrace_core.errors import BadInput, HeadraceError
from manifests.stores.web import HEADERS_SUFFIX, WebUri
from serve.weights.archive import unpacked_if_archive
from serve.weights.http_store import HttpStore, changed, chunks_of, parsing
from serve.weights.single_stream import SingleStream
from serve.weights.source import Checksum, File, PackedSource, Source, StoreBusy, StoreUnreachable

_VALIDATORS = ("etag", "last-modified")


def open_reader(uri: WebUri) -> Source | PackedSource:
    return unpacked_if_archive(WebSource(uri))


class WebSource:
    """Implements `Source` for a single file."""

    def __init__(self, uri: WebUri) -> None:
        self._uri = uri
        try:
            self._url = httpx.URL(f"{uri.address}?{uri.query}" if uri.query else uri.address)
        except httpx.InvalidURL:
            raise BadInput(f"{uri} is no URL") from None
        variable = self._url.host + HEADERS_SUFFIX
        self._headers = _read_headers(variable)
        hint = f"it takes a valid signature in the address, or headers in the variable {variable}"
        self._store = HttpStore(self._authorize, hint)
        self._listed = httpx.Headers()
        self._location = self._url  # where its redirects last led
        self._stream: SingleStream | None = None
        self.name = str(uri)
        # The query may choose the file, and may hold a signature, which must not be stored.
        self.identity = f"{uri} {hashlib.sha256((uri.query + uri.sha256).encode()).hexdigest()}"

    def list_files(self) -> list[File]:
        # It asks for one byte, since a signed address is valid for GET and not for HEAD.
        with self._store.open(f"read {self.name}", self._url, {"range": "bytes=0-0"}) as response:
            headers = self._listed = response.headers
            self._location = response.url
        if headers.get("content-type", "").startswith("text/html"):
            raise BadInput(f"{self.name} is a web page; give the address of the file itself")
        if response.status_code == 206:
            self._stream, size = None, headers.get("content-range", "").rpartition("/")[2]
        else:
            self._stream, size = SingleStream(self._read_whole), headers.get("content-length", "")
        if not size:
            raise HeadraceError(f"cannot read {self.name}: the server does not tell its size")
        with parsing(self.name):
            return [File(self._uri.file_name, int(size), self._version())]

    def checksums(self, file: File) -> list[Checksum]:
        """Returns the hash in the address, or else one that the server gives."""
        # Artifactory sends this header, and RFC 9530 defines the next.
        hexadecimal = self._uri.sha256 or self._listed.get("x-checksum-sha256")
        if checksum := Checksum.from_hex("sha256", hexadecimal):
            return [checksum]
        digest = re.search(r"sha-256=:([^:]*):", self._listed.get("repr-digest", ""))
        checksum = Checksum.from_base64("sha256", digest[1] if digest else None)
        return [checksum] if checksum else []

    def read(self, file: File, start: int, end: int) -> Generator[bytes, None, None]:
        if self._stream:
            yield from self._stream.read(start, end)
            return
        # Some servers, such as the Hub, count each redirect towards a rate limit.
        location = self._location
        try:
            yield from self._read_range(location, start, end)
        except StoreBusy:
            raise
        except StoreUnreachable:
            self._location = self._url  # the next try may be sent to another mirror
            raise
        except HeadraceError:  # which comes before any byte, as when a signature has expired
            if location == self._url:
                raise
            yield from self._read_range(self._url, start, end)

    def _read_range(self, url: httpx.URL, start: int, end: int) -> Iterator[bytes]:
        with self._store.open_range(self.name, url, start, end) as response:
            self._require_unchanged(response)
            self._location = response.url
            yield from chunks_of(response)

    def _read_whole(self) -> Iterator[bytes]:
        with self._store.open(f"read {self.name}", self._url) as response:
            self._require_unchanged(response)
            yield from chunks_of(response)

    def _require_unchanged(self, response: httpx.Response) -> None:
        """Compares with the listing. Many servers ignore If-Match, so that would not do."""
        if self._uri.sha256:  # the hash decides, and mirrors of one file have different ETags
            return
        if _validator(response.headers) != _validator(self._listed):
            raise changed(self.name)

    def _version(self) -> str:
        """Returns a version. It is always a new one if nothing would show a change of the file."""
        return self._uri.sha256 or f"{self.identity} {_validator(self._listed) or uuid.uuid4()}"

    def _authorize(self, request: httpx.Request) -> None:
        """Sends the user's headers to their own host, and not on to where it redirects."""
        is_downgrade = (self._url.scheme, request.url.scheme) == ("https", "http")
        if request.url.netloc == self._url.netloc and not is_downgrade:
            request.headers.update(self._headers)
        else:
            for name in self._headers:
                request.headers.pop(name, None)


def _validator(headers: httpx.Headers) -> str:
    return next((str(headers[name]) for name in _VALIDATORS if name in headers), "")


def _read_headers(variable: str) -> dict[str, str]:
    """Parses a host's headers. No message quotes them, since they are credentials."""
    try:
        headers = json.loads(os.environ.get(variable) or "{}")
        if all(
            re.fullmatch(r"[\w-]+", name, re.ASCII) and re.fullmatch(r"[ -~]*", value.strip())
            for name, value in headers.items()
        ):
            return {name: value.strip() for name, value in headers.items()}
    except (ValueError, AttributeError):
        pass
    raise BadInput(
        f'{variable} must be a JSON object of headers, such as {{"Authorization": "..."}}'
    )
