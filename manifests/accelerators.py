"""Counts the GPUs and TPU chips that containers request and nodes offer, and checks requests."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from headrace_core.errors import BadField, FieldPath, closest
from headrace_core.kube.objects import Object, dig
from headrace_core.units import parse_quantity

NVIDIA_GPU = "nvidia.com/gpu"
AMD_GPU = "amd.com/gpu"
TPU = "google.com/tpu"
# The pool's name for the GPUs that pods get through `resourceClaims`. No pod requests it.
CLAIMED_GPU = "headrace.dev/claimed-gpu"

_ACCELERATOR_PREFIXES = (NVIDIA_GPU, "nvidia.com/mig-", AMD_GPU, TPU, CLAIMED_GPU)
# HAMi's resources, such as nvidia.com/gpumem, measure a share of one GPU and count no devices.
_GPU_SHARE_SUFFIXES = ("mem", "cores", "percentage")
_STANDARD_RESOURCES = ("cpu", "memory", "ephemeral-storage")

_TPU_TYPE_LABEL = "cloud.google.com/gke-tpu-accelerator"
_TPU_TOPOLOGY_LABEL = "cloud.google.com/gke-tpu-topology"
_TPU_DIMENSIONS = {
    "tpu-v4-podslice": 3,
    "tpu-v5p-slice": 3,
    "tpu-v5-lite-device": 2,
    "tpu-v5-lite-podslice": 2,
    "tpu-v6e-slice": 2,
}
_NEWEST_KNOWN_TPU_GENERATION = 6
_CHIPS_PER_HOST = 4  # in a slice of several hosts, each has 2x2 chips
_SINGLE_HOST_CHIPS = (1, 4, 8)  # the two-dimensional slices that can be one host


def is_accelerator(resource: str) -> bool:
    """Returns whether a resource counts whole GPUs, shared GPUs, MIG slices or TPU chips."""
    return resource.startswith(_ACCELERATOR_PREFIXES) and not resource.endswith(_GPU_SHARE_SUFFIXES)


def requested_resources(container: Object) -> dict[str, Decimal]:
    """Returns a container's limit for each resource, or its request where it has no limit."""
    resources = container.get("resources", {})
    quantities = resources.get("requests", {}) | resources.get("limits", {})
    return {name: parse_quantity(quantity) for name, quantity in quantities.items()}


def requested_accelerators(container: Object) -> dict[str, int]:
    """Returns the number of accelerators that a container requests, by resource name."""
    return {
        name: int(count)
        for name, count in requested_resources(container).items()
        if count and is_accelerator(name)
    }


def count_accelerators(container: Object) -> int:
    return sum(requested_accelerators(container).values())


def allocatable(node: Object) -> dict[str, int]:
    """Returns a node's allocatable extended resources, such as GPUs and network adapters."""
    quantities = dig(node, "status", "allocatable") or {}
    return {name: int(parse_quantity(count)) for name, count in quantities.items() if "/" in name}


def validate_resources(resources: Object, path: FieldPath) -> None:
    """Raises `BadField` for a fraction of a GPU, or for a resource that Kubernetes cannot know."""
    for section in ("limits", "requests"):
        for name, quantity in resources.get(section, {}).items():
            resource_path = (*path, section, name)
            if is_accelerator(name) and parse_quantity(quantity) % 1:
                raise BadField(resource_path, f"must be a whole number of GPUs, not {quantity}")
            if name not in _STANDARD_RESOURCES and not re.search("/|^hugepages-", name):
                suggestion = closest(name, _STANDARD_RESOURCES) or NVIDIA_GPU
                raise BadField(resource_path, f"unknown resource; did you mean {suggestion}?")


def tpu_hosts(
    container: Object, node_selector: Mapping[str, str], selector_path: FieldPath
) -> int | None:
    """Returns the number of hosts in a container's TPU slice, or None if it requests no TPU.

    Raises `BadField` if the node selector names no slice that GKE could give to such pods.
    """
    chips_per_pod = requested_accelerators(container).get(TPU)
    if not chips_per_pod:
        return None
    missing = [name for name in (_TPU_TYPE_LABEL, _TPU_TOPOLOGY_LABEL) if name not in node_selector]
    if missing:
        raise BadField(selector_path, f"{TPU} needs the node selector {' and '.join(missing)}")
    tpu_type, topology = node_selector[_TPU_TYPE_LABEL], node_selector[_TPU_TOPOLOGY_LABEL]
    _check_tpu_type(tpu_type, (*selector_path, _TPU_TYPE_LABEL))

    path = (*selector_path, _TPU_TOPOLOGY_LABEL)
    if not re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", topology, re.ASCII):
        raise BadField(path, f"{topology!r} is not a topology; write it like 4x4 or 2x2x2")
    sides = [int(side) for side in topology.split("x")]
    chips = math.prod(sides)
    if tpu_type in _TPU_DIMENSIONS:
        _check_slice(tpu_type, sides, chips_per_pod, path)
    elif chips % chips_per_pod:
        problem = f"{topology} has {chips} chips, which pods of {chips_per_pod} do not add up to"
        raise BadField(path, problem)
    return chips // chips_per_pod


def _check_tpu_type(tpu_type: str, path: FieldPath) -> None:
    """Refuses an unknown type, unless its generation is newer than those known here."""
    if tpu_type in _TPU_DIMENSIONS:
        return
    generation = re.match(r"tpu-?v?(\d+)", tpu_type)
    if generation and int(generation[1]) > _NEWEST_KNOWN_TPU_GENERATION:
        return
    suggestion = closest(tpu_type, _TPU_DIMENSIONS) or "tpu-v6e-slice"
    raise BadField(path, f"unknown TPU {tpu_type}; did you mean {suggestion}?")


def _check_slice(tpu_type: str, sides: list[int], chips_per_pod: int, path: FieldPath) -> None:
    """Refuses a topology that this type lacks, or whose hosts have other than a pod's chips."""
    topology, chips = "x".join(map(str, sides)), math.prod(sides)
    dimensions = _TPU_DIMENSIONS[tpu_type]
    if len(sides) != dimensions:
        raise BadField(path, f"a topology of {tpu_type} has {dimensions} sides, unlike {topology}")
    host_sizes = set()
    if dimensions == 2 and chips in _SINGLE_HOST_CHIPS:
        host_sizes.add(chips)
    divides_into_hosts = sides[0] % 2 == 0 and sides[1] % 2 == 0
    if divides_into_hosts and tpu_type != "tpu-v5-lite-device":  # that type is always one host
        host_sizes.add(_CHIPS_PER_HOST)
    if not host_sizes:
        raise BadField(path, f"there is no slice of {tpu_type} with the topology {topology}")
    if chips_per_pod not in host_sizes:
        raise BadField(
            path,
            f"{topology} does not fit pods of {chips_per_pod} chip(s): a pod takes all of its "
            f"host's, so set {TPU} to {' or '.join(map(str, sorted(host_sizes)))}",
        )
