"""Estimates whether a gang would fit. It counts devices; the scheduler places."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from headrace_core.kube.client import NODES, PODS, KubeClient
from headrace_core.kube.objects import Object
from headrace_core.kube.scheduling import NODE_CONSTRAINTS, is_schedulable, node_allows
from manifests.accelerators import allocatable, is_accelerator, requested_resources

log = logging.getLogger(__name__)
_MAX_AGE_S = 4  # less than a preempted gang waits, so no listing is from before the preemption
_AGE_PER_LISTING_TIME = 5  # so that a large cluster is being listed for a fifth of the time at most


class CapacityCache:
    """Lists the cluster's nodes and pods. That is costly, so jobs share a recent listing."""

    def __init__(self, api: KubeClient) -> None:
        self._api, self._lock = api, asyncio.Lock()
        self._began_s = self._expires_s = -math.inf
        self._listed: tuple[list[Object], list[Object]] = [], []

    async def read(self, waited_s: float = math.inf) -> tuple[list[Object], list[Object]]:
        """Returns the nodes, and the pods that ask for devices.

        `waited_s` is how long the caller's job has been free to start. The listing is not much
        older than that, so it shows whatever stopped the job.
        """
        clock = asyncio.get_running_loop()
        oldest_s = clock.time() - waited_s - _MAX_AGE_S
        async with self._lock:
            began_s = clock.time()
            if began_s > self._expires_s or self._began_s < oldest_s:
                live = "status.phase!=Succeeded,status.phase!=Failed"
                nodes = await self._api.list_all(NODES.path())
                pods = await self._api.list_all(PODS.path(), _trim_pod, fieldSelector=live)
                max_age_s = max(_MAX_AGE_S, _AGE_PER_LISTING_TIME * (clock.time() - began_s))
                self._began_s, self._expires_s = began_s, began_s + max_age_s
                self._listed = nodes.items, pods.items
            return self._listed


def _trim_pod(pod: Object) -> Object | None:
    """Returns what `should_start` reads of a pod, or None if the pod takes no device."""
    spec = pod["spec"]
    try:
        if not _devices(spec):
            return None
    except ValueError as error:  # anybody's pod is listed, and must not stop every job
        log.warning("%s is not counted: %s", PODS.path_of(pod), error)
        return None
    containers = [{"resources": container.get("resources", {})} for container in spec["containers"]]
    constraints = {field: spec[field] for field in NODE_CONSTRAINTS if field in spec}
    return {"spec": constraints | {"containers": containers}}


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
