"""Counts what a pull of 2 GiB reads when it is killed five times and its store is away a minute."""

import filecmp
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.pull import CONNECTION_MIB_PER_S, SIZE_BYTES
from benchmarks.speed.row import Figure, RequestsFailed
from benchmarks.speed.store import MIB, minio_over_tls, push_shards
from tests.testbed.product import HEADRACE
from tests.testbed.proxy import Proxy, Throttle, proxy_to

KILL_AT = (0.15, 0.3, 0.45, 0.6, 0.75)  # shares of the model that the store has sent
OUTAGE_AT, OUTAGE_S = 0.85, 60


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    with minio_over_tls(scratch) as port:
        uri = push_shards(scratch, SIZE_BYTES)
        for link in ("loopback", f"{CONNECTION_MIB_PER_S} MiB/s a connection"):
            copies = []
            for _ in range(runs):
                with proxy_to(port) as proxy:
                    if link != "loopback":
                        proxy.pace = partial(Throttle, CONNECTION_MIB_PER_S * MIB)
                    interrupted_pull(uri, scratch / "pulled", proxy, SIZE_BYTES, OUTAGE_S)
                first, *others = (scratch / "pulled").iterdir()
                if not all(filecmp.cmp(first, other, shallow=False) for other in others):
                    raise RequestsFailed("the shards, which are all alike, arrived different")
                shutil.rmtree(scratch / "pulled")
                copies.append(proxy.bytes_down / SIZE_BYTES)
            yield Figure(f"read at {link}", "times the model", copies)


def interrupted_pull(
    uri: str, target: Path, proxy: Proxy, size_bytes: int, outage_s: float
) -> None:
    """Runs `headrace pull` through the proxy until it ends, with the kills and the outage."""
    scheme = os.environ["AWS_ENDPOINT_URL"].partition(":")[0]
    env = os.environ | {"AWS_ENDPOINT_URL": f"{scheme}://{proxy.address}"}
    for share in (*KILL_AT, OUTAGE_AT):
        command = [*HEADRACE, "pull", uri, target]
        with subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                while proxy.bytes_down < share * size_bytes and process.poll() is None:
                    time.sleep(0.005)
                if process.poll() is not None:
                    raise RequestsFailed(f"the pull ended early: {process.communicate()[1]}")
                if share == OUTAGE_AT:
                    proxy.is_down = True
                    time.sleep(outage_s)
                    proxy.is_down = False
                    _, errors = process.communicate()
                    if process.returncode or "waiting for the store" not in errors:
                        raise RequestsFailed(f"the pull did not wait out the outage: {errors}")
            finally:
                process.kill()
