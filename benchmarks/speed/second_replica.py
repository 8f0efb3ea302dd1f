"""Counts the bytes that S3 sends to a machine's first replica of a model, and to its second."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.row import Figure
from benchmarks.speed.store import minio_bucket
from tests.testbed import TESTBED, models
from tests.testbed.product import replica
from tests.testbed.proxy import proxy_to


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    first_bytes, second_bytes, second_gets = [], [], []
    with minio_bucket(scratch) as bucket, proxy_to(bucket.server.port) as proxy:
        uri = bucket.put_folder("model", models.download_real(TESTBED / "models"))
        for run in range(runs):
            env = {"AWS_ENDPOINT_URL": f"http://{proxy.address}"}
            env["XDG_CACHE_HOME"] = str(scratch / f"cache-{run}")
            proxy.bytes_down = 0
            with replica(uri, "--engine=transformers", env=env):
                first_bytes.append(proxy.bytes_down)
                proxy.bytes_down, proxy.requests = 0, []
                with replica(uri, "--engine=transformers", env=env):
                    second_bytes.append(proxy.bytes_down)
                    second_gets.append(sum("/model/" in line for line in proxy.requests))
    yield Figure("sent to the second", "bytes", second_bytes, "to the first", first_bytes)
    yield Figure("objects read by the second", "", second_gets)
