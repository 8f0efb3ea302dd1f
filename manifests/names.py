"""Holds the names and labels of Headrace's Kubernetes objects.

They are a stored format: an upgraded autoscaler finds the objects of an older one by them.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, Literal

# The API group of the CRD. Headrace's own is for a cluster that also runs KServe.
Group = Literal["serving.kserve.io", "headrace.dev"]
KSERVE_GROUP: Group = "serving.kserve.io"
OWN_GROUP: Group = "headrace.dev"

INFERENCE_KIND, LLM_KIND = "InferenceService", "LLMInferenceService"

# What KServe's callers of an LLMInferenceService rely on.
KSERVE_NAMESPACE = "kserve"
DEFAULT_GATEWAY = "kserve-ingress-gateway"  # the Gateway API's, in that namespace
MODEL_HEADER = "X-Gateway-Model-Name"
PUBLISHERS = "publishers"
WORKLOAD_PORT = 8000
# The gateway's own paths start with these, so no namespace of such a name is a path prefix.
RESERVED_PATH_SEGMENTS = ("v1", "v2", "openai", PUBLISHERS)

# The objects of an installation.
SYSTEM_NAMESPACE = "headrace-system"
GATEWAY = "headrace-gateway"
AUTOSCALER = "headrace-autoscaler"
TOKEN_SECRET = "headrace-token"
SETTINGS = "headrace-settings"
JOB_CONTROLLER = "headrace-jobs"
JOB_PRIORITY = "headrace-training"

# The labels and annotations that Headrace writes.
MANAGED_BY = "app.kubernetes.io/managed-by"
PART_OF = "app.kubernetes.io/part-of"
COMPONENT = "app.kubernetes.io/name"
KSERVE_SERVICE_LABEL = "serving.kserve.io/inferenceservice"
SERVICE_LABEL = "headrace.dev/service"
REVISION_LABEL = "headrace.dev/revision"
GANG_LABEL = "headrace.dev/gang"
PREFETCH_LABEL = "headrace.dev/prefetch"  # names the service, in the place of `SERVICE_LABEL`
LISTING_CHECK_LABEL = "headrace.dev/listing-check"  # likewise
PREFETCH_NODE_LABEL = "headrace.dev/prefetch-node"
# Each child and pod of a service has one of these, which says whose it is and what it is for.
OWNER_LABELS = (SERVICE_LABEL, PREFETCH_LABEL, LISTING_CHECK_LABEL)
RECORD_ANNOTATION = "headrace.dev/record"
DEFAULT_CONTAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"
FABRIC_ANNOTATION = "headrace.dev/fabric"
CLAIMED_GPUS_ANNOTATION = "headrace.dev/claimed-gpus"

# Names inside a replica's pod.
MODEL_CONTAINER = "kserve-container"
REPLICA_PORT_NAME = "replica"
SIBLING_PORT = 9479  # on which replicas give each other weights and compile caches
SIBLINGS_VARIABLE = "HEADRACE_SIBLINGS"
LISTING_CHECK_VARIABLE = "HEADRACE_LISTING_CHECK"
MODELS_PATH = "/mnt/models"


def shorten(name: str, suffix: str = "", limit: int = 63) -> str:
    """Joins `name` and `suffix` in at most `limit` characters.

    A name that is too long is cut, and gets a hash so that it stays unique.
    """
    if len(name + suffix) <= limit:
        return name + suffix
    ending = f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}{suffix}"
    return name[: limit - len(ending)].rstrip("-") + ending


def predictor_name(name: str) -> str:
    """Returns the name of the Kubernetes Service that KServe's clients expect for a predictor."""
    return shorten(name, "-predictor")


def kserve_child_name(parent: str, suffix: str) -> str:
    """Joins two names as KServe's `ChildName` does, which puts an MD5 into one that is too long."""
    if len(parent + suffix) <= 63:
        return parent + suffix
    digest = hashlib.md5(parent.encode(), usedforsecurity=False).hexdigest()
    return parent[: max(0, 63 - len(digest) - len(suffix))] + digest + suffix


def service_name(kind: str, name: str) -> str:
    """Returns the name of the Kubernetes Service that KServe's clients expect for either kind."""
    if kind == LLM_KIND:
        return kserve_child_name(name, "-kserve-workload-svc")
    return predictor_name(name)


def published_name(namespace: str, model: str) -> str:
    """Returns the name of an LLMInferenceService's model or adapter in `MODEL_HEADER`."""
    return f"{PUBLISHERS}/{namespace}/models/{model}"


def path_prefixes(namespace: str, name: str, model: str) -> list[str]:
    """Returns the paths under which the gateway serves an LLMInferenceService."""
    own = [] if namespace in RESERVED_PATH_SEGMENTS else [f"/{namespace}/{name}"]
    return [*own, f"/{published_name(namespace, model)}"]


def is_route_path(path: str) -> bool:
    """Returns whether the Gateway API takes a path in an HTTPRoute's match."""
    is_plain = re.fullmatch(r"[-\w/.~!$&'()*+,;=:@]{1,1024}", path, re.ASCII)
    return bool(is_plain) and not re.search(r"//|/\.\.?(/|$)", path)


def known_pod_fields(name: str, namespace: str, pod: Mapping[str, Any]) -> dict[str, str]:
    """Returns what `fieldRef` finds alike in every pod of a service, by its `fieldPath`."""
    labels = {**pod.get("labels", {}), **selector(name), KSERVE_SERVICE_LABEL: shorten(name)}
    fields = {"metadata.namespace": namespace}
    for section, values in (("labels", labels), ("annotations", pod.get("annotations", {}))):
        fields |= {f"metadata.{section}['{key}']": value for key, value in values.items()}
    return fields


def selector(name: str) -> dict[str, str]:
    """Returns the labels that select all pods and other children of the service `name`."""
    return {MANAGED_BY: "headrace", SERVICE_LABEL: shorten(name)}
