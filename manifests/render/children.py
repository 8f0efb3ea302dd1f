"""The objects that one InferenceService owns."""

import hashlib
import json
from dataclasses import asdict
from typing import NamedTuple

from headrace_core.kube.objects import Object, dig
from manifests import names
from manifests.kinds.inference_service.key_sources import without_keys
from manifests.names import predictor_name, selector, shorten
from manifests.render.gang import GangNetwork, gang_member, headless_service
from manifests.render.hardware import NO_FABRIC, find_fabric, with_fabric
from manifests.render.pod import PodContext, pod_spec
from manifests.render.settings import Settings
from manifests.spec import KeySources, ServiceSpec


class RevisionRecord(NamedTuple):
    """What a revision's object was made from, kept in an annotation on it.

    Hand edits are repaired from `template`, not from a fresh rendering, so an upgrade of Headrace
    changes no pod. `manifest` lets the revision serve on while a later edit is refused. It
    holds no API key: `key_sources` has their digests.
    """

    manifest: Object
    template: Object
    key_sources: KeySources | None = None
    pods: int = 1  # of each replica

    @classmethod
    def new(cls, manifest: Object, service: ServiceSpec, template: Object) -> "RevisionRecord":
        return cls(without_keys(spec_of(manifest)), template, service.key_sources, service.pods)

    @classmethod
    def of(cls, revision: Object) -> "RevisionRecord | None":
        try:
            stored = json.loads(dig(revision, "metadata", "annotations", names.RECORD_ANNOTATION))
            sources = None
            if keys := dig(stored, "keys"):
                secrets = tuple((name, entry) for name, entry in keys["secrets"])
                sources = KeySources(tuple(keys["digests"]), secrets)
            return cls(
                dict(stored["manifest"]),
                dict(stored["template"]),
                sources,
                int(stored.get("pods", 1)),
            )
        except (TypeError, ValueError, KeyError):
            return None

    def to_text(self) -> str:
        stored = {"version": 1, "manifest": self.manifest, "template": self.template}
        if self.key_sources:
            stored["keys"] = asdict(self.key_sources)
        if self.pods > 1:
            stored["pods"] = self.pods
        return json.dumps(stored, sort_keys=True, separators=(",", ":"))


def revision_of(service: ServiceSpec, context: PodContext) -> str:
    """Depends on the manifest and its credentials, never on the release or its settings."""
    parts = [service.revision, context.token_digest, *context.credentials]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]


def spec_of(manifest: Object) -> Object:
    """The part of an object that `interpret` reads."""
    metadata = manifest["metadata"]
    annotations = {
        name: value
        for name, value in metadata.get("annotations", {}).items()
        if not name.startswith("kubectl.kubernetes.io/")
    }
    kept = {name: metadata[name] for name in ("name", "namespace") if name in metadata}
    fields = {name: manifest[name] for name in ("apiVersion", "kind", "spec")}
    return fields | {"metadata": kept | {"annotations": annotations}}


def pod_template(manifest: Object, service: ServiceSpec, context: PodContext) -> Object:
    labels = selector(service.name) | {names.REVISION_LABEL: revision_of(service, context)}
    # Beside a real KServe, this label would bring its webhook down on our pods.
    if manifest["apiVersion"].startswith(names.KSERVE_GROUP):
        labels["serving.kserve.io/inferenceservice"] = shorten(service.name)
    annotations = {names.MAIN_ANNOTATION: names.MODEL_CONTAINER}
    spec = pod_spec(service, context)
    if service.wants_fabric and (fabric := find_fabric(context.nodes, spec)):
        spec, annotations[names.FABRIC_ANNOTATION] = with_fabric(spec, fabric), fabric.name
    metadata = {
        "labels": service.pod.get("labels", {}) | labels,
        "annotations": annotations | service.pod.get("annotations", {}),
    }
    return {"metadata": metadata, "spec": spec}


