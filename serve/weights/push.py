"""Uploads a model to S3."""

import threading
from collections.abc import Sequence
from pathlib import Path

from boto3.s3.transfer import TransferConfig

from headrace_core.errors import BadInput
from manifests.parse.uri import parse_uri
from manifests.stores.s3 import S3Uri
from serve.weights.download import RANGE_BYTES
from serve.weights.fetch import model_weights
from serve.weights.s3_client import S3Bucket
from serve.weights.source import File, Progress, total_bytes

_UPLOAD_THREADS = 8  # each holds a whole part in memory


def push(
    uri: str, destination: str, pull_progress: Progress, push_progress: Progress
) -> list[File]:
    """Copies any source to S3; a remote one goes through the cache. The bucket must exist."""
    target = parse_uri(destination)
    if not isinstance(target, S3Uri):
        raise BadInput(f"cannot push to {destination}; write s3://BUCKET/PATH")
    bucket = S3Bucket(target)
    with model_weights(uri, pull_progress, lambda files, name: None, allow_stale=False) as weights:
        _upload(weights.folder, weights.files, bucket, push_progress)
    return weights.files


def _upload(folder: Path, files: Sequence[File], bucket: S3Bucket, progress: Progress) -> None:
    lock = threading.Lock()
    done_bytes, model_bytes = 0, total_bytes(files)

    def report_progress(new_bytes: int) -> None:
        nonlocal done_bytes
        with lock:
            done_bytes += new_bytes
            progress(done_bytes, model_bytes)

    config = TransferConfig(multipart_chunksize=RANGE_BYTES, max_concurrency=_UPLOAD_THREADS)
    # config.json goes last: until it is there, no replica accepts the new prefix as a model.
    for file in sorted(files, key=lambda file: file.path == "config.json"):
        key = f"{bucket.uri.prefix}/{file.path}".removeprefix("/")
        with (
            bucket.translate_errors(f"write s3://{bucket.uri.bucket}/{key}"),
            (folder / file.path).open("rb") as stream,
        ):
            bucket.client.upload_fileobj(
                stream, bucket.uri.bucket, key, Callback=report_progress, Config=config
            )
