"""Defines the snapshot of one service's objects, from which its state is read and reconciled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoscaler.fleets.kubernetes.evictions import eviction_problem
from autoscaler.fleets.kubernetes.replicas import Suspension, replica_id, revision_label
from headrace_core.kube.objects import Object, namespaced_name
from headrace_core.kube.pods import Problem, diagnose
from manifests.kinds.table import KINDS, Kind
from manifests.spec import ServiceSpec


class ObjectName(NamedTuple):
    """Names a Secret, a ConfigMap or a device claim."""

    kind: str
    namespace: str
    name: str


# What is known of such an object: its content, None if it does not exist, or why it is unread.
Reading = Object | str | None


class SupportObjects(NamedTuple):
    """Those children of a service that prefetch its weights, or check them. None is a replica."""

    deployments: Sequence[Object] = ()
    policies: Sequence[Object] = ()
    pods: Sequence[Object] = ()  # those that have ended included


_NO_OBJECTS = SupportObjects()


@dataclass(frozen=True)
class ServiceSnapshot:
    """One service and its children, as the informers had them at one moment.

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
    namesakes: tuple[Object, ...] = ()  # manifests of another kind, which wait for its name
    ended_pods: tuple[Object, ...] = ()
    prefetch: SupportObjects = _NO_OBJECTS
    listing_checks: SupportObjects = _NO_OBJECTS
    # Deleted pods on a lost node, which stay until it returns or is removed. They are no replicas.
    lost_pods: tuple[Object, ...] = ()
    closed_nodes: frozenset[str] = frozenset()  # of terminating pods; they would take no successor

    @property
    def kind(self) -> Kind:
        return KINDS[self.manifest["kind"]]

    @property
    def key(self) -> str:
        return namespaced_name(self.manifest)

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
        pods = self.pods_of(revision_object)
        if revision_object and has_gangs(revision_object):
            # The pods of a deleted gang take a moment to follow it, and say nothing of the next.
            gangs = {gang["metadata"]["name"] for gang in self.gangs}
            pods = [pod for pod in pods if replica_id(pod) in gangs]
        return diagnose(revision_object, pods)

    def eviction_of(self, revision_object: Object | None, now_s: float) -> Problem | None:
        """Returns the eviction for which a revision lacks a replica, if there is one."""
        if not revision_object or not self.ended_pods:
            return None
        ended = _of_revision(list(self.ended_pods), revision_object)
        pods = self.pods_of(revision_object)
        wanted = len(pods) if has_gangs(revision_object) else self.replica_count(revision_object)
        return eviction_problem(ended, pods, wanted, now_s)

    def pods_of(self, revision_object: Object | None) -> list[Object]:
        return _of_revision(self.pods, revision_object)

    def gangs_of(self, revision_object: Object | None) -> list[Object]:
        return _of_revision(self.gangs, revision_object)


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
