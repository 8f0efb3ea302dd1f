"""Applies objects of any kind, as `kubectl apply --server-side` does."""

from collections.abc import Sequence

from headrace_core.errors import BadInput
from headrace_core.kube.client import KubeClient, Resource
from headrace_core.kube.objects import Object


async def object_path(api: KubeClient, item: Object) -> str:
    """The object's path, by the API server's own list of its kinds."""
    kind = Resource(item["apiVersion"], "")
    for resource in (await api.get(kind.root) or {}).get("resources", []):
        if resource["kind"] == item["kind"] and "/" not in resource["name"]:
            metadata = item["metadata"]
            namespace = resource["namespaced"] and (metadata.get("namespace") or api.namespace)
            return kind._replace(plural=resource["name"]).path(namespace or None, metadata["name"])
    raise BadInput(f"this cluster has no kind {item['kind']} in {item['apiVersion']}")


async def apply_all(api: KubeClient, objects: Sequence[Object]) -> None:
    for item in objects:
        await api.apply(await object_path(api, item), item)
