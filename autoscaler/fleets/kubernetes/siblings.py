"""Knows which pods are siblings, and so may read each other's weights and compile caches.

Siblings are in one namespace, name the same sources, and have the same ServiceAccount, variables
and mounted Secrets. So no pod gets from a sibling what the store would not have given it.
"""

import hashlib
import hmac
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autoscaler.fleets.kubernetes.replicas import pod_url, replica_container
from autoscaler.probe import Probe
from autoscaler.routes import replica_token
from headrace_core.kube.objects import Object
from manifests.names import SIBLING_PORT
from manifests.render.gang import HOSTS_VARIABLE, RANK_VARIABLE
from serve.protocol import DIGEST_VARIABLE, MAX_SIBLINGS, ReplicaStatus, Siblings

# No store reads these. Any other variable might be a credential, or name another server.
_UNRELATED_VARIABLES = (
    *(DIGEST_VARIABLE, HOSTS_VARIABLE, RANK_VARIABLE),
    *("CUDA_", "FI_", "NCCL_", "NVIDIA_", "OMP_", "PYTORCH_", "TORCH", "TPU_", "UCX_", "VLLM_"),
)
_CREDENTIAL_VOLUMES = ("secret", "csi", "projected")
_STARTING_PHASES = ("pending", "pulling", "loading")


class _Member(NamedTuple):
    created: str
    uid: str
    url: str  # of its port for siblings
    group: str
    probe: Probe


def sibling_group(pod: Object) -> str:
    """Returns a hash that is the same for exactly the pods that are siblings."""
    spec, container = pod["spec"], replica_container(pod)
    args = container.get("args", [])
    options = args[: args.index("--") + 2] if "--" in args else args  # the last is the model
    mounted = {mount["name"] for mount in container.get("volumeMounts", [])}
    volumes = [
        volume
        for volume in spec.get("volumes", [])
        if volume["name"] in mounted and not volume["name"].startswith("kube-api-access-")
        if volume["name"] == "headrace-models" or volume.keys() & _CREDENTIAL_VOLUMES
    ]
    parts = [
        pod["metadata"]["namespace"],
        [option for option in options if option.startswith("--mount=")] + options[-1:],
        spec.get("serviceAccountName"),
        [v for v in container.get("env", []) if not v["name"].startswith(_UNRELATED_VARIABLES)],
        container.get("envFrom", []),
        volumes,
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class SiblingDirectory:
    """Holds the pods of every service by their group. Every autoscaler gives the same answers."""

    def __init__(self, install_token: str) -> None:
        self._token = install_token
        self._services: dict[str, dict[str, _Member]] = {}  # by service key, then by the pod's uid
        self._groups: dict[str, set[str]] = {}  # the services that have a pod in each

    def update(self, service_key: str, pods: Iterable[Object], probes: Mapping[str, Probe]) -> None:
        """Replaces a service's pods by those that are probed. `probes` go by uid."""
        before = self._services.pop(service_key, {})
        for group in {member.group for member in before.values()}:
            self._groups[group].remove(service_key)
            if not self._groups[group]:
                del self._groups[group]
        for pod in pods:
            if (uid := pod["metadata"]["uid"]) in probes:
                group = before[uid].group if uid in before else sibling_group(pod)
                url = f"{pod_url(pod).rpartition(':')[0]}:{SIBLING_PORT}"
                member = _Member(pod["metadata"]["creationTimestamp"], uid, url, group, probes[uid])
                self._services.setdefault(service_key, {})[uid] = member
                self._groups.setdefault(group, set()).add(service_key)

    def introduce(self, service_key: str, uid: str, status: ReplicaStatus) -> tuple[str, Siblings]:
        """Returns a pod's token and its siblings: the oldest, and none once it has started."""
        member, token = self._services[service_key][uid], replica_token(self._token, service_key)
        # A service's key has a slash, and this text has none, so it is no service's token.
        key = hmac.new(self._token.encode(), f"siblings {member.group}".encode(), "sha256")
        if status.phase not in _STARTING_PHASES:
            return token, Siblings(key=key.hexdigest())
        members = [
            other
            for other_key in self._groups[member.group]
            for other in self._services[other_key].values()
            if other.group == member.group and _shares(other)
        ]
        listed = sorted(members, key=lambda other: (other.created, other.uid))[:MAX_SIBLINGS]
        urls = tuple(other.url for other in listed if other is not member)
        return token, Siblings(key=key.hexdigest(), urls=urls, is_listed=len(urls) < len(listed))


def _shares(member: _Member) -> bool:
    """Returns whether a pod may share. One that has not answered yet is soon to."""
    reported = member.probe.reported
    return not reported or reported.siblings_version is not None
