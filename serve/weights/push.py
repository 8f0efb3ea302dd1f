"""Uploads a model to S3."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from boto3.s3.transfer import TransferConfig

from headrace_core.errors import BadInput
from manifests.parse.uri import S3Uri, parse_uri
from serve.weights.cache import Cache
from serve.weights.download import RANGE_BYTES, Progress
from serve.weights.fetch import open_source
from serve.weights.folder import FolderSource
from serve.weights.s3_client import Bucket
from serve.weights.selection import select_files
from serve.weights.source import File, total_bytes

_THREADS = 8  # each holds a whole part in memory


def push(uri: str, destination: str, pulling: Progress, pushing: Progress) -> list[File]:
    """Copies any source to S3; a remote one goes through the cache. The bucket must exist."""
    target = parse_uri(destination)
    if not isinstance(target, S3Uri):
        raise BadInput(f"cannot push to {destination}; write s3://BUCKET/PATH")
    bucket = Bucket(target)
    source = open_source(uri)
    files = select_files(source.list_files(), source.name)
    with ExitStack() as held:
        if isinstance(source, FolderSource):
            folder = source.path
        else:
            folder = held.enter_context(Cache.from_environment().hold(source, files, pulling))
        _upload(folder, files, bucket, pushing)
    return files


def _upload(folder: Path, files: Sequence[File], bucket: Bucket, progress: Progress) -> None:
    lock = threading.Lock()
    done_bytes, total = 0, total_bytes(files)

    def count(size: int) -> None:
        nonlocal done_bytes
        with lock:
            done_bytes += size
            progress(done_bytes, total)

    config = TransferConfig(multipart_chunksize=RANGE_BYTES, max_concurrency=_THREADS)
    # config.json goes last: until it is there, no replica takes a new prefix for a model.
    for file in sorted(files, key=lambda file: file.path == "config.json"):
        key = f"{bucket.uri.prefix}/{file.path}".removeprefix("/")
        with (
            bucket.explained(f"write s3://{bucket.uri.bucket}/{key}"),
            (folder / file.path).open("rb") as stream,
        ):
            bucket.client.upload_fileobj(
                stream, bucket.uri.bucket, key, Callback=count, Config=config
            )
