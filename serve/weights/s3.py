"""Weights in S3. Reading needs only List on the prefix and Get."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from headrace_core.errors import BadInput, HeadraceError
from manifests.parse.uri import S3Uri
from serve.weights import splice
from serve.weights.s3_client import Bucket
from serve.weights.source import CHUNK_BYTES, File, SourceChanged, StoreUnreachable

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import ObjectTypeDef

_CONTENT_HASH = re.compile(r'"?(?!0{32})[0-9a-fA-F]{32}(-\d+)?"?')


class S3Source:
    def __init__(self, uri: S3Uri) -> None:
        self._bucket = Bucket(uri)
        self._uri = uri = self._bucket.uri
        self._objects: dict[str, ObjectTypeDef] = {}
        self.name = str(uri)
        self.identity = f"{self._bucket.endpoint} {uri}"

    def list_files(self) -> list[File]:
        prefix = self._uri.prefix
        folder = f"{prefix}/" if prefix else ""  # the slash keeps `m-hf/` out of `m`
        self._objects = {
            item["Key"].removeprefix(folder): item
            for item in self._list(folder)
            if not item["Key"].endswith("/")  # a folder marker
        }
        if not self._objects:
            self._objects = self._lone_object()
        if not self._objects:
            raise BadInput(
                f"nothing is stored under the prefix {folder!r} in bucket {self._uri.bucket} "
                f"at {self._bucket.endpoint}; check {self._uri}"
            )
        return [File(path, i["Size"], self._version(i)) for path, i in self._objects.items()]

    def _list(self, prefix: str) -> Iterator["ObjectTypeDef"]:
        with self._bucket.explained(f"list {self._uri}"):
            pages = self._bucket.client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._uri.bucket, Prefix=prefix):
                yield from page.get("Contents", [])

    def _lone_object(self) -> dict[str, "ObjectTypeDef"]:
        key = self._uri.prefix
        try:
            first = next(self._list(key), None)  # a key sorts before all that it is a prefix of
        except HeadraceError:  # a policy may allow the folder's prefix alone
            return {}
        return {key.rpartition("/")[2]: first} if first and first["Key"] == key else {}

    def _version(self, item: "ObjectTypeDef") -> str:
        etag = item.get("ETag", "")
        if _CONTENT_HASH.fullmatch(etag):
            return etag.strip('"')
        # Some servers make ETags up, and those say nothing about content elsewhere.
        return f"{self.identity} {etag} {item['LastModified'].isoformat()}"

    def read(self, file: File, start: int, end: int) -> Iterator[bytes | splice.Piped]:
        item = self._objects[file.path]
        where = f"s3://{self._uri.bucket}/{item['Key']}"
        with self._bucket.explained(f"read {where}"):
            response = self._bucket.client.get_object(
                Bucket=self._uri.bucket,
                Key=item["Key"],
                Range=f"bytes={start}-{end - 1}",
                IfMatch=item["ETag"],
            )
            with closing(response["Body"]) as body:
                # Not every server honours If-Match.
                if response.get("ETag", item["ETag"]).strip('"') != item["ETag"].strip('"'):
                    raise SourceChanged(f"cannot read {where}: it changed during the download")
                if response["ContentLength"] != end - start:
                    raise HeadraceError(
                        f"cannot read {where}: asked for {end - start} bytes "
                        f"and was sent {response['ContentLength']}"
                    )
                yield from self._chunks(body, where)

    def _chunks(self, body: Any, where: str) -> Iterator[bytes | splice.Piped]:
        # These names are private to botocore and urllib3. Without them a pull is only slower.
        pooled: Any = getattr(body, "_raw_stream", None)
        response: Any = getattr(pooled, "_fp", None)
        if not splice.can_pipe(response):
            yield from body.iter_chunks(CHUNK_BYTES)
            return
        try:
            yield from splice.piped_body(response, self._bucket.read_timeout_s)
        except OSError as error:
            cause = f"{self._bucket.endpoint} did not answer: {error}"
            raise StoreUnreachable(f"cannot read {where}: {cause}") from None
        if not response.length:
            response.close()
            pooled.release_conn()