def fabric_warnings(service: ServiceSpec, template: Object) -> tuple[str, ...]:
    found = names.FABRIC_ANNOTATION in template["metadata"]["annotations"]
    return (NO_FABRIC,) if service.wants_fabric and not found else ()


def revision_name(name: str, revision: str) -> str:
    return shorten(name, f"-predictor-{revision}")


def revision_object(owner: Object, revision: str, record: RevisionRecord) -> Object:
    """A Deployment, whose count is written through /scale alone; for gangs, their Service."""
    name = owner["metadata"]["name"]
    labels = selector(name) | {names.REVISION_LABEL: revision}
    spec = {
        "selector": {"matchLabels": labels},
        "template": record.template,
        "revisionHistoryLimit": 1,
        # The template changes only by a hand edit or while no pod runs. The former must take
        # no replica away in the moment before it is undone.
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1},
        },
    }
    if record.pods == 1:
        child = _child(owner, "apps/v1", "Deployment", spec, revision_name(name, revision))
    else:
        child = _child(
            owner, "v1", "Service", headless_service(labels), revision_name(name, revision)
        )
    child["metadata"] |= {
        "labels": labels,
        "annotations": {names.RECORD_ANNOTATION: record.to_text()},
    }
    return child


def gang_name(name: str, revision: str, number: int) -> str:
    # A label of each pod holds the StatefulSet's name and a hash of ten characters.
    return shorten(name, f"-{revision}-{number}", limit=52)


def stateful_set(owner: Object, revision: str, record: RevisionRecord, name: str) -> Object:
    """One gang."""
    service = owner["metadata"]["name"]
    labels = selector(service) | {names.REVISION_LABEL: revision, names.GANG_LABEL: name}
    hostnames = tuple(f"{name}-{rank}" for rank in range(record.pods))
    gang = GangNetwork(name, revision_name(service, revision), hostnames)
    spec = {
        "replicas": record.pods,
        "serviceName": gang.domain,
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},  # gangs are replaced whole
        "selector": {"matchLabels": labels},
        "template": gang_member(record.template, gang, rank=None),
    }
    child = _child(owner, "apps/v1", "StatefulSet", spec, name)
    child["metadata"]["labels"] = labels
    return child


def shared_children(owner: Object, settings: Settings) -> list[Object]:
    """The children that all revisions share."""
    pods = {"matchLabels": selector(owner["metadata"]["name"])}
    gateway = f"{names.GATEWAY}.{names.SYSTEM_NAMESPACE}.svc.{settings.cluster_domain}"
    headrace = {
        "namespaceSelector": {
            "matchLabels": {"kubernetes.io/metadata.name": names.SYSTEM_NAMESPACE}
        },
        "podSelector": {"matchLabels": {names.PART_OF: "headrace"}},
    }
    port = {"port": names.REPLICA_PORT_NAME, "protocol": "TCP"}
    ranks = pods | {"matchExpressions": [{"key": names.GANG_LABEL, "operator": "Exists"}]}
    alias = {"type": "ExternalName", "externalName": gateway}
    budget = {"selector": pods, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    policy = {
        "podSelector": pods,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [headrace], "ports": [port]}, {"from": [{"podSelector": ranks}]}],
    }
    return [
        _child(owner, "v1", "Service", alias),
        _child(owner, "policy/v1", "PodDisruptionBudget", budget),
        _child(owner, "networking.k8s.io/v1", "NetworkPolicy", policy),
    ]


def _child(owner: Object, api_version: str, kind: str, spec: Object, name: str = "") -> Object:
    of = owner["metadata"]
    metadata = {
        "name": name or predictor_name(of["name"]),
        "namespace": of.get("namespace") or "default",
        "labels": selector(of["name"]),
    }
    if "uid" in of:
        reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
        metadata["ownerReferences"] = [reference | {"name": of["name"], "uid": of["uid"]}]
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
