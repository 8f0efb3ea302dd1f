"""Lists the API resources that the operator reads and writes."""

from headrace_core.kube.client import DEPLOYMENTS, SERVICES, Resource
from manifests.kinds.inference_service.runtime import RUNTIME_KINDS
from manifests.names import KSERVE_GROUP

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


def inference_services(group: str) -> Resource:
    return Resource(f"{group}/v1beta1", "inferenceservices")
