"""Times a pull of 2 GiB in eight shards from MinIO over TLS, from a command's start to its exit.

Headrace verifies every file, and its peers run as they come.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.row import Figure, installed, interleave
from benchmarks.speed.store import (
    MIB,
    Transfer,
    minio_over_tls,
    push_shards,
    transfer,
    upload_shards,
)
from tests.testbed.product import HEADRACE
from tests.testbed.proxy import Throttle, proxy_to

SIZE_BYTES = 2 << 30
# S3 gives one connection several times this, but then the cores would be the limit, not the link.
CONNECTION_MIB_PER_S = 8
REQUEST_DELAY_S = 0.05
_KSERVE = "import sys; from kserve_storage import Storage; Storage.download(*sys.argv[1:])"


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    s5cmd, kserve = installed("s5cmd", "s5cmd"), installed("kserve-storage", "python")
    target = scratch / "pulled"

    def compare(uri: str, port: int) -> dict[str, list[Transfer]]:
        os.environ["AWS_ENDPOINT_URL"] = endpoint = f"https://127.0.0.1:{port}"
        commands = {
            "headrace": [*HEADRACE, "pull", uri, target],
            "s5cmd": [s5cmd, "--endpoint-url", endpoint, "cp", f"{uri}/*", f"{target}/"],
            "kserve-storage": [kserve, "-c", _KSERVE, uri, target],
        }
        return interleave(
            runs,
            {
                name: partial(transfer, command, target, SIZE_BYTES)
                for name, command in commands.items()
            },
        )

    with minio_over_tls(scratch) as port:
        pushed, uploaded = push_shards(scratch, SIZE_BYTES), upload_shards(scratch, SIZE_BYTES)
        direct = compare(pushed, port)
        yield from _figures("loopback, as pushed (CRC-32)", direct)
        yield Figure("resident", "MB", [t.resident_mb for t in direct["headrace"]])
        yield from _figures("loopback, with only an ETag (MD5)", compare(uploaded, port))

        with proxy_to(port) as proxy:
            proxy.pace = partial(Throttle, CONNECTION_MIB_PER_S * MIB)
            proxy.delay_s = REQUEST_DELAY_S
            throttled = compare(pushed, proxy.server_address[1])
        link = f"{CONNECTION_MIB_PER_S} MiB/s a connection and {REQUEST_DELAY_S:g} s a request"
        yield from _figures(f"{link}, as pushed", throttled)


def _figures(name: str, transfers: dict[str, list[Transfer]]) -> Iterator[Figure]:
    """Yields Headrace's speed and CPU time beside each peer's."""
    for field, measure_name, unit in (("mib_per_s", "speed", "MiB/s"), ("cpu_s", "CPU time", "s")):
        samples = {who: [getattr(t, field) for t in runs] for who, runs in transfers.items()}
        headrace = samples.pop("headrace")
        for peer, peer_samples in samples.items():
            yield Figure(f"{name}: {measure_name}", unit, headrace, peer, peer_samples)
