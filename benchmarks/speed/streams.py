"""5,000 open streams through one gateway, beside 100 at the same rate of chunks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.proxies import Cost, cost, proxy
from benchmarks.speed.row import Figure, Target, in_turns

REQUESTS, CHUNKS, CHUNKS_PER_S = 10_000, 10, 5000


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    def at(users: int) -> Cost:
        with proxy("headrace", scratch) as gateway:
            return cost(gateway, users, REQUESTS, CHUNKS, gap_s=users / CHUNKS_PER_S)

    many, few = in_turns(runs, {str(users): partial(at, users) for users in (5000, 100)}).values()
    yield Figure("open at once", "", [c.most_open for c in many], target=Target("at least", 5000))
    yield Figure("failed", "", [sum(c.failed for c in many)], target=Target("at most", 0))
    yield Figure("resident", "MB", [c.resident_mb for c in many], target=Target("at most", 400))
    cpu_us = [c.cpu_us for c in many], [c.cpu_us for c in few]
    yield Figure("CPU per request", "µs", cpu_us[0], "at 100", cpu_us[1], Target("at most", 1.25))
