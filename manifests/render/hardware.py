"""Gives a pod, a service's or a job's, what its accelerators and the cluster's fabric need."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from headrace_core.kube.objects import Object, dig
from headrace_core.units import parse_quantity
from manifests.accelerators import (
    TPU,
    accelerators,
    count_accelerators,
    is_accelerator,
    requested_resources,
)
from manifests.parse.merge import merge, variables, with_main, with_variables

NETWORK_TIER = "headrace.dev/network-tier"
TIERS = ("standard", "best")
NO_FABRIC = (
    f"{NETWORK_TIER} is best, but no fabric was found: no node that it may run on has "
    "CoreWeave's InfiniBand, Nebius's or AWS's EFA, so it uses the ordinary network"
)
_EFA = "vpc.amazonaws.com/efa"
_LOCK_MEMORY = "IPC_LOCK"  # RDMA pins the memory that it moves
_COREWEAVE = {
    "NCCL_SOCKET_IFNAME": "eth0",
    "NCCL_IB_HCA": "ibp",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "eth0",
}
_NEBIUS = {"NCCL_IB_HCA": "mlx5", "UCX_NET_DEVICES": ",".join(f"mlx5_{i}:1" for i in range(8))}


class Fabric(NamedTuple):
    name: str
    resources: dict[str, int]
    env: dict[str, str]


def find_fabric(nodes: Iterable[Object], spec: Object) -> Fabric | None:
    """That of the nodes which could run this pod; of several, the one that asks least of a node."""
    main = spec["containers"][0]
    found = (
        _fabric_of(node, count_accelerators(main))
        for node in nodes
        if node_matches(spec, node) and all(map(allocatable(node).get, accelerators(main)))
    )
    return min(filter(None, found), key=lambda f: (f.name, *f.resources.values()), default=None)


def node_matches(spec: Object, node: Object) -> bool:
    labels = dig(node, "metadata", "labels") or {}
    return bool(spec.get("nodeSelector", {}).items() <= labels.items())


def allocatable(node: Object) -> dict[str, int]:
    """Its devices."""
    amounts = dig(node, "status", "allocatable") or {}
    return {name: int(parse_quantity(amount)) for name, amount in amounts.items() if "/" in name}


def _fabric_of(node: Object, gpus: int) -> Fabric | None:
    prefixes = {name.partition("/")[0] for name in dig(node, "metadata", "labels") or {}}
    devices = allocatable(node)
    if "ib.coreweave.cloud" in prefixes:
        return Fabric("CoreWeave InfiniBand", {"rdma/ib": 1}, _COREWEAVE)
    if "nebius.com" in prefixes:
        return Fabric("Nebius InfiniBand", {}, _NEBIUS)
    if adapters := devices.get(_EFA):
        # Its share of the node's, or two pods of four GPUs could not share a node of eight.
        all_gpus = sum(count for name, count in devices.items() if is_accelerator(name))
        share = adapters * min(gpus, all_gpus) // max(all_gpus, 1)
        return Fabric("AWS EFA", {_EFA: max(share, 1)}, {"FI_PROVIDER": "efa"})
    return None


def with_fabric(spec: Object, fabric: Fabric) -> Object:
    main = with_variables(spec["containers"][0], variables(fabric.env))
    added = {k: str(n) for k, n in fabric.resources.items() if k not in requested_resources(main)}
    resources = main.get("resources", {})
    if added:
        resources = resources | {k: resources.get(k, {}) | added for k in ("requests", "limits")}
    security = main.get("securityContext") or {}
    added_caps, dropped = (dig(security, "capabilities", k) or [] for k in ("add", "drop"))
    if isinstance(added_caps, list) and _LOCK_MEMORY not in f"{added_caps}{dropped}":
        security = merge(security, {"capabilities": {"add": [*added_caps, _LOCK_MEMORY]}})
    changes = {"resources": resources, "securityContext": security}
    return with_main(spec, main | changes)


def with_accelerators(spec: Object) -> Object:
    main = spec["containers"][0]
    resources = dict(main.get("resources", {}))
    # Kubernetes wants a limit for a GPU, and a request alone can mean nothing else.
    if requested := {k: v for k, v in resources.get("requests", {}).items() if is_accelerator(k)}:
        resources["limits"] = requested | resources.get("limits", {})
    # Clouds taint such nodes with the vendor's plain resource name.
    taints = {
        TPU if name == TPU else f"{name.partition('/')[0]}/gpu" for name in accelerators(main)
    }
    tolerations = [{"key": k, "operator": "Exists", "effect": "NoSchedule"} for k in sorted(taints)]
    spec = with_main(spec, main | {"resources": resources})
    return spec | {"tolerations": [*spec.get("tolerations", []), *tolerations]}


def tpu_variables(name: str, rank: object, hosts: Sequence[str]) -> Mapping[str, object]:
    return {"TPU_WORKER_ID": rank, "TPU_WORKER_HOSTNAMES": ",".join(hosts), "TPU_NAME": name}
