"""Counts the GPUs that a container gets through `resourceClaims`."""

import re
from typing import Any

from headrace_core.kube.objects import Object, dig
from manifests.parse.environment import ObjectLookup, UnresolvedReference

# The kind of object that each field of an item of `resourceClaims` names.
_CLAIM_KINDS = {
    "resourceClaimTemplateName": "ResourceClaimTemplate",
    "resourceClaimName": "ResourceClaim",
}
_GPU_CLASS = re.compile(r"gpu|\bmig\b", re.IGNORECASE)


def is_gpu_class(name: object) -> bool:
    """Returns whether a DeviceClass or a driver, such as gpu.nvidia.com, is one of GPUs."""
    return bool(_GPU_CLASS.search(str(name)))


def count_claimed_gpus(
    container: Object, pod: Object, lookup: ObjectLookup, warnings: list[str]
) -> int:
    """Returns the GPUs in a container's claims. One that cannot be read is taken for one GPU."""
    sources = {str(item.get("name")): item for item in pod.get("resourceClaims", [])}
    uses = container.get("resources", {}).get("claims", [])
    total = 0
    for name in dict.fromkeys(str(use.get("name")) for use in uses):
        source = sources.get(name, {})
        field = next((field for field in _CLAIM_KINDS if source.get(field)), None)
        if not field:
            continue  # the API server refuses such a pod, and says why
        kind, claim_name = _CLAIM_KINDS[field], str(source[field])
        try:
            claim, cause = lookup(kind, claim_name), f"the {kind} {claim_name} does not exist"
        except UnresolvedReference as error:
            claim, cause = None, str(error)
        if not claim:
            warnings.append(f"the claim {name} is taken for one GPU: {cause}")
            total += 1
            continue
        spec = dig(claim, "spec", "spec") or claim.get("spec")
        chosen = [use.get("request") for use in uses if str(use.get("name")) == name]
        for request in _items(dig(spec, "devices", "requests")):
            if None in chosen or dig(request, "name") in chosen:
                total += _gpus_in(request, name, warnings)
    return total


def _gpus_in(request: Any, claim: str, warnings: list[str]) -> int:
    # Before resource.k8s.io/v1, the fields of `exactly` stood in the request itself.
    exact = dig(request, "exactly") or next(iter(_items(dig(request, "firstAvailable"))), request)
    if not is_gpu_class(dig(exact, "deviceClassName")):
        return 0
    if dig(exact, "allocationMode") == "All":
        warnings.append(f"the claim {claim} is taken for one GPU; give it a count instead of All")
    count = dig(exact, "count")
    return count if isinstance(count, int) and count > 0 else 1


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
