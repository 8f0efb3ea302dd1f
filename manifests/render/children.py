"""Renders the Kubernetes objects that one service owns.

Each revision has one object that stands for it: a Deployment, or for gangs a headless Service, with
a StatefulSet for each replica. All revisions share a Service, a PodDisruptionBudget and a
NetworkPolicy.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from types import MappingProxyType
from typing import NamedTuple

from headrace_core.kube.objects import Object, dig
from headrace_core.kube.scheduling import UNREACHABLE_TAINT
from manifests import names
from manifests.kinds.table import KINDS
from manifests.names import selector, service_name, shorten
from manifests.render.gang import GangNetwork, gang_pod_template, headless_service
from manifests.render.hardware import NO_FABRIC_WARNING, find_fabric, with_fabric
from manifests.render.http_route import GATEWAY_API, http_route_spec
from manifests.render.listing_check import listing_check_deployment_spec, wants_listing_check
from manifests.render.pod import PodContext, pod_spec
from manifests.render.prefetch import (
    node_suffix,
    prefetch_deployment_spec,
    prefetch_selector,
    with_prefetch_affinity,
)
from manifests.render.settings import Settings
from manifests.spec import KeySources, ServiceSpec

# A label of each pod holds its StatefulSet's name, a dash and a hash of ten characters.
_MAX_STATEFUL_SET_NAME_LENGTH = 52
# Kubernetes' own default is 300 s, during which a lone replica's callers would all time out.
_LOST_NODE_TOLERATION = {
    "key": UNREACHABLE_TAINT,
    "operator": "Exists",
    "effect": "NoExecute",
    "tolerationSeconds": 20,
}
_FROM_HEADRACE = {
    "from": [
        {
            "namespaceSelector": {
                "matchLabels": {"kubernetes.io/metadata.name": names.SYSTEM_NAMESPACE}
            },
            "podSelector": {"matchLabels": {names.PART_OF: "headrace"}},
        }
    ],
    "ports": [{"port": names.REPLICA_PORT_NAME, "protocol": "TCP"}],
}
# Siblings may be of another service in the namespace. Their key decides who is one.
_FROM_SIBLINGS = {
    "from": [{"podSelector": {"matchLabels": {names.MANAGED_BY: "headrace"}}}],
    "ports": [{"port": names.SIBLING_PORT, "protocol": "TCP"}],
}


class RevisionRecord(NamedTuple):
    """What a revision was made from. It is stored in an annotation of the revision's object.

    Hand edits are repaired from `template`, not from a fresh rendering, so an upgrade of Headrace
    changes no pod. `manifest` lets the revision keep serving while a later edit is refused. It
    holds no API key: `key_sources` has their digests.
    """

    manifest: Object
    template: Object
    key_sources: KeySources | None = None
    pods: int = 1  # of each replica
    resolved_settings: Mapping[str, str] = MappingProxyType({})  # as in `ServiceSpec`

    @classmethod
    def new(cls, manifest: Object, service: ServiceSpec, template: Object) -> "RevisionRecord":
        return cls(
            manifest=KINDS[service.kind].to_record(spec_of(manifest), service),
            template=template,
            key_sources=service.key_sources,
            pods=service.pods,
            resolved_settings=service.resolved_settings,
        )

    @classmethod
    def from_object(cls, revision: Object) -> "RevisionRecord | None":
        """Reads the record on a revision's object. Returns None if it is missing or damaged."""
        try:
            stored = json.loads(dig(revision, "metadata", "annotations", names.RECORD_ANNOTATION))
            key_sources = None
            if keys := dig(stored, "keys"):
                secrets = tuple((name, entry) for name, entry in keys["secrets"])
                key_sources = KeySources(
                    digests=tuple(keys["digests"]),
                    secrets=secrets,
                    env_from=tuple(keys.get("env_from", ())),
                )
            return cls(
                manifest=dict(stored["manifest"]),
                template=dict(stored["template"]),
                key_sources=key_sources,
                pods=int(stored.get("pods", 1)),
                resolved_settings=dict(stored.get("resolved", {})),
            )
        except (TypeError, ValueError, KeyError):
            return None

    def to_text(self) -> str:
        """Returns the value of the annotation, which is a stored format."""
        stored = {"version": 1, "manifest": self.manifest, "template": self.template}
        if self.key_sources:
            keys = stored["keys"] = asdict(self.key_sources)
            if not keys["env_from"]:
                del keys["env_from"]
        if self.resolved_settings:
            stored["resolved"] = self.resolved_settings
        if self.pods > 1:
            stored["pods"] = self.pods
        return json.dumps(stored, sort_keys=True, separators=(",", ":"))


def revision_of(service: ServiceSpec, context: PodContext) -> str:
    """Returns the hash that names a revision in a cluster.

    It depends on the manifest, the token and the storage credentials. It must never depend on the
    release or its settings, or an upgrade would replace every replica.
    """
    credentials = context.credentials
    parts = [service.revision, context.token_digest, credentials.env, credentials.ca_config_map]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]


