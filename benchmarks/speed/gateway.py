"""Measures the gateway's CPU, with keys, priorities, prefix routing, cache salts and resumption."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed.proxies import measure_cost, running_proxy
from benchmarks.speed.row import Figure, interleave
from tests.testbed.product import Running

CHUNKS = 200
_PEERS = ("vllm-router", "nginx")


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(running_proxy(name, scratch))
            for name in ("headrace", *_PEERS)
        }
        for server in servers.values():
            measure_cost(server, users=8, requests=200)  # a warm-up
        for unit, cpu_us in (("chunk", _cpu_us_per_chunk), ("short request", _cpu_us_per_request)):
            contenders = {name: partial(cpu_us, server) for name, server in servers.items()}
            samples = interleave(runs, contenders)
            for peer in _PEERS:
                yield Figure(f"CPU per {unit}", "µs", samples["headrace"], peer, samples[peer])


def _cpu_us_per_chunk(server: Running) -> float:
    return measure_cost(server, users=100, requests=100, chunks=CHUNKS, gap_s=0.02).cpu_us / CHUNKS


def _cpu_us_per_request(server: Running) -> float:
    return measure_cost(server, users=32, requests=8000).cpu_us
