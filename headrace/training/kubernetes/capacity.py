"""Whether a gang that gave way would fit again. It only counts devices: the scheduler places."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from headrace_core.kube import pods as pod_facts
from headrace_core.kube.client import NODES, PODS, KubeClient
from headrace_core.kube.objects import Object, dig
from manifests.accelerators import requested_resources
from manifests.render.hardware import allocatable, node_matches

_FRESH_S = 4  # less than a gang waits after it gives way, so never from before that


class CapacityCache:
    """The cluster's nodes and pods. Listing them is dear, so jobs that ask at once share it."""

    def __init__(self, api: KubeClient) -> None:
        self._api, self._lock = api, asyncio.Lock()
        self._taken_s = -math.inf
        self._listed: tuple[list[Object], list[Object]] = [], []

    async def read(self) -> tuple[list[Object], list[Object]]:
        async with self._lock:
            if time.monotonic() - self._taken_s > _FRESH_S:
                live = "status.phase!=Succeeded,status.phase!=Failed"
                cached = {"resourceVersion": "0"}
                nodes = await self._api.request("GET", NODES.path(), None, "json", **cached)
                pods = await self._api.request(
                    "GET", PODS.path(), None, "json", fieldSelector=live, **cached
                )
                self._taken_s, self._listed = time.monotonic(), (nodes["items"], pods["items"])
            return self._listed


def worth_starting(
    specs: Sequence[Object], nodes: Sequence[Object], pods: Sequence[Object]
) -> bool:
    """Also if the nodes are too few even when empty: only waiting pods can bring more."""
    usable = [
        node
        for node in nodes
        if not dig(node, "spec", "unschedulable")
        and pod_facts.condition(node, "Ready").get("status") == "True"
    ]
    return _fits(specs, usable, [pod["spec"] for pod in pods]) or not _fits(specs, usable, [])


def _fits(specs: Sequence[Object], nodes: Sequence[Object], others: Sequence[Object]) -> bool:
    free = {node["metadata"]["name"]: Counter(allocatable(node)) for node in nodes}

    def take(spec: Object) -> bool:
        wanted = _devices(spec)
        eligible: Iterable[str] = (n["metadata"]["name"] for n in nodes if node_matches(spec, n))
        if fitting := [name for name in eligible if wanted <= +free[name]]:
            free[min(fitting, key=lambda name: free[name].total())].subtract(wanted)
        return bool(fitting)

    for spec in others:
        if spec.get("nodeName") in free:
            free[spec["nodeName"]].subtract(_devices(spec))
    for spec in others:
        if not spec.get("nodeName") and _devices(spec):  # those that wait come first
            take(spec)
    return all(map(take, sorted(specs, key=lambda spec: -_devices(spec).total())))


def _devices(spec: Object) -> Counter[str]:
    asked = (requested_resources(container).items() for container in spec["containers"])
    return sum((Counter({k: int(n) for k, n in one if "/" in k}) for one in asked), Counter())
