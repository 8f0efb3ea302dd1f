"""Reads weights from S3. It needs only the rights to list the prefix and to get its objects."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from headrace_core.errors import BadInput, HeadraceError
from manifests.stores.s3 import S3Uri
from serve.weights.s3_checksums import MD5_ETAG, object_checksums
from serve.weights.s3_client import S3Bucket
from serve.weights.source import CHUNK_BYTES, Checksum, File, SourceChanged, StoreUnreachable

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import HeadObjectRequestTypeDef, ObjectTypeDef


class S3Source:
    """Implements `Source` for a prefix, which is read as a folder, or for a single object."""

    def __init__(self, uri: S3Uri) -> None:
        self._bucket = S3Bucket(uri)
        self._uri = uri = self._bucket.uri
        self._objects: dict[str, ObjectTypeDef] = {}
        self._headers: dict[File, dict[str, str]] = {}  # of an answer, which saves a HEAD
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
            self._objects = self._list_single_object()
        if not self._objects:
            raise BadInput(
                f"nothing is stored under the prefix {folder!r} in bucket {self._uri.bucket} "
                f"at {self._bucket.endpoint}; check {self._uri}"
            )
        return [
            File(path, item["Size"], self._version(item)) for path, item in self._objects.items()
        ]

    def _list(self, prefix: str) -> Iterator["ObjectTypeDef"]:
        with self._bucket.translate_errors(f"list {self._uri}"):
            pages = self._bucket.client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._uri.bucket, Prefix=prefix):
                yield from page.get("Contents", [])

    def _list_single_object(self) -> dict[str, "ObjectTypeDef"]:
        """Lists the object whose key is exactly the prefix, if there is one."""
        key = self._uri.prefix
        try:
            first = next(self._list(key), None)  # a key sorts before all that it is a prefix of
        except StoreUnreachable:
            raise
        except HeadraceError:  # a policy may allow the folder's prefix alone
            return {}
        if first is None or first["Key"] != key:
            return {}
        return {key.rpartition("/")[2]: first}

    def _version(self, item: "ObjectTypeDef") -> str:
        """Returns the version of an object, which enters the cache's stored digests."""
        etag = item.get("ETag", "")
        if MD5_ETAG.fullmatch(etag):
            return etag.strip('"')
        # Some servers' ETags are no content hash, so they identify content only at this source.
        return f"{self.identity} {etag} {item['LastModified'].isoformat()}"

    def read(self, file: File, start: int, end: int) -> Generator[bytes, None, None]:
        item = self._objects[file.path]
        object_uri = f"s3://{self._uri.bucket}/{item['Key']}"
        with self._bucket.translate_errors(f"read {object_uri}"):
            response = self._bucket.client.get_object(
                Bucket=self._uri.bucket,
                Key=item["Key"],
                Range=f"bytes={start}-{end - 1}",
                IfMatch=item["ETag"],
            )
            with closing(response["Body"]) as body:
                # Not every server honours If-Match.
                if response.get("ETag", item["ETag"]).strip('"') != item["ETag"].strip('"'):
                    raise SourceChanged(f"cannot read {object_uri}: it changed during the download")
                if response["ContentLength"] != end - start:
                    raise HeadraceError(
                        f"cannot read {object_uri}: asked for {end - start} bytes "
                        f"and was sent {response['ContentLength']}"
                    )
                self._headers[file] = response["ResponseMetadata"]["HTTPHeaders"]
                yield from body.iter_chunks(CHUNK_BYTES)

    def checksums(self, file: File) -> list[Checksum]:
        item = self._objects[file.path]

        def head(part_number: int | None) -> dict[str, str]:
            """Returns the headers of the object or a part, or none if the server refuses."""
            request: HeadObjectRequestTypeDef = {
                "Bucket": self._uri.bucket,
                "Key": item["Key"],
                "IfMatch": item["ETag"],
            }
            if part_number:
                request["PartNumber"] = part_number
            else:
                request["ChecksumMode"] = "ENABLED"
            try:
                with self._bucket.translate_errors(f"read s3://{self._uri.bucket}/{item['Key']}"):
                    answer = self._bucket.client.head_object(**request)
            except (StoreUnreachable, SourceChanged):
                raise
            except HeadraceError:
                return {}
            return answer["ResponseMetadata"]["HTTPHeaders"]

        return object_checksums(file.size, item["ETag"], self._headers.get(file), head)
