"""Holds the informers of everything that the operator watches, and indexes them by service."""

import logging
from collections.abc import Callable

from autoscaler.fleets.kubernetes.gpus.inventory import ClusterInventory
from autoscaler.fleets.kubernetes.manifest_parser import ManifestParser
from autoscaler.fleets.kubernetes.replicas import pod_url
from autoscaler.fleets.kubernetes.resources import (
    CHILD_KINDS,
    HTTP_ROUTES,
    base_resources,
    inference_services,
)
from autoscaler.fleets.kubernetes.snapshot import (
    ObjectName,
    Reading,
    ServiceSnapshot,
    SupportObjects,
    is_child,
)
from headrace_core.errors import BadInput
from headrace_core.kube.client import CONFIG_MAPS, CRDS, DEPLOYMENTS, PODS, KubeClient
from headrace_core.kube.informer import Informer, OptionalInformer
from headrace_core.kube.objects import Object, Version, dig, namespaced_name, version_of
from headrace_core.kube.pods import condition, has_ended
from manifests import names
from manifests.kinds.bases import BaseName
from manifests.kinds.table import INFERENCE_SERVICE, KINDS, LLM_INFERENCE_SERVICE
from manifests.render.crd import is_own_llm_crd
from manifests.render.settings import Settings, read_settings

log = logging.getLogger(__name__)
_SYSTEM_KEY = f"{names.SYSTEM_NAMESPACE}/"  # of our own objects, which have no service's label


