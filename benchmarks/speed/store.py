"""Runs MinIO with weights in it, and times downloads from it."""

import os
import resource
import shutil
import ssl
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import boto3
import httpx
import psutil
import trustme
from botocore.config import Config

from benchmarks.speed.row import CannotRun, installed
from tests.testbed import s3
from tests.testbed.product import HEADRACE
from tests.testbed.waiting import free_port, wait_until

MIB = 1 << 20
SHARDS = 8
BUCKET = "weights"


class Transfer(NamedTuple):
    """The speed, the peak memory and the CPU time of one download."""

    mib_per_s: float
    resident_mb: float
    cpu_s: float


@contextmanager
def minio_bucket(scratch: Path) -> Iterator[s3.Bucket]:
    """Runs MinIO, points this process's environment at it, and yields an empty bucket."""
    installed("minio", "minio", "tests/testbed/install.sh")
    with s3.running(scratch) as server:
        os.environ.update(server.env, AWS_REGION="us-east-1")
        yield server.new_bucket()


@contextmanager
def minio_over_tls(scratch: Path) -> Iterator[int]:
    """Runs MinIO with TLS and the empty bucket `BUCKET`, and yields its port.

    Meanwhile this process's environment points S3 clients at it, and has them trust it.
    """
    installed("minio", "minio", "tests/testbed/install.sh")
    certs, authority = scratch / "tls", trustme.CA()
    certs.mkdir()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(certs / "public.crt")
    certificate.private_key_pem.write_to_path(certs / "private.key")
    authority.cert_pem.write_to_path(certs / "ca.pem")
    port = free_port()
    address = f"127.0.0.1:{port}"
    command = [s3.MINIO, "server", "--address", address, "--certs-dir", certs, scratch / "data"]
    env = os.environ | {"MINIO_ROOT_USER": s3.ACCESS_KEY, "MINIO_ROOT_PASSWORD": s3.SECRET_KEY}
    trust = ssl.create_default_context(cafile=certs / "ca.pem")
    with subprocess.Popen([*command, "--quiet"], env=env) as process:
        try:
            health = f"https://{address}/minio/health/cluster"
            wait_until(lambda: httpx.get(health, verify=trust).is_success, "MinIO over TLS")
            with patch.dict(
                os.environ,
                AWS_ENDPOINT_URL=f"https://{address}",
                AWS_CA_BUNDLE=str(certs / "ca.pem"),
                AWS_ACCESS_KEY_ID=s3.ACCESS_KEY,
                AWS_SECRET_ACCESS_KEY=s3.SECRET_KEY,
                AWS_REGION="us-east-1",
            ):
                boto3.Session().client("s3").create_bucket(Bucket=BUCKET)
                yield port
        finally:
            process.kill()


def push_shards(scratch: Path, size_bytes: int) -> str:
    """Uploads random shards with `headrace push`, and returns their URI."""
    uri = f"s3://{BUCKET}/pushed"
    with _shards(scratch, size_bytes) as folder:
        subprocess.run([*HEADRACE, "push", folder, uri], check=True, capture_output=True)
    return uri


def upload_shards(scratch: Path, size_bytes: int) -> str:
    """Is `push_shards` by a tool that leaves no hash but the ETag, the dearest to check."""
    config = Config(request_checksum_calculation="when_required")
    client = boto3.Session().client("s3", config=config)
    with _shards(scratch, size_bytes) as folder:
        for shard in folder.iterdir():
            client.upload_file(str(shard), BUCKET, f"uploaded/{shard.name}")
    return f"s3://{BUCKET}/uploaded"


@contextmanager
def _shards(scratch: Path, size_bytes: int) -> Iterator[Path]:
    """Yields a folder of shards with `size_bytes` in all, which are links to one file."""
    if shutil.disk_usage(scratch).free < 2.05 * size_bytes:
        raise CannotRun(f"it needs {2.05 * size_bytes / 1e9:.0f} GB free in {scratch}")
    folder, block = scratch / "shards", os.urandom(MIB)
    folder.mkdir()
    first, *others = (folder / f"model-{number}.safetensors" for number in range(SHARDS))
    with first.open("wb") as file:
        for _ in range(size_bytes // SHARDS // MIB):
            file.write(block)
    for shard in others:
        shard.hardlink_to(first)
    yield folder
    shutil.rmtree(folder)


def transfer(command: Sequence[str | Path], target: Path, size_bytes: int) -> Transfer:
    """Times a command that downloads into `target`, checks the size, and removes the files."""
    os.sync()  # or this run would pay for what the one before left unwritten
    began_s, cpu_before_s, resident_bytes = time.monotonic(), _children_cpu_s(), 0
    with (target.parent / "transfer.log").open("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                resident_bytes = max(resident_bytes, process.memory_info().rss)
            time.sleep(0.02)
        seconds = time.monotonic() - began_s
        cpu_s = _children_cpu_s() - cpu_before_s
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} ended {process.returncode}: {log.read()}")
    arrived_bytes = sum(file.stat().st_size for file in target.iterdir())
    shutil.rmtree(target)
    if arrived_bytes != size_bytes:
        raise subprocess.SubprocessError(f"{command} left {arrived_bytes} of {size_bytes} bytes")
    return Transfer(size_bytes / MIB / seconds, resident_bytes / 1e6, cpu_s)


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