def revision_name(name: str, revision: str, kind: str = names.INFERENCE_KIND) -> str:
    """Returns the name of the object that stands for a revision of the service `name`."""
    role = "kserve" if kind == names.LLM_KIND else "predictor"
    return shorten(name, f"-{role}-{revision}")


def gang_name(name: str, revision: str, number: int) -> str:
    """Returns the name of the StatefulSet of one replica of the service `name`."""
    return shorten(name, f"-{revision}-{number}", limit=_MAX_STATEFUL_SET_NAME_LENGTH)


def spec_of(manifest: Object) -> Object:
    """Returns the part of a manifest that decides what runs, without status and bookkeeping."""
    metadata = manifest["metadata"]
    annotations = {
        name: value
        for name, value in metadata.get("annotations", {}).items()
        if not name.startswith("kubectl.kubernetes.io/")
    }
    identity = {name: metadata[name] for name in ("name", "namespace") if name in metadata}
    fields = {name: manifest[name] for name in ("apiVersion", "kind", "spec")}
    return fields | {"metadata": identity | {"annotations": annotations}}


def pod_template(manifest: Object, service: ServiceSpec, context: PodContext) -> Object:
    """Returns the pod template of a new revision, with its labels and the cluster's fabric."""
    labels = _revision_labels(service.name, revision_of(service, context))
    # In Headrace's own group a real KServe may be installed, whose webhook acts on this label.
    is_own_group = manifest["apiVersion"].startswith(names.OWN_GROUP)
    if service.kind == names.INFERENCE_KIND and not is_own_group:
        labels[names.KSERVE_SERVICE_LABEL] = shorten(service.name)
    annotations = {names.DEFAULT_CONTAINER_ANNOTATION: names.MODEL_CONTAINER}
    if service.claimed_gpus:  # the pool counts by it
        annotations[names.CLAIMED_GPUS_ANNOTATION] = str(service.claimed_gpus)
    spec = _with_lost_node_toleration(pod_spec(service, context))
    if service.prefetch_nodes:
        spec = with_prefetch_affinity(spec, service.name)
    fabric = find_fabric(context.nodes, spec) if service.wants_fabric else None
    if fabric:
        spec = with_fabric(spec, fabric)
        annotations[names.FABRIC_ANNOTATION] = fabric.name
    metadata = {
        "labels": service.pod.get("labels", {}) | labels,
        "annotations": annotations | service.pod.get("annotations", {}),
    }
    return {"metadata": metadata, "spec": spec}


def fabric_warnings(service: ServiceSpec, template: Object) -> tuple[str, ...]:
    """Returns a warning if the service asked for a fabric and its pod template got none."""
    has_fabric = names.FABRIC_ANNOTATION in template["metadata"]["annotations"]
    return (NO_FABRIC_WARNING,) if service.wants_fabric and not has_fabric else ()


def revision_object(owner: Object, revision: str, record: RevisionRecord) -> Object:
    """Returns the object that carries a revision's record: its Deployment, or its gangs' Service.

    The Deployment has no `replicas`, which is written through /scale alone.
    """
    owner_name = owner["metadata"]["name"]
    name = revision_name(owner_name, revision, owner["kind"])
    labels = _revision_labels(owner_name, revision)
    if record.pods == 1:
        spec = {
            "selector": {"matchLabels": labels},
            "template": record.template,
            "revisionHistoryLimit": 1,
            # The template changes only while no pod runs, or by a hand edit. Such an edit must
            # take no replica away in the moment before it is undone.
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1},
            },
        }
        child = _child(owner, "apps/v1", "Deployment", spec, name)
    else:
        child = _child(owner, "v1", "Service", headless_service(labels), name)
    child["metadata"] |= {
        "labels": labels,
        "annotations": {names.RECORD_ANNOTATION: record.to_text()},
    }
    return child


def stateful_set(owner: Object, revision: str, record: RevisionRecord, name: str) -> Object:
    """Returns the StatefulSet of one gang, with a pod for each rank."""
    owner_name = owner["metadata"]["name"]
    labels = _revision_labels(owner_name, revision) | {names.GANG_LABEL: name}
    hostnames = tuple(f"{name}-{rank}" for rank in range(record.pods))
    domain = revision_name(owner_name, revision, owner["kind"])
    gang = GangNetwork(name=name, domain=domain, hostnames=hostnames)
    spec = {
        "replicas": record.pods,
        "serviceName": gang.domain,
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},  # a gang is replaced at once, never pod by pod
        "selector": {"matchLabels": labels},
        "template": gang_pod_template(record.template, gang, rank=None),
    }
    child = _child(owner, "apps/v1", "StatefulSet", spec, name)
    child["metadata"]["labels"] = labels
    return child


