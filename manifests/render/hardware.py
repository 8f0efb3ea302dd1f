"""Adds to a service's or a job's pod what its accelerators and the cluster's fabric need.

A fabric is the fast network between GPU nodes, such as InfiniBand or EFA.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace_core.kube.objects import Object, dig
from manifests.accelerators import (
    TPU,
    allocatable,
    count_accelerators,
    is_accelerator,
    requested_accelerators,
    requested_resources,
)
from manifests.parse.merge import env_items, merge, with_default_env, with_main_container
from manifests.parse.metadata import NETWORK_TIER_ANNOTATION

NO_FABRIC_WARNING = (
    f"{NETWORK_TIER_ANNOTATION} is best, but no fabric was found: no node that it may run on has "
    "CoreWeave's InfiniBand, Nebius's or AWS's EFA, so it uses the ordinary network"
)
_EFA_RESOURCE = "vpc.amazonaws.com/efa"
_LOCK_MEMORY_CAPABILITY = "IPC_LOCK"  # RDMA pins the memory that it transfers
_COREWEAVE_ENV = {
    "NCCL_SOCKET_IFNAME": "eth0",
    "NCCL_IB_HCA": "ibp",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "eth0",
}
_NEBIUS_ENV = {"NCCL_IB_HCA": "mlx5", "UCX_NET_DEVICES": ",".join(f"mlx5_{i}:1" for i in range(8))}


class Fabric(NamedTuple):
    """The resources and the environment variables that a pod needs to use one kind of fabric."""

    name: str
    resources: dict[str, int]
    env: dict[str, str]


def find_fabric(nodes: Iterable[Object], spec: Object) -> Fabric | None:
    """Returns the fabric of the nodes that could run a pod, if they have one.

    Where they differ, it picks the first by name, and of that the one that asks least of a node.
    """
    container = spec["containers"][0]
    fabrics = []
    for node in nodes:
        if not node_matches(spec, node):
            continue
        devices = allocatable(node)
        if all(devices.get(resource) for resource in requested_accelerators(container)):
            fabrics.append(_node_fabric(node, count_accelerators(container)))
    return min(
        filter(None, fabrics),
        key=lambda fabric: (fabric.name, *fabric.resources.values()),
        default=None,
    )


def node_matches(spec: Object, node: Object) -> bool:
    """Returns whether a node has every label in a pod's `nodeSelector`."""
    labels = dig(node, "metadata", "labels") or {}
    return bool(spec.get("nodeSelector", {}).items() <= labels.items())


def with_fabric(spec: Object, fabric: Fabric) -> Object:
    """Adds a fabric's variables, resources and capability to a pod. Its own values win."""
    container = with_default_env(spec["containers"][0], env_items(fabric.env))
    resources = dict(container.get("resources", {}))
    requested = requested_resources(container)
    added = {name: str(count) for name, count in fabric.resources.items() if name not in requested}
    if added:
        for section in ("requests", "limits"):
            resources[section] = resources.get(section, {}) | added
    security_context = _with_lock_memory(container.get("securityContext") or {})
    changes = {"resources": resources, "securityContext": security_context}
    return with_main_container(spec, container | changes)


def with_accelerators(spec: Object) -> Object:
    """Gives a pod a limit for each accelerator that it requests, and tolerations of their nodes."""
    container = spec["containers"][0]
    resources = dict(container.get("resources", {}))
    # Kubernetes needs a limit for a GPU, and it can only be equal to the request.
    requests = resources.get("requests", {})
    if requested := {name: count for name, count in requests.items() if is_accelerator(name)}:
        resources["limits"] = requested | resources.get("limits", {})
    taints = sorted({_taint_key(resource) for resource in requested_accelerators(container)})
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    spec = with_main_container(spec, container | {"resources": resources})
    return spec | {"tolerations": [*spec.get("tolerations", []), *tolerations]}


def tpu_variables(name: str, worker_id: int | str, hosts: Sequence[str]) -> list[Object]:
    """Returns the items of `env` by which the hosts of a TPU slice find each other."""
    return env_items(
        {"TPU_WORKER_ID": worker_id, "TPU_WORKER_HOSTNAMES": ",".join(hosts), "TPU_NAME": name}
    )


def _node_fabric(node: Object, pod_gpus: int) -> Fabric | None:
    """Recognises a node's fabric by its cloud's labels, or by its EFA devices."""
    label_prefixes = {name.partition("/")[0] for name in dig(node, "metadata", "labels") or {}}
    if "ib.coreweave.cloud" in label_prefixes:
        return Fabric("CoreWeave InfiniBand", {"rdma/ib": 1}, _COREWEAVE_ENV)
    if "nebius.com" in label_prefixes:
        return Fabric("Nebius InfiniBand", {}, _NEBIUS_ENV)
    devices = allocatable(node)
    if node_adapters := devices.get(_EFA_RESOURCE):
        # A pod takes only its GPUs' share, so that two pods of four GPUs fit on a node of eight.
        node_gpus = sum(count for name, count in devices.items() if is_accelerator(name))
        pod_adapters = node_adapters * min(pod_gpus, node_gpus) // max(node_gpus, 1)
        return Fabric("AWS EFA", {_EFA_RESOURCE: max(pod_adapters, 1)}, {"FI_PROVIDER": "efa"})
    return None


def _with_lock_memory(security_context: Object) -> Object:
    """Adds the capability to lock memory, unless the manifest adds or drops it by name."""
    added = dig(security_context, "capabilities", "add") or []
    dropped = dig(security_context, "capabilities", "drop") or []
    # The lists are searched as text, since they are not validated and the name may have CAP_.
    if not isinstance(added, list) or _LOCK_MEMORY_CAPABILITY in f"{added}{dropped}":
        return security_context
    return merge(security_context, {"capabilities": {"add": [*added, _LOCK_MEMORY_CAPABILITY]}})


def _taint_key(resource: str) -> str:
    """Returns the taint of nodes with this accelerator: the vendor's plain resource name."""
    if resource == TPU:
        return TPU
    return f"{resource.partition('/')[0]}/gpu"
