"""Runs MinIO with weights in it, and times downloads from it."""

import os
import shutil
import ssl
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import httpx
import psutil
import trustme

from benchmarks.speed.row import CannotRun, installed
from tests.testbed import s3
from tests.testbed.waiting import free_port, wait_until

MIB = 1 << 20
SHARDS = 8


class Transfer(NamedTuple):
    """The speed and the peak memory of one download."""

    mib_per_s: float
    resident_mb: float


@contextmanager
def minio_bucket(scratch: Path) -> Iterator[s3.Bucket]:
    """Runs MinIO, points this process's environment at it, and yields an empty bucket."""
    installed("minio", "minio", "tests/testbed/install.sh")
    with s3.running(scratch) as server:
        os.environ.update(server.env, AWS_REGION="us-east-1")
        yield server.new_bucket()


@contextmanager
def minio_over_tls(scratch: Path) -> Iterator[str]:
    """Serves over TLS what an ended `minio_bucket(scratch)` stored, and yields the endpoint.

    Meanwhile this process's environment has S3 clients trust the certificate.
    """
    certs, authority = scratch / "tls", trustme.CA()
    certs.mkdir()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(certs / "public.crt")
    certificate.private_key_pem.write_to_path(certs / "private.key")
    authority.cert_pem.write_to_path(certs / "ca.pem")
    address = f"127.0.0.1:{free_port()}"
    command = [s3.MINIO, "server", "--address", address, "--certs-dir", certs, scratch / "data"]
    env = os.environ | {"MINIO_ROOT_USER": s3.ACCESS_KEY, "MINIO_ROOT_PASSWORD": s3.SECRET_KEY}
    trust = ssl.create_default_context(cafile=certs / "ca.pem")
    with subprocess.Popen([*command, "--quiet"], env=env) as process:
        try:
            health = f"https://{address}/minio/health/cluster"
            wait_until(lambda: httpx.get(health, verify=trust).is_success, "MinIO over TLS")
            with patch.dict(os.environ, AWS_CA_BUNDLE=str(certs / "ca.pem")):
                yield f"https://{address}"
        finally:
            process.kill()


def put_shards(bucket: s3.Bucket, scratch: Path, size_bytes: int) -> str:
    """Uploads random shards of `size_bytes` in all, and returns their URI."""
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
    """Times a command that downloads into `target`, checks the size, and removes the files."""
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
