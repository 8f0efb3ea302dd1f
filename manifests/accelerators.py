"""What a container asks for in GPUs and TPUs, and whether that can be had."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from headrace_core.errors import BadField, FieldPath, closest
from headrace_core.kube.objects import Object
from headrace_core.units import parse_quantity

TPU = "google.com/tpu"
TPU_KIND = "cloud.google.com/gke-tpu-accelerator"
TPU_TOPOLOGY = "cloud.google.com/gke-tpu-topology"
_PLAIN_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_DIMENSIONS = {
    "tpu-v4-podslice": 3,
    "tpu-v5p-slice": 3,
    "tpu-v5-lite-device": 2,
    "tpu-v5-lite-podslice": 2,
    "tpu-v6e-slice": 2,
}
_CHIPS_PER_HOST = 4  # wherever a slice has several hosts
_FLAT_SINGLE_HOSTS = (1, 4, 8)


def is_accelerator(resource: str) -> bool:
    """Whole GPUs, shared ones, MIG slices and TPU chips."""
    kinds = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu", TPU)
    shares = ("mem", "cores", "percentage")  # of one GPU, as HAMi counts them
    return resource.startswith(kinds) and not resource.endswith(shares)


def requested_resources(container: Object) -> dict[str, Decimal]:
    resources = container.get("resources", {})
    asked = resources.get("requests", {}) | resources.get("limits", {})
    return {name: parse_quantity(amount) for name, amount in asked.items()}


def accelerators(container: Object) -> dict[str, int]:
    return {k: int(n) for k, n in requested_resources(container).items() if n and is_accelerator(k)}


def count_accelerators(container: Object) -> int:
    return sum(accelerators(container).values())


def check_resources(resources: Object, at: FieldPath) -> None:
    for kind in ("limits", "requests"):
        for name, amount in resources.get(kind, {}).items():
            path = (*at, kind, name)
            if is_accelerator(name) and parse_quantity(amount) % 1:
                raise BadField(path, f"must be a whole number of GPUs, not {amount}")
            if name not in _PLAIN_RESOURCES and not re.search("/|^hugepages-", name):
                meant = closest(name, _PLAIN_RESOURCES) or "nvidia.com/gpu"
                raise BadField(path, f"unknown resource; did you mean {meant}?")


def tpu_hosts(container: Object, selector: Mapping[str, str], at: FieldPath) -> int | None:
    """The hosts of its TPU slice, if it asks for one. `at` is the node selector's place."""
    if not (chips := accelerators(container).get(TPU)):
        return None
    if missing := [name for name in (TPU_KIND, TPU_TOPOLOGY) if name not in selector]:
        raise BadField(at, f"{TPU} needs the node selector {' and '.join(missing)}")
    kind, topology = selector[TPU_KIND], selector[TPU_TOPOLOGY]
    if kind not in _DIMENSIONS and (meant := _misspelt(kind)):
        raise BadField((*at, TPU_KIND), f"unknown TPU {kind}; did you mean {meant}?")
    at = (*at, TPU_TOPOLOGY)
    if not re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", topology, re.ASCII):
        raise BadField(at, f"{topology!r} is not a topology; write it like 4x4 or 2x2x2")
    sides = [int(side) for side in topology.split("x")]
    total = math.prod(sides)
    if kind in _DIMENSIONS:
        _check_slice(kind, sides, chips, at)
    elif total % chips:  # a generation that is newer than this table
        raise BadField(at, f"{topology} has {total} chips, which pods of {chips} do not add up to")
    return total // chips


def _misspelt(kind: str) -> str | None:
    generation = re.match(r"tpu-?v?(\d+)", kind)
    if generation and int(generation[1]) > 6:
        return None
    return closest(kind, _DIMENSIONS) or "tpu-v6e-slice"


def _check_slice(kind: str, sides: list[int], chips: int, at: FieldPath) -> None:
    topology, total = "x".join(map(str, sides)), math.prod(sides)
    if len(sides) != _DIMENSIONS[kind]:
        raise BadField(at, f"a topology of {kind} has {_DIMENSIONS[kind]} sides, unlike {topology}")
    fitting = [total] if len(sides) == 2 and total in _FLAT_SINGLE_HOSTS else []
    if sides[0] % 2 == sides[1] % 2 == 0 and kind != "tpu-v5-lite-device":  # a host's are 2x2
        fitting.append(_CHIPS_PER_HOST)
    if not fitting:
        raise BadField(at, f"there is no slice of {kind} with the topology {topology}")
    if chips not in fitting:
        raise BadField(
            at,
            f"{topology} does not fit pods of {chips} chip(s): a pod takes all of its host's, "
            f"so set {TPU} to {' or '.join(map(str, sorted(set(fitting))))}",
        )
