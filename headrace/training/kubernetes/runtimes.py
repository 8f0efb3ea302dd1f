"""Reads a cluster's training runtimes, with the user's own credentials."""

import re

from headrace.training.kubernetes.observe import check_job_name
from headrace.training.runtimes.catalog import CLUSTER_WIDE, GROUP, NAMESPACED, ClusterRuntimes
from headrace_core.kube.client import KubeClient, Resource, ignore_status
from headrace_core.kube.objects import Object

_RESOURCES = {
    NAMESPACED: Resource(f"{GROUP}/v1alpha1", "trainingruntimes"),
    CLUSTER_WIDE: Resource(f"{GROUP}/v1alpha1", "clustertrainingruntimes"),
}


async def read_cluster_runtimes(api: KubeClient, namespace: str, name: str = "") -> ClusterRuntimes:
    """Returns the runtimes for a namespace: only the one called `name`, if listing is forbidden."""
    check_job_name(namespace, "any")
    # A user without rights gets 403 even for a kind that is not installed, but may read discovery.
    discovery = await api.get(_RESOURCES[NAMESPACED].root) or {}
    served = {listed["name"] for listed in discovery.get("resources", [])}
    objects: list[Object] = []
    forbidden = []
    for kind, resource in _RESOURCES.items():
        if resource.plural in served:
            found = await _read(api, resource, namespace if kind == NAMESPACED else None, name)
            objects += found or []
            if found is None:
                forbidden.append(kind)
    return ClusterRuntimes(tuple(objects), tuple(forbidden))


async def _read(
    api: KubeClient, resource: Resource, namespace: str | None, name: str
) -> list[Object] | None:
    """Returns the runtimes of one kind, or None if the user may not read them."""
    with ignore_status(403):
        return (await api.list_all(resource.path(namespace))).items
    if re.fullmatch(r"[a-z0-9][-.a-z0-9]*", name):
        with ignore_status(403):
            found = await api.get(resource.path(namespace, name))
            return [found] if found else []
    return None