class ClusterCache:
    """Owns the informers. An event only adds the `owner_key` of its service to `dirty`."""

    def __init__(self, api: KubeClient, group: str) -> None:
        self.dirty: set[str] = set()  # the fleet removes a key when it has read that service again
        mark, managed = self.dirty.add, f"{names.MANAGED_BY}=headrace"

        def mark_all(_key: str) -> None:
            self.mark_all_dirty()

        self.services: dict[str, Informer] = {}  # by kind
        for name, row in KINDS.items():
            informer = Informer if row is INFERENCE_SERVICE else OptionalInformer
            self.services[name] = informer(api, inference_services(group, row), _manifest_key, mark)
        self._llm_crd = OptionalInformer(
            api,
            CRDS,
            lambda crd: str(is_own_llm_crd(crd)),
            mark_all,
            fieldSelector=f"metadata.name={LLM_INFERENCE_SERVICE.plural}.{group}",
        )
        self.pods = Informer(api, PODS, _child_key, mark, labelSelector=managed)
        self.children: dict[str, Informer] = {}  # by kind
        for kind, resource in CHILD_KINDS.items():
            informer = OptionalInformer if kind == "StatefulSet" else Informer
            self.children[kind] = informer(api, resource, _child_key, mark, labelSelector=managed)
        self.http_routes = OptionalInformer(
            api, HTTP_ROUTES, _child_key, mark, labelSelector=managed
        )
        self.children["HTTPRoute"] = self.http_routes
        self._settings_informer = Informer(
            api,
            CONFIG_MAPS,
            namespaced_name,
            mark_all,
            names.SYSTEM_NAMESPACE,
            fieldSelector=f"metadata.name={names.SETTINGS}",
        )
        # It is found by name, since Helm overwrites the managed-by label of what it installs.
        self.gateway_deployments = Informer(
            api,
            DEPLOYMENTS,
            _child_key,
            mark,
            names.SYSTEM_NAMESPACE,
            fieldSelector=f"metadata.name={names.GATEWAY}",
        )
        self._bases = {
            kind: [OptionalInformer(api, each, namespaced_name, mark_all) for each in resources]
            for kind, resources in base_resources(group).items()
        }
        self.inventory = ClusterInventory(api, self._is_replica)
        self.informers = [
            *self.inventory.informers,
            *self.services.values(),
            self._llm_crd,
            self.pods,
            *self.children.values(),
            self._settings_informer,
            self.gateway_deployments,
            *(informer for informers in self._bases.values() for informer in informers),
        ]
        self._settings = Settings()
        self.has_valid_settings = False  # whether `settings` has ever come from the ConfigMap
        self._settings_version: Version | None = None
        self._parser = ManifestParser(self._find_base)

    @property
    def has_synced(self) -> bool:
        return all(informer.has_synced for informer in self.informers)

    @property
    def settings(self) -> Settings:
        """The installation's settings: the last valid content of their ConfigMap."""
        for config_map in self._settings_informer.of(f"{names.SYSTEM_NAMESPACE}/{names.SETTINGS}"):
            if version_of(config_map) != self._settings_version:
                self._settings_version = version_of(config_map)
                try:
                    self._settings, self.has_valid_settings = read_settings(config_map), True
                except BadInput as error:
                    log.error("%s; the settings stay as they were", error)
        return self._settings

    def gateway_deployment(self) -> Object | None:
        """Returns the gateways' Deployment if it has a managed-by label, as 0.1.0's has not."""
        for deployment in self.gateway_deployments.items():
            metadata = deployment["metadata"]
            if dig(metadata, "labels", names.MANAGED_BY) and "deletionTimestamp" not in metadata:
                return deployment
        return None

    def gateway_pods(self) -> list[Object]:
        """Returns the gateways' pods: those that are draining too, but none on a lost node."""
        return [
            pod
            for pod in self.pods.of(_SYSTEM_KEY)
            if dig(pod, "metadata", "labels", names.COMPONENT) == names.GATEWAY
            and not has_ended(pod)
            and not self.inventory.is_on_lost_node(pod)
        ]

    def gateway_urls(self) -> list[str]:
        return [url for pod in self.gateway_pods() if (url := pod_url(pod, "admin"))]

    def ready_autoscaler_urls(self) -> list[str]:
        """Returns the admin URLs of the autoscalers that are ready, the oldest first."""
        pods = [
            pod
            for pod in self.pods.of(_SYSTEM_KEY)
            if dig(pod, "metadata", "labels", names.COMPONENT) == names.AUTOSCALER
            and condition(pod, "Ready").get("status") == "True"
        ]
        pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
        return [url for pod in pods if (url := pod_url(pod, "admin"))]

    def mark_all_dirty(self) -> None:
        for informer in self.services.values():
            self.dirty.update(informer.groups)

    def snapshot(self, key: str, read: Callable[[ObjectName], Reading]) -> ServiceSnapshot | None:
        """Returns the service with this `owner_key`, or None if it is gone or being deleted.

        `read` gives the Secrets and ConfigMaps that its manifest refers to.
        """
        live = self._manifests(key)
        if not live:
            self._parser.forget(key)
            return None
        manifest, *namesakes = live

        def children(kind: str, label: str = names.SERVICE_LABEL) -> list[Object]:
            items = self.children[kind].of(key)
            return [o for o in items if is_child(o, manifest) and _owner_label(o) == label]

        def pods_with(label: str) -> list[Object]:
            return [pod for pod in self.pods.of(key) if _owner_label(pod) == label]

        def support(label: str) -> SupportObjects:
            deployments, policies = children("Deployment", label), children("NetworkPolicy", label)
            return SupportObjects(deployments, policies, pods_with(label))

        pods = pods_with(names.SERVICE_LABEL)
        terminating = [pod for pod in pods if "deletionTimestamp" in pod["metadata"]]
        lost = tuple(filter(self.inventory.is_on_lost_node, terminating))
        on_closed_nodes = filter(self.inventory.is_on_closed_node, terminating)
        headless = [
            s for s in children("Service") if names.REVISION_LABEL in s["metadata"]["labels"]
        ]
        # After a rollback, the latest revision is not the newest object.
        latest = dig(manifest, "status", "components", "predictor", "latestCreatedRevision")
        revision_objects = sorted(
            children("Deployment") + headless,
            key=lambda o: (o["metadata"]["name"] == latest, o["metadata"]["creationTimestamp"]),
        )
        parsed = self._parser.parse(key, manifest, revision_objects, read)
        return ServiceSnapshot(
            manifest=manifest,
            service=parsed.service,
            rejection=parsed.rejection,
            rejected_edit_changes_keys=parsed.rejected_edit_changes_keys,
            revision_objects=revision_objects,
            gangs=children("StatefulSet"),
            pods=[pod for pod in pods if not has_ended(pod) and pod not in lost],
            references=parsed.references,
            namesakes=tuple(namesakes),
            lost_pods=lost,
            closed_nodes=frozenset(pod["spec"]["nodeName"] for pod in on_closed_nodes),
            ended_pods=tuple(filter(has_ended, pods)),
            prefetch=support(names.PREFETCH_LABEL),
            listing_checks=support(names.LISTING_CHECK_LABEL),
        )

    def _manifests(self, key: str) -> list[Object]:
        """Returns the live manifests of a name. The first holds it, and only that one is served.

        That is the one that has children already, or else the oldest.
        """
        is_own_crd = bool(self._llm_crd.of(str(True)))  # or else its objects are KServe's
        live = [
            manifest
            for kind, informer in self.services.items()
            if kind == INFERENCE_SERVICE.name or is_own_crd
            for manifest in informer.of(key)
            if "deletionTimestamp" not in manifest["metadata"]
        ]

        def precedence(manifest: Object) -> tuple[bool, str]:
            has_children = any(is_child(s, manifest) for s in self.children["Service"].of(key))
            return not has_children, manifest["metadata"]["creationTimestamp"]

        return sorted(live, key=precedence) if len(live) > 1 else live

    def _is_replica(self, pod: Object) -> bool:
        """Returns whether a pod belongs to a service that exists."""
        is_managed = pod["metadata"]["labels"].get(names.MANAGED_BY) == "headrace"
        serves = _owner_label(pod) == names.SERVICE_LABEL
        return is_managed and serves and bool(self._manifests(_child_key(pod)))

    def _find_base(self, place: BaseName) -> Object | None:
        key = f"{place.namespace or ''}/{place.name}"
        return next((base for each in self._bases[place.kind] for base in each.of(key)), None)


def owner_key(namespace: str, name: str) -> str:
    """Returns the key by which informers index a service and its children.

    Children name their service in a label, which cannot hold a long name, so that is shortened.
    """
    return f"{namespace}/{names.shorten(name)}"


def _manifest_key(manifest: Object) -> str:
    return owner_key(manifest["metadata"]["namespace"], manifest["metadata"]["name"])


def _owner_label(item: Object) -> str:
    labels = item["metadata"].get("labels", {})
    return next((label for label in names.OWNER_LABELS if label in labels), "")


def _child_key(item: Object) -> str:
    name = item["metadata"].get("labels", {}).get(_owner_label(item), "")
    return f"{item['metadata']['namespace']}/{name}"
