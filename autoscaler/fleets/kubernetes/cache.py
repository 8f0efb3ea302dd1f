"""Holds the informers of everything that the operator watches, and indexes them by service."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoscaler.fleets.kubernetes.gpus.inventory import ClusterInventory
from autoscaler.fleets.kubernetes.replicas import Suspension, pod_url, revision_label
from autoscaler.fleets.kubernetes.resources import CHILD_KINDS, RUNTIMES, inference_services
from headrace_core.errors import BadInput
from headrace_core.kube.client import CONFIG_MAPS, PODS, KubeClient
from headrace_core.kube.informer import Informer, OptionalInformer
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem, diagnose, has_ended
from manifests import names
from manifests.kinds.inference_service.api_key_sources import (
    keep_protected,
    may_change_api_keys,
    refuse_key_file,
)
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.kinds.inference_service.runtime import runtime_name
from manifests.parse.environment import ObjectLookup, UnresolvedReference
from manifests.render.children import RevisionRecord, spec_of
from manifests.render.settings import Settings, read_settings
from manifests.spec import KeySources, ServiceSpec

log = logging.getLogger(__name__)
_MAX_REFERENCES = 64  # each is polled
_SYSTEM_KEY = f"{names.SYSTEM_NAMESPACE}/"  # of our own objects, which have no service's label
_Version = tuple[str, str]  # an object's uid and resourceVersion


class ObjectName(NamedTuple):
    """Names a Secret or a ConfigMap."""

    kind: str
    namespace: str
    name: str


# What is known of such an object: its content, None if it does not exist, or why it is unread.
Reading = Object | str | None


@dataclass(frozen=True)
class ServiceSnapshot:
    """One InferenceService and its children, as the informers had them at one moment.

    Each revision has a *revision object*: its Deployment or, if its replicas are gangs, the
    headless Service that their StatefulSets share.
    """

    manifest: Object
    service: ServiceSpec | None  # for a rejected manifest, the last one that was accepted
    rejection: Problem | None
    rejected_edit_changes_keys: bool
    revision_objects: list[Object]  # the latest last
    gangs: list[Object]  # StatefulSets
    pods: list[Object]
    references: frozenset[ObjectName] = frozenset()  # what the parse of its manifest asked for

    @property
    def key(self) -> str:
        return _namespaced_name(self.manifest)

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def creation_order(self) -> tuple[str, str]:
        """A sort key that puts the oldest service first, the same on every autoscaler."""
        return self.manifest["metadata"]["creationTimestamp"], self.key

    @property
    def latest(self) -> Object | None:
        """The revision object of the latest revision."""
        return self.revision_objects[-1] if self.revision_objects else None

    def revision_object(self, revision: str) -> Object | None:
        return next((o for o in self.revision_objects if revision_label(o) == revision), None)

    def replica_count(self, revision_object: Object) -> int:
        """Returns the number of replicas that a revision is set to."""
        if has_gangs(revision_object):
            return len(self.gangs_of(revision_object))
        return int(revision_object["spec"]["replicas"])

    def problem_of(self, revision_object: Object | None) -> Problem | None:
        """Returns what keeps a revision's replicas from being ready, if anything does."""
        for gang in self.gangs_of(revision_object):
            suspension = Suspension.from_object(gang)
            if suspension and suspension.problem:
                return suspension.problem
        return diagnose(revision_object, self.pods_of(revision_object))

    def pods_of(self, revision_object: Object | None) -> list[Object]:
        return _of_revision(self.pods, revision_object)

    def gangs_of(self, revision_object: Object | None) -> list[Object]:
        return _of_revision(self.gangs, revision_object)


class _ParsedManifest(NamedTuple):
    service: ServiceSpec | None
    rejection: Problem | None = None
    rejected_edit_changes_keys: bool = False


class _CachedParse(NamedTuple):
    """A parsed manifest, with all that it was parsed from."""

    versions: list[_Version]  # of the manifest and its runtime
    readings: dict[ObjectName, Reading]
    result: _ParsedManifest


