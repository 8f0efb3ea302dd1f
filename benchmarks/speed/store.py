"""MinIO with weights in it, and a timed download from it."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.speed.row import CannotRun, installed
from tests.testbed import s3

MIB = 1 << 20
SHARDS = 8


class Transfer(NamedTuple):
    mib_per_s: float
    resident_mb: float


@contextmanager
def minio_bucket(scratch: Path) -> Iterator[s3.Bucket]:
    installed("minio", "minio", "tests/testbed/install.sh")
    with s3.running(scratch) as server:
        os.environ.update(server.env, AWS_REGION="us-east-1")
        yield server.new_bucket()


def put_shards(bucket: s3.Bucket, scratch: Path, size_bytes: int) -> str:
    """Returns their address."""
    if shutil.disk_usage(scratch).free < 2.2 * size_bytes:
        raise CannotRun(f"it needs {2.2 * size_bytes / 1e9:.0f} GB free in {scratch}")
    shard, block = scratch / "shard", os.urandom(MIB)
    with shard.open("wb") as file:
        for _ in range(size_bytes // SHARDS // MIB):
            file.write(block)
    for number in range(SHARDS):
        key = f"model/model-{number}.safetensors"
        bucket.server.client.upload_file(str(shard), bucket.name, key)
    shard.unlink()
    return bucket.uri("model")


def transfer(command: Sequence[str | Path], target: Path, size_bytes: int) -> Transfer:
    """Times a whole command that fills `target`, which is then removed."""
    os.sync()  # or this run would pay for what the one before left unwritten
    began_s, resident_bytes = time.monotonic(), 0
    with (target.parent / "transfer.log").open("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                resident_bytes = max(resident_bytes, process.memory_info().rss)
            time.sleep(0.02)
        seconds = time.monotonic() - began_s
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} ended {process.returncode}: {log.read()}")
    arrived_bytes = sum(file.stat().st_size for file in target.iterdir())
    shutil.rmtree(target)
    if arrived_bytes != size_bytes:
        raise subprocess.SubprocessError(f"{command} left {arrived_bytes} of {size_bytes} bytes")
    return Transfer(size_bytes / MIB / seconds, resident_bytes / 1e6)
