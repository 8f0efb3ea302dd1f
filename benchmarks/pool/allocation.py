"""Times one allocation of a large cluster, with GPUs to spare and in several kinds of shortage.

python -m benchmarks.pool.allocation
"""

import gc
import random
import time
from typing import NamedTuple

from autoscaler.pool.allocate import allocate
from autoscaler.pool.model import Holder, Inventory, Need, ReplicaShape
from benchmarks.policy.report import print_table

_SIZES = (1000, 10_000)  # services, on half as many nodes
_NODE_GPUS = 8
_RUNS = 7


class Case(NamedTuple):
    name: str
    full: float  # the share of the GPUs that are held
    idle: float  # the share of the services whose replicas are only kept
    growing: float  # and of those that need more than they have
    namespaces: float  # for each service
    quota_gpus: int = 0  # of each namespace, if it has a ResourceQuota


_CASES = (
    Case("GPUs to spare", full=0.6, idle=0.2, growing=0.05, namespaces=0.05),
    Case("Full, and kept replicas give way", full=1, idle=0.3, growing=0.1, namespaces=0.05),
    Case("Full of needed replicas", full=1, idle=0, growing=0.3, namespaces=0.05),
    Case("The same, in one namespace", full=1, idle=0, growing=0.3, namespaces=0),
    Case("The same, each in its own", full=1, idle=0, growing=0.3, namespaces=1),
    Case("The same, with quotas", full=1, idle=0, growing=0.3, namespaces=1, quota_gpus=16),
)


def make_cluster(case: Case, services: int) -> tuple[list[Need], Inventory]:
    """Returns services of 1, 2 and 4 GPUs and two priorities, scattered over two kinds of node."""
    rng = random.Random(1)
    nodes = [f"node-{number}" for number in range(services // 2)]
    kinds = [frozenset(nodes[::2]), frozenset(nodes[1::2]), frozenset(nodes)]
    shapes = [
        ReplicaShape(
            rng.choice([1, 1, 1, 2, 2, 4]), rng.choice(kinds), priority=rng.choice([0] * 9 + [5])
        )
        for _ in range(services)
    ]
    holders: list[list[Holder]] = [[] for _ in shapes]
    for node in nodes:
        free = round(_NODE_GPUS * case.full)
        while free:
            index = rng.randrange(services)
            gpus = shapes[index].gpus
            if gpus <= free and node in shapes[index].nodes:
                free -= gpus
                holder = Holder(f"{node}-{free}", ((node, gpus),), -rng.uniform(0, 3600))
                holders[index].append(holder)
    needs, gpus_of = [], dict.fromkeys(nodes, _NODE_GPUS)
    for index, (shape, held) in enumerate(zip(shapes, holders, strict=True)):
        needed, draw = len(held), rng.random()
        if draw < case.idle:
            needed = 0
        elif draw < case.idle + case.growing:
            needed += rng.randint(1, 3)
        namespace = str(index % max(1, round(case.namespaces * services)))
        if case.quota_gpus:
            shape = shape._replace(quotas=(namespace,))
            gpus_of[namespace] = max(case.quota_gpus, len(held) * shape.size)
        need = Need(f"{namespace}/{index}", "", namespace, shape, 0, needed, max(needed, len(held)))
        past_s = -rng.uniform(0, 600)
        needs.append(
            need._replace(
                holders=tuple(held), start_s=120, asked_s=past_s, unneeded_s=(past_s,) * len(held)
            )
        )
    return needs, Inventory(gpus_of)


def time_ms(needs: list[Need], inventory: Inventory) -> float:
    """Returns the least CPU time of several allocations, which other processes disturb least."""
    gc.collect()
    times_ms = []
    for _ in range(_RUNS):
        began_s = time.process_time()
        allocate(needs, inventory, 0)
        times_ms.append(1000 * (time.process_time() - began_s))
    return min(times_ms)


def main() -> None:
    rows = []
    for case in _CASES:
        small, large = (time_ms(*make_cluster(case, size)) for size in _SIZES)
        rows.append([case.name, f"{small:.0f} ms", f"{large:.0f} ms", f"{large / small:.0f}"])
    print_table(["Cluster", *(f"{size:,} services" for size in _SIZES), "Ratio"], rows)


if __name__ == "__main__":
    main()