class ClusterCache:
    """Owns the informers. An event only adds the `owner_key` of its service to `dirty`."""

    def __init__(self, api: KubeClient, group: str) -> None:
        self.dirty: set[str] = set()  # the fleet removes a key when it has read that service again
        mark, managed = self.dirty.add, f"{names.MANAGED_BY}=headrace"

        def mark_all(_key: str) -> None:
            self.mark_all_dirty()

        self.services = Informer(api, inference_services(group), _manifest_key, mark)
        self.pods = Informer(api, PODS, _child_key, mark, labelSelector=managed)
        self.children: dict[str, Informer] = {}  # by kind
        for kind, resource in CHILD_KINDS.items():
            informer = OptionalInformer if kind == "StatefulSet" else Informer
            self.children[kind] = informer(api, resource, _child_key, mark, labelSelector=managed)
        self._settings_informer = Informer(
            api,
            CONFIG_MAPS,
            _namespaced_name,
            mark_all,
            names.SYSTEM_NAMESPACE,
            fieldSelector=f"metadata.name={names.SETTINGS}",
        )
        self._runtimes, self._cluster_runtimes = (
            OptionalInformer(api, RUNTIMES[kind], _namespaced_name, mark_all)
            for kind in ("ServingRuntime", "ClusterServingRuntime")
        )
        self.inventory = ClusterInventory(api, self._is_replica)
        self.informers = [
            *self.inventory.informers,
            self.services,
            self.pods,
            *self.children.values(),
            self._settings_informer,
            self._runtimes,
            self._cluster_runtimes,
        ]
        self._settings = Settings()
        self.has_valid_settings = False  # whether `settings` has ever come from the ConfigMap
        self._settings_version: _Version | None = None
        self._parsed: dict[str, _CachedParse] = {}  # by service

    @property
    def has_synced(self) -> bool:
        return all(informer.has_synced for informer in self.informers)

    @property
    def settings(self) -> Settings:
        """The installation's settings: the last valid content of their ConfigMap."""
        for config_map in self._settings_informer.of(f"{names.SYSTEM_NAMESPACE}/{names.SETTINGS}"):
            if _version(config_map) != self._settings_version:
                self._settings_version = _version(config_map)
                try:
                    self._settings, self.has_valid_settings = read_settings(config_map), True
                except BadInput as error:
                    log.error("%s; the settings stay as they were", error)
        return self._settings

    def gateway_deployment(self) -> Object | None:
        """Returns the gateways' Deployment, unless it is the first release's, without our label."""
        for deployment in self.children["Deployment"].of(_SYSTEM_KEY):
            metadata = deployment["metadata"]
            if metadata["name"] == names.GATEWAY and "deletionTimestamp" not in metadata:
                return deployment
        return None

    def gateway_pods(self) -> list[Object]:
        """Returns the gateways' pods, those that are draining included."""
        return [
            pod
            for pod in self.pods.of(_SYSTEM_KEY)
            if dig(pod, "metadata", "labels", names.COMPONENT) == names.GATEWAY
            and not has_ended(pod)
        ]

    def gateway_urls(self) -> list[str]:
        return [url for pod in self.gateway_pods() if (url := pod_url(pod, "admin"))]

    def mark_all_dirty(self) -> None:
        self.dirty.update(self.services.groups)

    def snapshot(self, key: str, read: Callable[[ObjectName], Reading]) -> ServiceSnapshot | None:
        """Returns the service with this `owner_key`, or None if it is gone or being deleted.

        `read` gives the Secrets and ConfigMaps that its manifest refers to.
        """
        live = [m for m in self.services.of(key) if "deletionTimestamp" not in m["metadata"]]
        if not live:
            self._parsed.pop(key, None)
            return None
        manifest = live[0]

        def children(kind: str) -> list[Object]:
            return [item for item in self.children[kind].of(key) if is_child(item, manifest)]

        headless = [
            s for s in children("Service") if names.REVISION_LABEL in s["metadata"]["labels"]
        ]
        # After a rollback, the latest revision is not the newest object.
        latest = dig(manifest, "status", "components", "predictor", "latestCreatedRevision")
        revision_objects = sorted(
            children("Deployment") + headless,
            key=lambda o: (o["metadata"]["name"] == latest, o["metadata"]["creationTimestamp"]),
        )
        _, readings, parsed = self._parse(key, manifest, revision_objects, read)
        return ServiceSnapshot(
            manifest=manifest,
            service=parsed.service,
            rejection=parsed.rejection,
            rejected_edit_changes_keys=parsed.rejected_edit_changes_keys,
            revision_objects=revision_objects,
            gangs=children("StatefulSet"),
            pods=[pod for pod in self.pods.of(key) if not has_ended(pod)],
            references=frozenset(readings),
        )

    def _is_replica(self, pod: Object) -> bool:
        """Returns whether a pod belongs to a service that exists."""
        manifests = self.services.of(_child_key(pod))
        return pod["metadata"]["labels"].get(names.MANAGED_BY) == "headrace" and any(
            "deletionTimestamp" not in manifest["metadata"] for manifest in manifests
        )

    def _parse(
        self,
        key: str,
        manifest: Object,
        revision_objects: list[Object],
        read: Callable[[ObjectName], Reading],
    ) -> _CachedParse:
        """Parses a manifest, unless nothing that it depends on has changed since the last time."""
        runtime, cached = self._runtime_of(manifest), self._parsed.get(key)
        versions = [_version(item) for item in (manifest, runtime) if item]
        if (
            cached
            and cached.versions == versions
            and all(read(name) == known for name, known in cached.readings.items())
        ):
            return cached
        readings: dict[ObjectName, Reading] = {}

        def lookup(kind: str, name: str) -> Object | None:
            object_name = ObjectName(kind, manifest["metadata"]["namespace"], name)
            if object_name not in readings and len(readings) >= _MAX_REFERENCES:
                raise UnresolvedReference(
                    f"a service may refer to {_MAX_REFERENCES} objects at most"
                )
            reading = readings[object_name] = read(object_name)
            if isinstance(reading, str):
                raise UnresolvedReference(f"the {kind} {name} {reading}")
            return reading

        records = list(filter(None, map(RevisionRecord.from_object, reversed(revision_objects))))
        # A record lags behind the last parse, and is all that a new autoscaler has.
        before = cached.result.service if cached else next(iter(records), None)
        result = _parse_manifest(
            manifest, runtime, records, lookup, before.key_sources if before else None
        )
        self._parsed[key] = _CachedParse(versions, readings, result)
        return self._parsed[key]

    def _runtime_of(self, manifest: Object) -> Object | None:
        """Returns the ServingRuntime that a manifest names, or else the ClusterServingRuntime."""
        name, namespace = runtime_name(manifest), manifest["metadata"]["namespace"]
        matches = self._runtimes.of(f"{namespace}/{name}") or self._cluster_runtimes.of(f"/{name}")
        return matches[0] if matches else None