def shared_children(owner: Object, settings: Settings) -> list[Object]:
    """Returns the Service, the PodDisruptionBudget and the NetworkPolicy of all revisions.

    The Service is an alias of the gateway. The policy lets only Headrace's own pods reach a
    replica's port, lets the ranks of gangs reach each other, and admits siblings.
    """
    gateway_host = f"{names.GATEWAY}.{names.SYSTEM_NAMESPACE}.svc.{settings.cluster_domain}"
    alias = {"type": "ExternalName", "externalName": gateway_host}
    pods = {"matchLabels": selector(owner["metadata"]["name"])}
    budget = {"selector": pods, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    gang_pods = pods | {"matchExpressions": [{"key": names.GANG_LABEL, "operator": "Exists"}]}
    policy = {
        "podSelector": pods,
        "policyTypes": ["Ingress"],
        "ingress": [
            _FROM_HEADRACE,
            {"from": [{"podSelector": gang_pods}]},
            _FROM_SIBLINGS,
        ],
    }
    name = service_name(owner["kind"], owner["metadata"]["name"])
    return [
        _child(owner, "v1", "Service", alias, name),
        _child(owner, "policy/v1", "PodDisruptionBudget", budget, name),
        _child(owner, "networking.k8s.io/v1", "NetworkPolicy", policy, name),
    ]


def prefetch_children(owner: Object, template: Object, nodes: Sequence[str]) -> list[Object]:
    """Returns a NetworkPolicy for a service's prefetch pods, and a Deployment for each node."""
    owner_name = owner["metadata"]["name"]
    pods = {"matchLabels": prefetch_selector(owner_name)}
    policy = {
        "podSelector": pods,
        "policyTypes": ["Ingress"],
        "ingress": [_FROM_HEADRACE, _FROM_SIBLINGS],
    }
    name = shorten(owner_name, "-prefetch")
    children = [_child(owner, "networking.k8s.io/v1", "NetworkPolicy", policy, name)]
    # A prefetch pod can run on no other node, so deleting it sooner could only lose its weights.
    tolerations = [t for t in template["spec"]["tolerations"] if t != _LOST_NODE_TOLERATION]
    template = template | {"spec": template["spec"] | {"tolerations": tolerations}}
    for node in nodes:
        spec = prefetch_deployment_spec(owner_name, template, node)
        name = shorten(owner_name, f"-prefetch-{node_suffix(node)}")
        children.append(_child(owner, "apps/v1", "Deployment", spec, name))
    for child in children:
        child["metadata"]["labels"] = child["spec"].get("selector", pods)["matchLabels"]
    return children


def listing_check(owner: Object, service: ServiceSpec, context: PodContext) -> Object | None:
    """Returns the Deployment that checks a new revision's model, if it needs one."""
    revision, template = revision_of(service, context), pod_template(owner, service, context)
    if not wants_listing_check(service, template):
        return None
    spec = listing_check_deployment_spec(service, revision, template, context.settings)
    name = shorten(service.name, f"-check-{revision}")
    child = _child(owner, "apps/v1", "Deployment", spec, name)
    child["metadata"]["labels"] = spec["selector"]["matchLabels"]
    return child


def http_route(owner: Object, service: ServiceSpec) -> Object | None:
    """Returns the HTTPRoute of a service that asks for one."""
    spec, name = http_route_spec(service), names.kserve_child_name(service.name, "-kserve-route")
    return _child(owner, f"{GATEWAY_API}/v1", "HTTPRoute", spec, name) if spec else None


def _with_lost_node_toleration(spec: Object) -> Object:
    """Has Kubernetes replace a pod on a lost node soon, unless the manifest tolerates that."""
    tolerations = spec.get("tolerations", [])
    evicting = [item for item in tolerations if item.get("effect") in ("NoExecute", None, "")]
    if any(item.get("key") in (UNREACHABLE_TAINT, None, "") for item in evicting):
        return spec
    return spec | {"tolerations": [*tolerations, _LOST_NODE_TOLERATION]}


def _revision_labels(name: str, revision: str) -> dict[str, str]:
    return selector(name) | {names.REVISION_LABEL: revision}


def _child(owner: Object, api_version: str, kind: str, spec: Object, name: str) -> Object:
    """Returns an object in the owner's namespace, with an owner reference if that has a uid."""
    owner_metadata = owner["metadata"]
    metadata = {
        "name": name,
        "namespace": owner_metadata.get("namespace") or "default",
        "labels": selector(owner_metadata["name"]),
    }
    if "uid" in owner_metadata:
        metadata["ownerReferences"] = [
            {
                "apiVersion": owner["apiVersion"],
                "kind": owner["kind"],
                "controller": True,
                "name": owner_metadata["name"],
                "uid": owner_metadata["uid"],
            }
        ]
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
