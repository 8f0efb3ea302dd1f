"""Every write that the operator makes. Each is skipped when it would change nothing."""

import hashlib
import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from autoscaler.fleets.kubernetes.cache import ClusterCache, is_child, owner_key
from headrace_core.errors import HeadraceError
from headrace_core.kube.client import DEPLOYMENTS, EVENTS, PODS, KubeClient, KubeError
from headrace_core.kube.leader_election import LeaderElection
from headrace_core.kube.objects import Object, dig
from manifests.names import AUTOSCALER

_COST = "controller.kubernetes.io/pod-deletion-cost"
_DIGEST = "headrace.dev/applied"  # of what was applied, by which a new leader knows it again


class NameTaken(HeadraceError):
    pass


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Writer:
    """One for each service."""

    def __init__(self, api: KubeClient, view: ClusterCache, election: LeaderElection) -> None:
        self._any_api, self._view, self._election = api, view, election
        # What we last applied to each child, and what the API server made of it. It fills in
        # defaults, so only the second can tell a hand edit from no change.
        self._applied: dict[str, tuple[Object, list[Any]]] = {}

    @property
    def _api(self) -> KubeClient:
        if not self._election.leading:
            raise KubeError(0, "this autoscaler is no longer the leader")
        return self._any_api

    async def ensure(self, child: Object, owner: Object) -> Object:
        mirror = self._view.children[child["kind"]]
        name, path = child["metadata"]["name"], mirror.kind.path_of(child)
        siblings = mirror.of(owner_key(child["metadata"]["namespace"], owner["metadata"]["name"]))
        live = next((item for item in siblings if item["metadata"]["name"] == name), None)
        if live and self._applied.get(path) == (child, _substance(live, child)):
            return live
        live = await self._api.get(path)
        orphan = live and _is_orphan(live, child)
        if live and not orphan and not is_child(live, owner):
            raise NameTaken(f"the {child['kind']} {name} exists and belongs to something else")
        # Apply only sets our own fields, so what a hand added is removed by replacing the spec.
        edited = live and _edited_by_hand(live)
        if live and edited:
            extra = live["spec"].keys() - child["spec"].keys() - {"replicas"}
            changes = [{"op": "remove", "path": f"/spec/{field}"} for field in extra]
            changes += [
                {"op": "add", "path": f"/spec/{k}", "value": v} for k, v in child["spec"].items()
            ]
            await self._api.patch(path, changes)
        stamped = _stamped(child)
        if not live or edited or not _holds(live, stamped):
            live = await self._api.apply(path, stamped)
        mirror.remember(live)
        self._applied[path] = child, _substance(live, child)
        return live

    async def scale(self, deployment: Object, count: int) -> None:
        if deployment["spec"]["replicas"] != count:
            path = DEPLOYMENTS.path_of(deployment)
            await self._api.patch(f"{path}/scale", {"spec": {"replicas": count}})
            self._view.children["Deployment"].remember(await self._api.request("GET", path))

    async def set_deletion_cost(self, pod: Object, cost: int) -> None:
        if (dig(pod, "metadata", "annotations", _COST) or "0") != str(cost):
            with suppress(KubeError):  # it is only a hint, and the pod may be gone
                await self._api.patch(
                    PODS.path_of(pod), {"metadata": {"annotations": {_COST: str(cost)}}}
                )

    async def delete(self, kind: str, child: Object) -> None:
        mirror = self._view.children[kind]
        await self._api.delete(path := mirror.kind.path_of(child))
        mirror.forget(child)
        self._applied.pop(path, None)

    async def set_status(self, manifest: Object, status: Object) -> None:
        if manifest.get("status") != status:
            path = f"{self._view.services.kind.path_of(manifest)}/status"
            change = [
                {"op": "test", "path": "/metadata/uid", "value": manifest["metadata"]["uid"]},
                {"op": "add", "path": "/status", "value": status},
            ]
            self._view.services.remember(await self._api.patch(path, change))

    async def record_event(self, manifest: Object, kind: str, reason: str, message: str) -> None:
        metadata = manifest["metadata"]
        subject = {field: metadata[field] for field in ("name", "namespace", "uid")}
        event = {
            "metadata": {"generateName": f"{metadata['name'][:200]}."},
            "involvedObject": subject
            | {field: manifest[field] for field in ("apiVersion", "kind")},
            "type": kind,
            "reason": reason,
            "message": message[:1000],
            "source": {"component": AUTOSCALER},
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
            "count": 1,
        }
        with suppress(KubeError):  # the status and the log say the same
            await self._api.request("POST", EVENTS.path(metadata["namespace"]), event)


def _substance(live: Object, child: Object) -> list[Any]:
    metadata = live["metadata"]
    ours = [
        dig(metadata, field, name)
        for field in ("labels", "annotations")
        for name in child["metadata"].get(field, {})
    ]
    spec = {
        name: value
        for name, value in live["spec"].items()
        if name != "replicas" or name in child["spec"]
    }
    return [spec, ours, metadata.get("ownerReferences")]


def _stamped(child: Object) -> Object:
    """Without the digest, a field that is no longer wanted could not be told from a default."""
    digest = hashlib.sha256(json.dumps(child, sort_keys=True).encode()).hexdigest()[:16]
    annotations = child["metadata"].get("annotations", {}) | {_DIGEST: digest}
    return child | {"metadata": child["metadata"] | {"annotations": annotations}}


def _holds(live: Any, wanted: Any) -> bool:
    """The API server adds defaults, and leaves out what is empty."""
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(_holds(live.get(name), value) for name, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(_holds, live, wanted))
    return bool(live == wanted) or (live is None and wanted in ("", [], ()))


def _is_orphan(live: Object, child: Object) -> bool:
    """Ours by its labels, and nobody's by its owners: restored from a backup, or edited."""
    labels = live["metadata"].get("labels", {})
    unowned = not live["metadata"].get("ownerReferences")
    return unowned and bool(child["metadata"]["labels"].items() <= labels.items())


def _edited_by_hand(live: Object) -> bool:
    return any(
        (entry["manager"], entry["operation"]) != ("headrace", "Apply")
        and entry.get("fieldsV1", {}).get("f:spec", {}).keys() - {"f:replicas"}
        for entry in live["metadata"].get("managedFields", [])
    )
