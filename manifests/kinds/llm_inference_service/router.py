"""Reads `spec.router`: the HTTPRoute that is asked for, and the group that shares its traffic."""

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from manifests.kinds.llm_inference_service.schema import LlmSpec, RouterSpec, RouteSpec
from manifests.names import (
    DEFAULT_GATEWAY,
    KSERVE_NAMESPACE,
    RESERVED_PATH_SEGMENTS,
    is_route_path,
    published_name,
)
from manifests.spec import Publication

_ROUTE_PATH: FieldPath = ("spec", "router", "route")


def read_publication(spec: LlmSpec, namespace: str, warnings: list[str]) -> Publication:
    """Raises `BadField`."""
    route = spec.router.route or RouteSpec()
    if bool(route.group) != (route.weight is not None):
        raise BadField(_ROUTE_PATH, "group and weight come together; add the other")
    if spec.router.scheduler:
        warnings.append(
            "the settings of router.scheduler are ignored: the gateway itself routes by prefix "
            "and load, so no endpoint picker or InferencePool is made"
        )
    if namespace in RESERVED_PATH_SEGMENTS:
        warnings.append(f"/{namespace}/NAME is no address here, since the API's paths start so")
    prefix = f"/{published_name(namespace, spec.model.name)}"
    if spec.router.route and not is_route_path(prefix):
        warnings.append(
            f"the HTTPRoute leaves out {prefix}, which the Gateway API takes for no path"
        )
    return Publication(spec.model.name, route.group, route.weight or 0)


def read_http_route(router: RouterSpec, warnings: list[str]) -> Object | None:
    """Returns the `parentRefs` and `hostnames` of the HTTPRoute to make, if one is asked for."""
    if router.ingress:
        if router.route or router.gateway:
            raise BadField(("spec", "router", "ingress"), "excludes route and gateway; keep one")
        warnings.append("router.ingress makes no Ingress; point yours at headrace-gateway")
    if not router.route:
        if router.gateway and router.gateway.refs:
            warnings.append("router.gateway has no effect without router.route; add `route: {}`")
        return None
    http = router.route.http
    if http.refs:
        if http.spec.to_object():
            raise BadField((*_ROUTE_PATH, "http", "spec"), "cannot be combined with refs; keep one")
        warnings.append(
            "the HTTPRoutes in router.route.http.refs are left as they are; point their "
            "backendRefs at headrace-gateway"
        )
        return None
    for index, rule in enumerate(http.spec.rules):
        filters = rule.get("filters") or []
        if not isinstance(filters, list) or not all(map(_only_rewrites_url, filters)):
            problem = (
                "would not be applied, and may guard the service; write an HTTPRoute of your own "
                "to headrace-gateway, and name it in http.refs"
            )
            raise BadField((*_ROUTE_PATH, "http", "spec", "rules", index, "filters"), problem)
    if http.spec.rules:
        warnings.append(
            "router.route.http.spec.rules is ignored: the route has the usual addresses"
        )
    refs = router.gateway.refs if router.gateway else []
    parents = [{name: value for name, value in ref.to_object().items() if value} for ref in refs]
    if parents and http.spec.parent_refs:
        warnings.append("router.route.http.spec.parentRefs is ignored: router.gateway.refs wins")
    default = {"name": DEFAULT_GATEWAY, "namespace": KSERVE_NAMESPACE}
    fields = {
        "parentRefs": parents or http.spec.parent_refs or [default],
        "hostnames": http.spec.hostnames,
    }
    return {name: value for name, value in fields.items() if value}


def _only_rewrites_url(route_filter: object) -> bool:
    return isinstance(route_filter, dict) and route_filter.get("type") == "URLRewrite"
