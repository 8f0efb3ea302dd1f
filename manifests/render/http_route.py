"""Renders the Gateway API's objects that lead a service's addresses to Headrace's gateway."""

from headrace_core.kube.objects import Object
from manifests import names
from manifests.spec import ServiceSpec

GATEWAY_API = "gateway.networking.k8s.io"
_MATCHES_PER_RULE = 8  # the most that every release of the API allows


def http_route_spec(service: ServiceSpec) -> Object | None:
    """Returns the spec of a service's HTTPRoute, or None if it asks for none.

    No rule rewrites a path: the gateway finds the service by the prefix, and cuts that off itself.
    """
    if not service.http_route or not service.publication:
        return None
    model_name = service.publication.model_name
    prefixes = names.path_prefixes(service.namespace, service.name, model_name)
    matches: list[Object] = [
        {"path": {"type": "PathPrefix", "value": prefix}}
        for prefix in filter(names.is_route_path, prefixes)
    ]
    for name in (model_name, *service.adapters):
        value = names.published_name(service.namespace, name)
        header = {"type": "Exact", "name": names.MODEL_HEADER, "value": value}
        # Without the path, the header would open the prefix of every other service too.
        matches.append({"path": {"type": "PathPrefix", "value": "/v1"}, "headers": [header]})
    backend = {"name": names.GATEWAY, "namespace": names.SYSTEM_NAMESPACE, "port": 80}
    rules = [
        {
            "matches": matches[start : start + _MATCHES_PER_RULE],
            "backendRefs": [backend],
            "timeouts": {"request": "0s"},  # the gateway holds the service's own
        }
        for start in range(0, len(matches), _MATCHES_PER_RULE)
    ]
    return service.http_route | {"rules": rules}


def reference_grant(namespace: str) -> Object:
    """Returns the ReferenceGrant by which a namespace's HTTPRoutes may name the gateway."""
    return {
        "apiVersion": f"{GATEWAY_API}/v1beta1",
        "kind": "ReferenceGrant",
        "metadata": {
            "name": f"routes-of-{namespace}",
            "namespace": names.SYSTEM_NAMESPACE,
            "labels": {names.PART_OF: "headrace"},
        },
        "spec": {
            "from": [{"group": GATEWAY_API, "kind": "HTTPRoute", "namespace": namespace}],
            "to": [{"group": "", "kind": "Service", "name": names.GATEWAY}],
        },
    }
