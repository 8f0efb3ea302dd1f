"""Lists the API resources that the operator reads and writes."""

from headrace_core.kube.client import CONFIG_MAPS, DEPLOYMENTS, SECRETS, SERVICES, Resource
from manifests.kinds.inference_service.runtime import RUNTIME_KINDS
from manifests.kinds.llm_inference_service.schema import CONFIG_KIND, VERSIONS
from manifests.kinds.table import INFERENCE_SERVICE, Kind
from manifests.names import KSERVE_GROUP
from manifests.render.http_route import GATEWAY_API

# KServe's, in whichever group Headrace serves. A cluster need not have them.
RUNTIMES = {
    kind: Resource(f"{KSERVE_GROUP}/v1alpha1", f"{kind.lower()}s") for kind in RUNTIME_KINDS
}
CHILD_KINDS = {
    "Deployment": DEPLOYMENTS,
    "StatefulSet": Resource("apps/v1", "statefulsets"),
    "Service": SERVICES,
    "PodDisruptionBudget": Resource("policy/v1", "poddisruptionbudgets"),
    "NetworkPolicy": Resource("networking.k8s.io/v1", "networkpolicies"),
}
HTTP_ROUTES = Resource(f"{GATEWAY_API}/v1", "httproutes")  # children, where the cluster has them
REFERENCE_GRANTS = Resource(f"{GATEWAY_API}/v1beta1", "referencegrants")
RESOURCE_CLAIMS = Resource("resource.k8s.io/v1", "resourceclaims")
RESOURCE_SLICES = Resource("resource.k8s.io/v1", "resourceslices")
# What a manifest's settings may refer to. These are read by name.
REFERENCED_KINDS = {
    "Secret": SECRETS,
    "ConfigMap": CONFIG_MAPS,
    "ResourceClaim": RESOURCE_CLAIMS,
    "ResourceClaimTemplate": Resource("resource.k8s.io/v1", "resourceclaimtemplates"),
}


def inference_services(group: str, kind: Kind = INFERENCE_SERVICE) -> Resource:
    return Resource(f"{group}/{kind.version}", kind.plural)


def base_resources(group: str) -> dict[str, list[Resource]]:
    """Returns where each kind of runtime or config is looked for, in order.

    KServe's own configs are read too, and an early release of it has only the older version.
    """
    versions = [f"{each}/{VERSIONS[0]}" for each in dict.fromkeys((group, KSERVE_GROUP))]
    if group != KSERVE_GROUP:
        versions.append(f"{KSERVE_GROUP}/{VERSIONS[1]}")
    configs = [Resource(version, f"{CONFIG_KIND.lower()}s") for version in versions]
    return {kind: [resource] for kind, resource in RUNTIMES.items()} | {CONFIG_KIND: configs}
