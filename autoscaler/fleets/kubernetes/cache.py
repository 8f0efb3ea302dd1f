"""Everything that the autoscaler knows of the cluster, by service."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoscaler.fleets.kubernetes.gangs import Suspension
from autoscaler.fleets.kubernetes.replicas import (
    pod_url,
    revision_label,
)
from autoscaler.fleets.kubernetes.resources import CHILD_KINDS, RUNTIMES, inference_services
from headrace_core.errors import BadInput
from headrace_core.kube import pods as pod_facts
from headrace_core.kube.client import CONFIG_MAPS, PODS, KubeClient
from headrace_core.kube.informer import Informer, OptionalInformer
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import Problem
from manifests import names
from manifests.kinds.inference_service.interpret import parse_service
from manifests.kinds.inference_service.key_sources import (
    KEY_MENTION,
    asks_for_other_keys,
    refuse_key_file,
)
from manifests.kinds.inference_service.runtime import runtime_name
from manifests.names import shorten
from manifests.render.children import RevisionRecord, spec_of
from manifests.render.settings import Settings, read_settings
from manifests.spec import ServiceSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServiceSnapshot:
    """One InferenceService."""

    manifest: Object
    service: ServiceSpec | None  # for a refused manifest, the last one that was accepted
    refusal: Problem | None
    asks_for_other_keys: bool  # the refused manifest does
    revisions: list[Object]  # Deployments, or for gangs their Services; the latest last
    gangs: list[Object]  # StatefulSets
    pods: list[Object]

    @property
    def key(self) -> str:
        return "{namespace}/{name}".format_map(self.manifest["metadata"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def birth(self) -> tuple[str, str]:
        """Sorts the oldest first, and alike on every autoscaler."""
        return self.manifest["metadata"]["creationTimestamp"], self.key

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def latest(self) -> Object | None:
        return next(reversed(self.revisions), None)

    def holder(self, revision: str) -> Object | None:
        return next((h for h in self.revisions if revision_label(h) == revision), None)

    def count(self, holder: Object) -> int:
        """The replicas that it is set to."""
        return (
            len(self.gangs_of(holder)) if holds_gangs(holder) else int(holder["spec"]["replicas"])
        )

    def problem_of(self, holder: Object | None) -> Problem | None:
        rests = filter(None, map(Suspension.of, self.gangs_of(holder)))
        resting = next((rest.problem for rest in rests if rest.problem), None)
        return resting or pod_facts.diagnose(holder, self.pods_of(holder))

    def pods_of(self, holder: Object | None) -> list[Object]:
        return _of_revision(self.pods, holder)

    def gangs_of(self, holder: Object | None) -> list[Object]:
        return _of_revision(self.gangs, holder)


def holds_gangs(holder: Object) -> bool:
    return "template" not in holder["spec"]


def _of_revision(items: list[Object], holder: Object | None) -> list[Object]:
    wanted = holder and revision_label(holder)
    return [item for item in items if revision_label(item) == wanted]


class _Read(NamedTuple):
    manifest: Object
    runtime: Object | None
    meaning: tuple[ServiceSpec | None, Problem | None, bool]


class ClusterCache:
    def __init__(self, api: KubeClient, group: str) -> None:
        ours = {"labelSelector": f"{names.MANAGED_BY}=headrace"}
        self.touched: set[str] = set()  # the owners to look at again; whoever does so empties it
        touch, touch_all = self.touched.add, lambda _: self.touch_all()
        self.services = Informer(api, inference_services(group), _own_name, touch)
        self.pods = Informer(api, PODS, _labelled_owner, touch, None, **ours)
        self.children = {
            name: (OptionalInformer if name == "StatefulSet" else Informer)(
                api, kind, _labelled_owner, touch, None, **ours
            )
            for name, kind in CHILD_KINDS.items()
        }
        named = {"fieldSelector": f"metadata.name={names.SETTINGS}"}
        self._settings_map = Informer(
            api,
            CONFIG_MAPS,
            lambda _: "",
            touch_all,
            names.SYSTEM_NAMESPACE,
            **named,
        )
        self.mirrors = [self.services, self.pods, self._settings_map, *self.children.values()]
        self._runtimes = [
            OptionalInformer(api, kind, _full_name, touch_all) for kind in RUNTIMES.values()
        ]
        self.mirrors += self._runtimes
        self._settings: tuple[list[Object], Settings] = [], Settings()
        self._read: dict[str, _Read] = {}

    @property
    def settings(self) -> Settings:
        found, settings = self._settings_map.of(""), self._settings[1]
        if found and found != self._settings[0]:
            try:
                settings = read_settings(found[0])
            except BadInput as error:
                log.error("%s; the settings stay as they were", error)
            self._settings = found, settings
        return settings

    def gateway_urls(self) -> list[str]:
        system = self.pods.of(f"{names.SYSTEM_NAMESPACE}/")
        gateways = (
            p for p in system if dig(p, "metadata", "labels", names.COMPONENT) == names.GATEWAY
        )
        return [url for pod in gateways if (url := pod_url(pod, "admin"))]

    def touch_all(self) -> None:
        self.touched.update(self.services.groups)

    def entry(self, owner: str) -> ServiceSnapshot | None:
        live = [m for m in self.services.of(owner) if "deletionTimestamp" not in m["metadata"]]
        if not live:
            self._read.pop(owner, None)
            return None
        manifest = live[0]
        latest = dig(manifest, "status", "components", "predictor", "latestCreatedRevision")
        deployments, services, gangs = (
            [item for item in self.children[kind].of(owner) if is_child(item, manifest)]
            for kind in ("Deployment", "Service", "StatefulSet")
        )
        revisions = sorted(
            deployments + [s for s in services if names.REVISION_LABEL in s["metadata"]["labels"]],
            key=lambda h: (h["metadata"]["name"] == latest, h["metadata"]["creationTimestamp"]),
        )
        runtime, read = self._runtime(manifest), self._read.get(owner)
        if not read or read.manifest is not manifest or read.runtime is not runtime:
            meaning = _interpret(manifest, runtime, revisions)
            read = self._read[owner] = _Read(manifest, runtime, meaning)
        pods = [pod for pod in self.pods.of(owner) if not pod_facts.has_ended(pod)]
        return ServiceSnapshot(manifest, *read.meaning, revisions, gangs, pods)

    def _runtime(self, manifest: Object) -> Object | None:
        own, shared = self._runtimes
        name, namespace = runtime_name(manifest), manifest["metadata"]["namespace"]
        return next(iter(own.of(f"{namespace}/{name}") or shared.of(f"/{name}")), None)


def owner_key(namespace: str, name: str) -> str:
    """How mirrors group objects. A label cannot hold every name, so it may be shortened."""
    return f"{namespace}/{shorten(name)}"


def is_child(item: Object, manifest: Object) -> bool:
    owners = item["metadata"].get("ownerReferences", [])
    return any(owner["uid"] == manifest["metadata"]["uid"] for owner in owners)


def _interpret(
    manifest: Object, runtime: Object | None, revisions: list[Object]
) -> tuple[ServiceSpec | None, Problem | None, bool]:
    try:
        service = parse_service(spec_of(manifest), runtime)
        refuse_key_file(service)
        return service, None, False
    except Exception as error:  # whatever one object holds, the others must go on
        refusal = Problem("InvalidPredictorSpec", str(error))
    for record in filter(None, map(RevisionRecord.of, reversed(revisions))):
        with suppress(Exception):
            service = replace(_last_good(record, runtime), key_sources=record.key_sources)
            if service.key == "{namespace}/{name}".format_map(manifest["metadata"]):
                # A runtime is refused for holding a key, and its owner may rely on that key.
                exposed = not record.key_sources and KEY_MENTION.search(repr(dig(runtime, "spec")))
                asks = asks_for_other_keys(spec_of(manifest), record.key_sources)
                return service, refusal, asks or bool(exposed)
    return None, refusal, False


def _last_good(record: RevisionRecord, runtime: Object | None) -> ServiceSpec:
    """Its pods exist already, so it can do without a runtime that is the fault."""
    with suppress(BadInput):
        return parse_service(record.manifest, runtime)
    return parse_service(record.manifest)


def _full_name(item: Object) -> str:
    return f"{item['metadata'].get('namespace', '')}/{item['metadata']['name']}"


def _own_name(manifest: Object) -> str:
    return owner_key(manifest["metadata"]["namespace"], manifest["metadata"]["name"])


def _labelled_owner(item: Object) -> str:
    name = dig(item, "metadata", "labels", names.SERVICE_LABEL) or ""
    return f"{item['metadata']['namespace']}/{name}"
