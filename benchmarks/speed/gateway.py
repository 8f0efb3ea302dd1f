"""The gateway's CPU, with keys, priorities, prefix routing, cache salts and resumption on."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed.proxies import cost, proxy
from benchmarks.speed.row import Figure, Target, in_turns
from tests.testbed.product import Running

CHUNKS = 200


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    with ExitStack() as stack:
        names = ("headrace", "vllm-router", "nginx")
        servers = {name: stack.enter_context(proxy(name, scratch)) for name in names}
        for server in servers.values():
            cost(server, users=8, requests=200)  # to warm it
        for what, each, most in (("chunk", _per_chunk, 2), ("short request", _per_request, 8)):
            us = in_turns(runs, {name: partial(each, server) for name, server in servers.items()})
            for peer, target in (("vllm-router", Target("at most", most)), ("nginx", None)):
                yield Figure(f"CPU per {what}", "µs", us["headrace"], peer, us[peer], target)


def _per_chunk(server: Running) -> float:
    return _checked(server, users=100, requests=100, chunks=CHUNKS, gap_s=0.02) / CHUNKS


def _per_request(server: Running) -> float:
    return _checked(server, users=32, requests=8000)


def _checked(
    server: Running, users: int, requests: int, chunks: int = 0, gap_s: float = 0
) -> float:
    result = cost(server, users, requests, chunks, gap_s)
    assert not result.failed, f"{result.failed} requests failed:\n{server.output}"
    return result.cpu_us
