"""Applies objects of any kind, as `kubectl apply --server-side` does."""

from collections.abc import Sequence

from headrace_core.errors import BadInput
from headrace_core.kube.client import KubeClient, Resource
from headrace_core.kube.objects import Object


async def object_path(api: KubeClient, item: Object) -> str:
    """Returns an object's API path, which it looks up by discovery."""
    api_version, metadata = item["apiVersion"], item["metadata"]
    discovery = await api.get(Resource(api_version, "").root) or {}
    for listed in discovery.get("resources", []):
        is_subresource = "/" in listed["name"]
        if listed["kind"] == item["kind"] and not is_subresource:
            namespace = metadata.get("namespace") or api.namespace
            resource = Resource(api_version, listed["name"])
            return resource.path(namespace if listed["namespaced"] else None, metadata["name"])
    raise BadInput(f"this cluster has no kind {item['kind']} in {item['apiVersion']}")


async def apply_all(api: KubeClient, objects: Sequence[Object]) -> None:
    for item in objects:
        await api.apply(await object_path(api, item), item)
