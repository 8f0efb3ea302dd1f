"""A gang: pods that find each other by name, start together and fail together.

A replica that spans nodes is one, and so is a training job.
"""

from typing import NamedTuple

from headrace_core.kube.objects import Object, dig
from manifests.accelerators import TPU, accelerators
from manifests.names import GANG_LABEL
from manifests.parse.merge import merge, variables, with_main, with_variables
from manifests.render.hardware import tpu_variables

RANK_VARIABLE = "HEADRACE_RANK"
HOSTS_VARIABLE = "HEADRACE_HOSTS"
ORDINAL_LABEL = "apps.kubernetes.io/pod-index"
MIN_NODE_WAIT_S = (
    10  # for the rest of a gang: even with room, its pods are not bound in one instant
)
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class GangNetwork(NamedTuple):
    name: str
    domain: str  # its headless Service
    hostnames: tuple[str, ...]  # by rank

    @property
    def addresses(self) -> list[str]:
        return [f"{hostname}.{self.domain}" for hostname in self.hostnames]


def gang_member(template: Object, gang: GangNetwork, rank: int | None) -> Object:
    """A pod template as one of the gang. Without `rank`, it is a StatefulSet's, for all ranks."""
    spec, main = template["spec"], template["spec"]["containers"][0]
    if rank is None:
        ordinal = {"fieldRef": {"fieldPath": f"metadata.labels['{ORDINAL_LABEL}']"}}
        env: list[Object] = [{"name": RANK_VARIABLE, "valueFrom": ordinal}]
    else:
        env = variables({RANK_VARIABLE: rank})
        spec = spec | {"hostname": gang.hostnames[rank], "subdomain": gang.domain}
    env += variables({HOSTS_VARIABLE: ",".join(gang.addresses)})
    if TPU in accelerators(main):
        worker = f"$({RANK_VARIABLE})" if rank is None else rank
        env += variables(tpu_variables(gang.name, worker, gang.addresses))
        spec = _on_one_slice(spec, gang)
    if spec.get("hostNetwork"):  # which would otherwise leave it the node's DNS, without its peers
        spec = {"dnsPolicy": "ClusterFirstWithHostNet", **spec}
    metadata = merge(template.get("metadata", {}), {"labels": {GANG_LABEL: gang.name}})
    return {"metadata": metadata, "spec": with_main(spec, with_variables(main, env))}


def headless_service(labels: dict[str, str]) -> Object:
    """A Service's spec. Ranks must find each other before any of them is ready."""
    return {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}


def _on_one_slice(spec: Object, gang: GangNetwork) -> Object:
    """In GKE a slice is a node pool, and two slices' hosts cannot talk over their chips' links."""
    together = {
        "labelSelector": {"matchLabels": {GANG_LABEL: gang.name}},
        "topologyKey": "cloud.google.com/gke-nodepool",
    }
    own = dig(spec, "affinity", "podAffinity", _REQUIRED) or []
    terms = [*(own if isinstance(own, list) else [own]), together]
    return merge(spec, {"affinity": {"podAffinity": {_REQUIRED: terms}}})
