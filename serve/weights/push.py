"""Uploads a model to S3."""

import base64
import hashlib
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig

from headrace_core.errors import BadInput
from manifests.parse.uri import parse_uri
from manifests.stores.s3 import S3Uri
from serve.weights.fetch import model_weights
from serve.weights.retry import OnWait, Retries, ignore_wait
from serve.weights.s3_checksums import hash_metadata
from serve.weights.s3_client import S3Bucket
from serve.weights.source import CHUNK_BYTES, File, Progress, total_bytes

_PART_BYTES = 32 << 20  # it decides an object's ETag, and so the model's digest
_UPLOAD_THREADS = 8  # each holds a whole part in memory
_ATTEMPTS_PER_PART = 5  # before the whole file is tried again


def push(
    uri: str,
    destination: str,
    pull_progress: Progress,
    push_progress: Progress,
    on_wait: OnWait = ignore_wait,
) -> list[File]:
    """Copies any source to S3; a remote one goes through the cache. The bucket must exist."""
    target = parse_uri(destination)
    if not isinstance(target, S3Uri):
        raise BadInput(f"cannot push to {destination}; write s3://BUCKET/PATH")
    bucket = S3Bucket(target, _ATTEMPTS_PER_PART)
    for operation in ("PutObject", "UploadPart"):
        bucket.client.meta.events.register(f"before-parameter-build.s3.{operation}", _add_md5)
    with model_weights(
        uri, pull_progress, lambda files, name: None, on_wait=on_wait, allow_stale=False
    ) as weights:
        _upload(weights.folder, weights.files, bucket, push_progress, Retries(on_wait))
    return weights.files


def _add_md5(params: dict[str, Any], **event: object) -> None:
    """Adds Content-MD5, the one check of an upload that all servers take. Object Lock needs one."""
    body, md5 = params["Body"], hashlib.md5(usedforsecurity=False)
    while chunk := body.read(CHUNK_BYTES):
        md5.update(chunk)
    body.seek(0)
    params["ContentMD5"] = base64.b64encode(md5.digest()).decode()


def _upload(
    folder: Path, files: Sequence[File], bucket: S3Bucket, progress: Progress, retries: Retries
) -> None:
    lock = threading.Lock()
    sent_bytes = done_bytes = 0
    model_bytes = total_bytes(files)
    config = TransferConfig(multipart_chunksize=_PART_BYTES, max_concurrency=_UPLOAD_THREADS)

    def report_progress(new_bytes: int) -> None:
        nonlocal sent_bytes
        with lock:
            sent_bytes += new_bytes
            progress(sent_bytes, model_bytes)

    def upload_file(file: File) -> None:
        nonlocal sent_bytes
        sent_bytes = done_bytes
        path, key = folder / file.path, f"{bucket.uri.prefix}/{file.path}".removeprefix("/")
        with (
            bucket.translate_errors(f"write s3://{bucket.uri.bucket}/{key}"),
            path.open("rb") as stream,
        ):
            bucket.client.upload_fileobj(
                stream,
                bucket.uri.bucket,
                key,
                ExtraArgs={"Metadata": hash_metadata(path, file.size)},
                Callback=report_progress,
                Config=config,
            )

    # config.json goes last: until it is there, no replica accepts the new prefix as a model.
    for file in sorted(files, key=lambda file: file.path == "config.json"):
        retries.call(partial(upload_file, file), first_contact=not sent_bytes)
        done_bytes += file.size
