"""Leader election on a Lease, with a hard deadline: a leader that cannot renew stops writing."""

import asyncio
import logging
import math
import secrets
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime

from headrace_core.kube.client import KubeClient, KubeError, Resource
from headrace_core.kube.objects import Object

log = logging.getLogger(__name__)
_LEASES = Resource("coordination.k8s.io/v1", "leases")
_LEASE_S = 15
_LEAD_S = 10  # the rest of the lease is for writes that are under way
_RENEW_S = 2


class LeaderElection:
    def __init__(self, api: KubeClient, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._path = _LEASES.path(namespace, name)
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._lead_until_s = -math.inf
        self._lease: Object = {}
        self._lease_seen_s = 0.0

    @property
    def leading(self) -> bool:
        return time.monotonic() < self._lead_until_s

    async def run(self) -> None:
        announced = False
        while True:
            with suppress(KubeError, TimeoutError):
                async with asyncio.timeout(_LEAD_S / 2):
                    await self._contend()
            if announced != self.leading:
                announced = self.leading
                log.info("now leading" if announced else "no longer leading")
            await asyncio.sleep(_RENEW_S)

    async def resign(self) -> None:
        """Lets the standby take over at once."""
        if self.leading:
            self._lead_until_s = -math.inf
            with suppress(KubeError):
                spec = self._lease["spec"] | {"holderIdentity": ""}
                await self._api.request("PUT", self._path, self._lease | {"spec": spec})

    async def _contend(self) -> None:
        began_s = time.monotonic()
        lease = await self._api.get(self._path) or {}
        # Expiry is timed from when we saw the last renewal, so nodes' clocks need not agree.
        if lease.get("spec") != self._lease.get("spec"):
            self._lease, self._lease_seen_s = lease, time.monotonic()
        holder = lease.get("spec", {}).get("holderIdentity")
        if holder and holder != self._identity:
            self._lead_until_s = -math.inf
            if time.monotonic() - self._lease_seen_s < _LEASE_S:
                return
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_S,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if lease:  # its resourceVersion makes this fail if another wrote first
            self._lease = await self._api.request("PUT", self._path, lease | {"spec": spec})
        else:
            body = {"metadata": {"name": self._name}, "spec": spec}
            self._lease = await self._api.request("POST", _LEASES.path(self._namespace), body)
        self._lead_until_s = began_s + _LEAD_S
