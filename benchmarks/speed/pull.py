"""2 GiB in eight shards from MinIO, timed from each command's start to its exit."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.row import Figure, Target, in_turns, installed
from benchmarks.speed.store import MIB, Transfer, minio_bucket, put_shards, transfer
from tests.testbed.product import HEADRACE
from tests.testbed.proxy import Throttle, proxy_to

SIZE_BYTES = 2 << 30
RESIDENT_MB = Target("at most", 250)
# S3 gives one connection several times this, but then the cores would be the limit, not the link.
CONNECTION_MIB_PER_S = 8
REQUEST_DELAY_S = 0.05
_KSERVE = "import sys; from kserve_storage import Storage; Storage.download(*sys.argv[1:])"


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    s5cmd, kserve = installed("s5cmd", "s5cmd"), installed("kserve-storage", "python")
    target = scratch / "pulled"
    with minio_bucket(scratch) as bucket:
        uri = put_shards(bucket, scratch, SIZE_BYTES)

        def race(endpoint: str, *peers: str) -> dict[str, list[Transfer]]:
            os.environ["AWS_ENDPOINT_URL"] = endpoint
            commands = {
                "ours": [*HEADRACE, "pull", uri, target],
                "s5cmd": [s5cmd, "--endpoint-url", endpoint, "cp", f"{uri}/*", f"{target}/"],
                "kserve-storage": [kserve, "-c", _KSERVE, uri, target],
            }
            return in_turns(
                runs,
                {n: partial(transfer, commands[n], target, SIZE_BYTES) for n in ("ours", *peers)},
            )

        direct = race(bucket.server.url, "s5cmd", "kserve-storage")
        yield _speed("speed", direct, "s5cmd", 0.9)
        yield _speed("speed", direct, "kserve-storage", 2.5)
        yield Figure("resident", "MB", [t.resident_mb for t in direct["ours"]], target=RESIDENT_MB)

        with proxy_to(bucket.server.port) as proxy:
            proxy.pace = partial(Throttle, CONNECTION_MIB_PER_S * MIB)
            proxy.delay_s = REQUEST_DELAY_S
            slow = race(f"http://{proxy.address}", "s5cmd")
        link = f"{CONNECTION_MIB_PER_S} MiB/s a connection and {REQUEST_DELAY_S:g} s a request"
        yield _speed(f"speed at {link}", slow, "s5cmd", 1)


def _speed(name: str, transfers: dict[str, list[Transfer]], peer: str, least: float) -> Figure:
    ours, theirs = ([t.mib_per_s for t in transfers[who]] for who in ("ours", peer))
    return Figure(name, "MiB/s", ours, peer, theirs, Target("at least", least))
