"""Scales the gateways' Deployment to what their policy decides."""

import asyncio
import logging
from collections.abc import Mapping

from autoscaler.fleets.interface import GatewayStatus
from autoscaler.fleets.kubernetes.cache import ClusterCache
from autoscaler.fleets.kubernetes.replicas import pod_url
from autoscaler.fleets.kubernetes.writer import Writer
from autoscaler.policy.gateways import (
    GatewayLoad,
    GatewayObservation,
    GatewayPolicy,
    GatewayScaling,
    least_busy,
)
from headrace_core.kube.client import DEPLOYMENTS, KubeClient, KubeError
from headrace_core.kube.leader_election import LeaderElection
from headrace_core.kube.objects import Object
from headrace_core.kube.pods import condition

log = logging.getLogger(__name__)


class GatewayScaler:
    """Decides on every autoscaler, so that a new leader knows the past, and writes on the leader.

    A gateway that leaves is only deleted: it drains within its pod's grace period.
    """

    def __init__(self, api: KubeClient, cache: ClusterCache, election: LeaderElection) -> None:
        self.status: GatewayStatus | None = None
        self._cache, self._election = cache, election
        self._writer = Writer(api, cache, election)
        self._policy = GatewayPolicy()
        self._resizing: asyncio.Task[None] | None = None
        self._last_error = ""

    def follow(self, loads_by_url: Mapping[str, GatewayLoad], now_s: float) -> None:
        """Decides the count, and starts to write it if it differs."""
        deployment, settings = self._cache.gateway_deployment(), self._cache.settings
        # Without the installation's own bounds, the default ones could remove most gateways.
        is_known = self._cache.has_synced and self._cache.has_valid_settings
        if not deployment or not is_known or not settings.scale_gateways:
            self.status = None
            return
        pods = self._cache.gateway_pods()
        urls = {_name(pod): url for pod in pods if (url := pod_url(pod, "admin"))}
        loads = {name: loads_by_url[url] for name, url in urls.items() if url in loads_by_url}
        staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        scaling = GatewayScaling(
            *settings.gateway_bounds,
            cpu_target=settings.gateway_cpu_percent / 100,
            scale_down_delay_s=settings.gateway_scale_down_seconds,
        )
        size = deployment["spec"]["replicas"]
        seen = GatewayObservation(scaling, size, urls.keys() & map(_name, staying), loads)
        decision = self._policy(seen, now_s)
        ready = sum(condition(pod, "Ready").get("status") == "True" for pod in staying)
        self.status = GatewayStatus(
            decision,
            scaling,
            ready,
            starting=len(staying) - ready,
            draining=len(pods) - len(staying),
        )
        is_resizing = self._resizing and not self._resizing.done()
        if decision.replicas != size and self._election.is_leader and not is_resizing:
            resize = self._resize(deployment, decision.replicas, decision.reason, staying, loads)
            self._resizing = asyncio.create_task(resize)

    def close(self) -> None:
        if self._resizing:
            self._resizing.cancel()

    async def _resize(
        self,
        deployment: Object,
        count: int,
        reason: str,
        pods: list[Object],
        loads: Mapping[str, GatewayLoad],
    ) -> None:
        """Writes the count and an event. After a failure, the next decision tries again."""
        size = deployment["spec"]["replicas"]
        try:
            if count < size:
                candidates = {_name(pod): loads.get(_name(pod), GatewayLoad(None)) for pod in pods}
                leaving = least_busy(candidates, max(0, len(pods) - count))
                for pod in pods:
                    await self._writer.set_deletion_cost(pod, -1 if _name(pod) in leaving else 0)
            await self._writer.scale(deployment, count)
        except KubeError as error:
            if str(error) != self._last_error:
                log.warning("cannot scale the gateways to %d: %s", count, error)
            self._last_error = str(error)
            return
        self._last_error, message = "", f"{size} -> {count} gateways: {reason}"
        log.info("%s", message)
        # The items of a list do not say their kind.
        involved = deployment | {"apiVersion": DEPLOYMENTS.api_version, "kind": "Deployment"}
        event_reason = "ScaledUp" if count > size else "ScaledDown"
        await self._writer.record_event(involved, "Normal", event_reason, message)


def _name(pod: Object) -> str:
    return str(pod["metadata"]["name"])
