"""Counts the GPUs of dynamic resource allocation, which no node or pod lists as a resource."""

from collections.abc import Callable

from autoscaler.fleets.kubernetes.resources import RESOURCE_CLAIMS, RESOURCE_SLICES
from headrace_core.kube.client import KubeClient
from headrace_core.kube.informer import OptionalInformer
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.scheduling import pod_requests
from manifests.accelerators import CLAIMED_GPU, is_accelerator
from manifests.names import CLAIMED_GPUS_ANNOTATION
from manifests.parse.device_claims import is_gpu_class


def requests_with_claims(pod: Object) -> dict[str, float]:
    """Returns what a pod or a template requests, with the GPUs that a replica gets by claims."""
    requests = dict(pod_requests(pod["spec"]))
    claimed = dig(pod, "metadata", "annotations", CLAIMED_GPUS_ANNOTATION) or ""
    if claimed.isdecimal() and int(claimed) and not any(map(is_accelerator, requests)):
        requests[CLAIMED_GPU] = int(claimed)
    return requests


class DeviceClaims:
    """Watches the nodes' ResourceSlices, and the claims that pods hold. A cluster may lack both."""

    def __init__(
        self, api: KubeClient, on_slice: Callable[[str], None], on_claim: Callable[[str], None]
    ) -> None:
        self._slices = OptionalInformer(api, RESOURCE_SLICES, _key, on_slice, transform=_trim_slice)
        self._claims = OptionalInformer(api, RESOURCE_CLAIMS, _key, on_claim, transform=_trim_claim)
        self.informers = [self._slices, self._claims]

    def with_gpus(self, node: Object) -> Object:
        """Adds the GPUs of a node's slices to what it can allocate."""
        gpus = sum(item["gpus"] for item in self._slices.of(node["metadata"]["name"]))
        return node | {"allocatable": node["allocatable"] | {CLAIMED_GPU: gpus}} if gpus else node

    def with_claims(self, pod: Object) -> Object:
        """Adds the GPUs of the claims that are reserved for a pod to its requests."""
        gpus = sum(item["gpus"] for item in self._claims.of(pod["metadata"]["uid"]))
        return pod | {"requests": pod["requests"] | {CLAIMED_GPU: gpus}} if gpus else pod


def _trim_slice(item: Object) -> Object:
    spec = item["spec"]
    gpus = len(spec.get("devices") or []) if is_gpu_class(spec.get("driver")) else 0
    return _trimmed(item, spec.get("nodeName", ""), gpus)


def _trim_claim(claim: Object) -> Object:
    """A claim that several pods share counts for the first."""
    devices = dig(claim, "status", "allocation", "devices", "results") or []
    gpus = sum(is_gpu_class(d.get("driver")) and not d.get("adminAccess") for d in devices)
    holders = dig(claim, "status", "reservedFor") or [{}]
    return _trimmed(claim, holders[0].get("uid", ""), gpus)


def _trimmed(item: Object, key: str, gpus: int) -> Object:
    metadata = {field: item["metadata"][field] for field in ("name", "uid", "resourceVersion")}
    return {"metadata": metadata, "key": key, "gpus": gpus}


def _key(item: Object) -> str:
    return str(item["key"])
