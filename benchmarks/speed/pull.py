"""Times a pull of 2 GiB in eight shards from MinIO, from each command's start to its exit."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.row import Figure, installed, interleave
from benchmarks.speed.store import MIB, Transfer, minio_bucket, minio_over_tls, put_shards, transfer
from tests.testbed.product import HEADRACE
from tests.testbed.proxy import Throttle, proxy_to

SIZE_BYTES = 2 << 30
# S3 gives one connection several times this, but then the cores would be the limit, not the link.
CONNECTION_MIB_PER_S = 8
REQUEST_DELAY_S = 0.05
_PEERS = ("s5cmd", "kserve-storage")
_KSERVE = "import sys; from kserve_storage import Storage; Storage.download(*sys.argv[1:])"


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    s5cmd, kserve = installed("s5cmd", "s5cmd"), installed("kserve-storage", "python")
    target = scratch / "pulled"

    def compare(uri: str, endpoint: str, *peers: str) -> dict[str, list[Transfer]]:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        commands = {
            "headrace": [*HEADRACE, "pull", uri, target],
            "s5cmd": [s5cmd, "--endpoint-url", endpoint, "cp", f"{uri}/*", f"{target}/"],
            "kserve-storage": [kserve, "-c", _KSERVE, uri, target],
        }
        names = ("headrace", *peers)
        return interleave(
            runs, {name: partial(transfer, commands[name], target, SIZE_BYTES) for name in names}
        )

    with minio_bucket(scratch) as bucket:
        uri = put_shards(bucket, scratch, SIZE_BYTES)
        plain = compare(uri, bucket.server.url, *_PEERS)
        yield from _speeds("speed over plain HTTP", plain)
        yield Figure("resident", "MB", [t.resident_mb for t in plain["headrace"]])

        with proxy_to(bucket.server.port) as proxy:
            proxy.pace = partial(Throttle, CONNECTION_MIB_PER_S * MIB)
            proxy.delay_s = REQUEST_DELAY_S
            throttled = compare(uri, f"http://{proxy.address}", "s5cmd")
        link = f"{CONNECTION_MIB_PER_S} MiB/s a connection and {REQUEST_DELAY_S:g} s a request"
        yield from _speeds(f"speed at {link}", throttled)

    with minio_over_tls(scratch) as endpoint:
        yield from _speeds("speed over TLS", compare(uri, endpoint, *_PEERS))


def _speeds(name: str, transfers: dict[str, list[Transfer]]) -> Iterator[Figure]:
    """Yields Headrace's speed beside each peer's."""
    speeds = {program: [t.mib_per_s for t in runs] for program, runs in transfers.items()}
    headrace = speeds.pop("headrace")
    for peer, peer_speeds in speeds.items():
        yield Figure(name, "MiB/s", headrace, peer, peer_speeds)
