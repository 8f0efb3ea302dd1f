"""Estimates whether a gang would fit. It counts devices; the scheduler places."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from headrace_core.kube.client import NODES, PODS, KubeClient
from headrace_core.kube.objects import Object
from headrace_core.kube.scheduling import is_schedulable, node_allows
from manifests.accelerators import allocatable, is_accelerator, requested_resources

_MAX_AGE_S = 4  # less than a preempted gang waits, so no listing is from before the preemption


class CapacityCache:
    """Lists the cluster's nodes and pods. That is costly, so jobs share a recent listing."""

    def __init__(self, api: KubeClient) -> None:
        self._api, self._lock = api, asyncio.Lock()
        self._listed_s = -math.inf
        self._listed: tuple[list[Object], list[Object]] = [], []

    async def read(self) -> tuple[list[Object], list[Object]]:
        async with self._lock:
            if time.monotonic() - self._listed_s > _MAX_AGE_S:
                live = "status.phase!=Succeeded,status.phase!=Failed"
                cached = {"resourceVersion": "0"}
                nodes = await self._api.request("GET", NODES.path(), None, "json", **cached)
                pods = await self._api.request(
                    "GET", PODS.path(), None, "json", fieldSelector=live, **cached
                )
                self._listed_s, self._listed = time.monotonic(), (nodes["items"], pods["items"])
            return self._listed


def could_hold_some_gpus(specs: Sequence[Object]) -> bool:
    """Returns whether several of a gang's pods ask for GPUs, so that only some might get them."""
    return sum(any(map(is_accelerator, _devices(spec))) for spec in specs) > 1


def should_start(
    specs: Sequence[Object], nodes: Sequence[Object], pods: Sequence[Object], *, for_nodes: bool
) -> bool:
    """Returns whether to start a gang's pods, given by their specs. That is so if they all fit.

    Only Pending pods make a node autoscaler add nodes. So a gang also starts if no present node
    could give it any GPU or, with `for_nodes`, if they would be too few even when empty.
    """
    usable = [node for node in nodes if is_schedulable(node)]
    if _fits(specs, usable, [pod["spec"] for pod in pods]):
        return True
    if for_nodes:
        return not _fits(specs, usable, [])
    return not any(_fits([spec], usable, []) for spec in specs if _devices(spec))


def _fits(specs: Sequence[Object], nodes: Sequence[Object], others: Sequence[Object]) -> bool:
    """Returns whether all the specs fit beside the `others`, packed largest first."""
    free = {node["metadata"]["name"]: Counter(allocatable(node)) for node in nodes}

    def reserve(spec: Object) -> bool:
        wanted = _devices(spec)
        eligible: Iterable[str] = (n["metadata"]["name"] for n in nodes if node_allows(spec, n))
        if fitting := [name for name in eligible if wanted <= +free[name]]:
            free[min(fitting, key=lambda name: free[name].total())].subtract(wanted)
        return bool(fitting)

    for spec in others:
        if spec.get("nodeName") in free:
            free[spec["nodeName"]].subtract(_devices(spec))
    for spec in others:
        if not spec.get("nodeName") and _devices(spec):  # pending pods come first
            reserve(spec)
    return all(map(reserve, sorted(specs, key=lambda spec: -_devices(spec).total())))


def _devices(spec: Object) -> Counter[str]:
    """Returns the extended resources, such as GPUs, that a pod requests."""
    requests = (requested_resources(container).items() for container in spec["containers"])
    return sum(
        (Counter({k: int(n) for k, n in resources if "/" in k}) for resources in requests),
        Counter(),
    )
