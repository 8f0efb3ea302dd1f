"""Renders the pods that put a service's weights on nodes before a replica needs them.

A prefetch pod is the replica's own container without its GPUs, so it has the same image, files and
rights. It pulls, keeps the weights from eviction, and gives them to its siblings.
"""

import hashlib

from headrace_core.kube.objects import Object, dig
from manifests import names
from manifests.parse.merge import merge
from manifests.render.without_gpus import PREFERRED, REQUIRED, deployment_spec, pod_without_gpus

_DISK = "ephemeral-storage"


def prefetch_selector(name: str) -> dict[str, str]:
    """Returns the labels of a service's prefetch objects. No selector of replicas matches them."""
    return {names.MANAGED_BY: "headrace", names.PREFETCH_LABEL: names.shorten(name)}


def node_suffix(node: str) -> str:
    return hashlib.sha256(node.encode()).hexdigest()[:8]


def with_prefetch_affinity(spec: Object, name: str) -> Object:
    """Has a replica prefer the nodes of its service's prefetch pods."""
    term = {
        "labelSelector": {"matchLabels": prefetch_selector(name)},
        "topologyKey": "kubernetes.io/hostname",
    }
    own = dig(spec, "affinity", "podAffinity", PREFERRED) or []
    terms = [*(own if isinstance(own, list) else [own]), {"weight": 100, "podAffinityTerm": term}]
    return merge(spec, {"affinity": {"podAffinity": {PREFERRED: terms}}})


def prefetch_deployment_spec(name: str, replica_template: Object, node: str) -> Object:
    """Returns the spec of the Deployment that keeps one prefetch pod on a node."""
    replica = replica_template["spec"]
    pod = pod_without_gpus(replica)
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    pod["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [on_node]}}}
    (container,) = pod["containers"]
    options = [arg for arg in container["args"][1:] if arg != "--gang"]
    container["args"] = ["serve", "--prefetch", *options]
    for section, amounts in container["resources"].items():
        if disk := dig(replica["containers"][0], "resources", section, _DISK):
            amounts[_DISK] = disk
    selector = prefetch_selector(name) | {names.PREFETCH_NODE_LABEL: node_suffix(node)}
    return deployment_spec(replica_template, selector, pod)