def owner_key(namespace: str, name: str) -> str:
    """Returns the key by which informers index a service and its children.

    Children name their service in a label, which cannot hold a long name, so that is shortened.
    """
    return f"{namespace}/{names.shorten(name)}"


def is_child(item: Object, manifest: Object) -> bool:
    owners = item["metadata"].get("ownerReferences", [])
    return any(owner["uid"] == manifest["metadata"]["uid"] for owner in owners)


def has_gangs(revision_object: Object) -> bool:
    """Returns whether this is the Service of a revision of gangs, and not a Deployment."""
    return "template" not in revision_object["spec"]


def _of_revision(items: list[Object], revision_object: Object | None) -> list[Object]:
    if not revision_object:
        return []
    revision = revision_label(revision_object)
    return [item for item in items if revision_label(item) == revision]


def _parse_manifest(
    manifest: Object,
    runtime: Object | None,
    records: list[RevisionRecord],
    lookup: ObjectLookup,
    keys_before: KeySources | None,
) -> _ParsedManifest:
    """Parses a manifest. For an invalid one, it falls back to the first record that is valid."""
    try:
        service = parse_inference_service(spec_of(manifest), runtime, lookup=lookup)
        refuse_key_file(service)
        return _ParsedManifest(keep_protected(service, keys_before))
    except Exception as error:  # whatever one object holds, the others must go on
        rejection = Problem("InvalidPredictorSpec", str(error))
    for record in records:
        with suppress(Exception):
            service = replace(
                _parse_record(record, runtime, lookup), key_sources=record.key_sources
            )
            if service.key == _namespaced_name(manifest):
                changes_keys = may_change_api_keys(
                    spec_of(manifest), record.key_sources, lookup, runtime
                )
                return _ParsedManifest(service, rejection, changes_keys)
    return _ParsedManifest(None, rejection)


def _parse_record(
    record: RevisionRecord, runtime: Object | None, lookup: ObjectLookup
) -> ServiceSpec:
    """Parses a revision's manifest. Its pods exist already, so it can do without a bad runtime."""
    recorded = record.resolved_settings
    with suppress(BadInput):
        return parse_inference_service(record.manifest, runtime, lookup=lookup, recorded=recorded)
    return parse_inference_service(record.manifest, lookup=lookup, recorded=recorded)


def _version(item: Object) -> _Version:
    return item["metadata"]["uid"], item["metadata"]["resourceVersion"]


def _namespaced_name(item: Object) -> str:
    return f"{item['metadata'].get('namespace', '')}/{item['metadata']['name']}"


def _manifest_key(manifest: Object) -> str:
    return owner_key(manifest["metadata"]["namespace"], manifest["metadata"]["name"])


def _child_key(item: Object) -> str:
    name = dig(item, "metadata", "labels", names.SERVICE_LABEL) or ""
    return f"{item['metadata']['namespace']}/{name}"
