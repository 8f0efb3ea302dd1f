"""Makes a pod one rank of a gang: pods that find each other by name, and start and fail together.

A replica that spans nodes is a gang, and so is a training job.
"""

from typing import NamedTuple

from headrace_core.kube.objects import Object, dig
from manifests.accelerators import TPU, requested_accelerators
from manifests.names import GANG_LABEL
from manifests.parse.merge import env_items, merge, with_default_env, with_main_container
from manifests.render.hardware import tpu_variables

RANK_VARIABLE = "HEADRACE_RANK"
HOSTS_VARIABLE = "HEADRACE_HOSTS"
ORDINAL_LABEL = "apps.kubernetes.io/pod-index"
# The shortest wait for the rest of a gang. Even with free nodes, its pods are not bound at once.
MIN_NODE_WAIT_S = 10
_REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"


class GangNetwork(NamedTuple):
    """The DNS names by which the ranks of a gang reach each other."""

    name: str
    domain: str  # the name of its headless Service
    hostnames: tuple[str, ...]  # in the order of the ranks

    @property
    def addresses(self) -> list[str]:
        return [f"{hostname}.{self.domain}" for hostname in self.hostnames]


def gang_pod_template(template: Object, gang: GangNetwork, rank: int | None) -> Object:
    """Gives a pod template the gang's label, its rank and the addresses of all ranks.

    With a `rank` of None the template is a StatefulSet's, and each pod's ordinal is its rank.
    """
    spec = template["spec"]
    container = spec["containers"][0]
    if rank is None:
        ordinal = {"fieldRef": {"fieldPath": f"metadata.labels['{ORDINAL_LABEL}']"}}
        env: list[Object] = [{"name": RANK_VARIABLE, "valueFrom": ordinal}]
    else:
        env = env_items({RANK_VARIABLE: rank})
        spec = spec | {"hostname": gang.hostnames[rank], "subdomain": gang.domain}
    env += env_items({HOSTS_VARIABLE: ",".join(gang.addresses)})
    if TPU in requested_accelerators(container):
        worker_id = f"$({RANK_VARIABLE})" if rank is None else rank
        env += tpu_variables(gang.name, worker_id, gang.addresses)
        spec = _with_slice_affinity(spec, gang)
    if spec.get("hostNetwork"):  # it would otherwise use the node's DNS, which knows no other rank
        spec = {"dnsPolicy": "ClusterFirstWithHostNet", **spec}
    metadata = merge(template.get("metadata", {}), {"labels": {GANG_LABEL: gang.name}})
    return {
        "metadata": metadata,
        "spec": with_main_container(spec, with_default_env(container, env)),
    }


def headless_service(labels: dict[str, str]) -> Object:
    """Returns the spec of the Service that gives the ranks their DNS names.

    It lists pods that are not ready, since ranks must find each other before any of them can be.
    """
    return {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}


def _with_slice_affinity(spec: Object, gang: GangNetwork) -> Object:
    """Keeps a gang on one TPU slice, which in GKE is one node pool.

    The hosts of two slices cannot talk over their chips' links.
    """
    same_node_pool = {
        "labelSelector": {"matchLabels": {GANG_LABEL: gang.name}},
        "topologyKey": "cloud.google.com/gke-nodepool",
    }
    terms = dig(spec, "affinity", "podAffinity", _REQUIRED_AFFINITY) or []
    if not isinstance(terms, list):
        terms = [terms]
    affinity = {"podAffinity": {_REQUIRED_AFFINITY: [*terms, same_node_pool]}}
    return merge(spec, {"affinity": affinity})
