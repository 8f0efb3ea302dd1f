"""Installs and removes Headrace, and applies manifests, with the user's own credentials."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from autoscaler.fleets.kubernetes.resources import CHILD_KINDS, inference_services
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.kube import pods
from headrace_core.kube.apply import apply_all, object_path
from headrace_core.kube.client import (
    CONFIG_MAPS,
    DEPLOYMENTS,
    PODS,
    SECRETS,
    KubeClient,
    Resource,
    ignore_status,
)
from headrace_core.kube.objects import Object, dig
from manifests import names
from manifests.names import KSERVE_GROUP, OWN_GROUP, SYSTEM_NAMESPACE, Group
from manifests.render.installation import controller_objects, installation, is_ours
from manifests.render.settings import Settings, read_settings

_CRDS = Resource("apiextensions.k8s.io/v1", "customresourcedefinitions")
_POLL_S = 0.5


class InstalledState(NamedTuple):
    """What a cluster already has."""

    group: Group | None = None  # of our CRD
    taken: tuple[Group, ...] = ()  # groups whose CRD is somebody else's
    settings: Settings = Settings()
    job_controller: bool = False

    def choose_group(self, asked: Group | None) -> Group:
        group = asked or self.group or (OWN_GROUP if KSERVE_GROUP in self.taken else KSERVE_GROUP)
        if group in self.taken:
            raise BadInput(
                f"the CRD inferenceservices.{group} is not Headrace's, and is left alone; "
                f"use --group={OWN_GROUP}"
            )
        if self.group not in (None, group):
            raise BadInput(f"Headrace serves {self.group} here; uninstall it to change the group")
        return group


async def read_installed_state(api: KubeClient) -> InstalledState:
    groups = (KSERVE_GROUP, OWN_GROUP)
    crds = {
        g: crd for g in groups if (crd := await api.get(_CRDS.path(None, f"inferenceservices.{g}")))
    }
    stored = await api.get(CONFIG_MAPS.path(SYSTEM_NAMESPACE, names.SETTINGS))
    return InstalledState(
        group=next((group for group, crd in crds.items() if is_ours(crd)), None),
        taken=tuple(group for group, crd in crds.items() if not is_ours(crd)),
        settings=read_settings(stored or {}),
        job_controller=await has_job_controller(api),
    )


async def has_job_controller(api: KubeClient) -> bool:
    with ignore_status(403):
        return bool(await api.get(DEPLOYMENTS.path(SYSTEM_NAMESPACE, names.JOB_CONTROLLER)))
    return True  # for all that this user can tell


async def install(api: KubeClient, objects: Sequence[Object], timeout_s: float | None) -> None:
    """Waits, unless `timeout_s` is None, until only the new pods run and all are ready."""
    for item in objects:
        # The autoscaler makes the token. A gateway that starts before it waits out a back-off.
        if timeout_s and (item["kind"], item["metadata"]["name"]) == ("Deployment", names.GATEWAY):
            await _wait(api, lambda: _has_token(api), timeout_s)
        await apply_all(api, [item])
    deployments = [item["metadata"]["name"] for item in objects if item["kind"] == "Deployment"]
    if names.JOB_CONTROLLER not in deployments and await has_job_controller(api):
        for item in reversed(controller_objects()):
            await api.delete(await object_path(api, item))
    if timeout_s:
        await _wait(api, lambda: _rolled_out(api, deployments), timeout_s)


async def list_services(api: KubeClient, group: Group | None) -> list[Object]:
    return (
        list((await api.request("GET", inference_services(group).path()))["items"]) if group else []
    )


async def uninstall(api: KubeClient, group: Group | None, timeout_s: float) -> None:
    async def remove(paths: list[str], left_behind: Sequence[str], label: str) -> None:
        async def gone() -> bool:
            listings = [await api.request("GET", path, labelSelector=label) for path in left_behind]
            stragglers = [await api.get(path) for path in paths]
            return not any(stragglers) and not any(listing["items"] for listing in listings)

        for path in paths:
            await api.delete(path)
        await _wait(api, gone, timeout_s)

    # Services go before their CRD: without it the garbage collector may never take their children.
    services = [inference_services(group or "").path_of(s) for s in await list_services(api, group)]
    children = [kind.path() for kind in CHILD_KINDS.values()] if services else []
    await remove(services, children, names.SERVICE_LABEL)
    # And pods before their namespace, which would otherwise sit out half their grace period.
    own = (names.GATEWAY, names.AUTOSCALER, names.JOB_CONTROLLER)
    parts = [DEPLOYMENTS.path(SYSTEM_NAMESPACE, name) for name in own]
    await remove(parts, [PODS.path(SYSTEM_NAMESPACE)], f"{names.PART_OF}=headrace")
    objects = installation(Settings(), group or KSERVE_GROUP, job_controller=True)
    paths = [
        await object_path(api, item) for item in objects if "namespace" not in item["metadata"]
    ]
    await remove([path for path in paths if is_ours(await api.get(path) or {})], [], "")


async def system_pods(api: KubeClient, component: str = "") -> list[Object]:
    wanted = f"{names.COMPONENT}={component}" if component else f"{names.PART_OF}=headrace"
    listing = await api.request("GET", PODS.path(SYSTEM_NAMESPACE), labelSelector=wanted)
    return [pod for pod in listing["items"] if "deletionTimestamp" not in pod["metadata"]]


async def _has_token(api: KubeClient) -> bool:
    return bool(await api.get(SECRETS.path(SYSTEM_NAMESPACE, names.TOKEN_SECRET)))


async def _rolled_out(api: KubeClient, deployments: Sequence[str]) -> bool:
    for name in deployments:
        deployment = await api.request("GET", DEPLOYMENTS.path(SYSTEM_NAMESPACE, name))
        counts = {
            dig(deployment, "status", n) for n in ("replicas", "updatedReplicas", "readyReplicas")
        }
        seen = (
            dig(deployment, "status", "observedGeneration") == deployment["metadata"]["generation"]
        )
        if not seen or counts != {deployment["spec"]["replicas"]}:
            return False
    return True


async def _wait(api: KubeClient, done: Callable[[], Awaitable[bool]], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not await done():
        if time.monotonic() > deadline_s:
            problem = pods.diagnose(None, await system_pods(api))
            cause = problem.message if problem else f"see kubectl get pods -n {SYSTEM_NAMESPACE}"
            raise HeadraceError(f"not finished after {timeout_s:g} s: {cause}")
        await asyncio.sleep(_POLL_S)


async def ready_system_pod(api: KubeClient, component: str) -> Object:
    """Returns a ready pod of the gateway or of the autoscaler."""
    for pod in await system_pods(api, component):
        if pods.condition(pod, "Ready").get("status") == "True":
            return pod
    raise HeadraceError(f"{api.context} has no ready {component}; has `headrace install` run?")
