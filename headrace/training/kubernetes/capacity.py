"""Estimates whether a suspended gang would fit again. It counts devices; the scheduler places."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from headrace_core.kube import pods as pod_status
from headrace_core.kube.client import NODES, PODS, KubeClient
from headrace_core.kube.objects import Object, dig
from manifests.accelerators import allocatable, requested_resources
from manifests.render.hardware import node_matches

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


def should_resume(specs: Sequence[Object], nodes: Sequence[Object], pods: Sequence[Object]) -> bool:
    """Returns whether to start a gang's pods, given by their specs.

    That is so if they all fit, and also if they would not fit even on empty nodes, because only
    pending pods make a node autoscaler add more.
    """
    usable = [
        node
        for node in nodes
        if not dig(node, "spec", "unschedulable")
        and pod_status.condition(node, "Ready").get("status") == "True"
    ]
    return _fits(specs, usable, [pod["spec"] for pod in pods]) or not _fits(specs, usable, [])


def _fits(specs: Sequence[Object], nodes: Sequence[Object], others: Sequence[Object]) -> bool:
    """Returns whether all the specs fit beside the `others`, packed largest first."""
    free = {node["metadata"]["name"]: Counter(allocatable(node)) for node in nodes}

    def reserve(spec: Object) -> bool:
        wanted = _devices(spec)
        eligible: Iterable[str] = (n["metadata"]["name"] for n in nodes if node_matches(spec, n))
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
