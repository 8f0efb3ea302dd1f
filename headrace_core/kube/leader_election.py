"""Provides leader election on a Lease, with a hard deadline: who cannot renew stops leading."""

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
# These are client-go's defaults, under its names.
_LEASE_DURATION_S = 15
_RENEW_DEADLINE_S = 10  # the rest of the lease is for writes that are still in flight
_RETRY_PERIOD_S = 2


class LeaderElection:
    """Competes for one Lease. Check `is_leader` before each write.

    The leader renews the Lease every 2 s, and stops leading 10 s after the last renewal that
    succeeded. A standby takes the Lease once it has seen no renewal for 15 s, or at once if the
    leader has resigned.
    """

    def __init__(self, api: KubeClient, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._path = _LEASES.path(namespace, name)
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._leader_until_s = -math.inf
        self._lease: Object = {}
        self._lease_observed_s = 0.0

    @property
    def is_leader(self) -> bool:
        # Not the event loop's clock, which uvloop does not advance while a callback runs.
        return time.monotonic() < self._leader_until_s

    async def run(self) -> None:
        """Acquires and renews the Lease until it is cancelled."""
        was_leader = False
        while True:
            with suppress(KubeError, TimeoutError):
                # Half of the deadline, so that a request that hangs leaves time for another.
                async with asyncio.timeout(_RENEW_DEADLINE_S / 2):
                    await self._try_acquire_or_renew()
            if was_leader != self.is_leader:
                was_leader = self.is_leader
                log.info("now leading" if was_leader else "no longer leading")
            await asyncio.sleep(_RETRY_PERIOD_S)

    async def resign(self) -> None:
        """Releases the Lease, so that a standby takes over at once."""
        if self.is_leader:
            self._leader_until_s = -math.inf
            with suppress(KubeError):
                spec = self._lease["spec"] | {"holderIdentity": ""}
                await self._api.request("PUT", self._path, self._lease | {"spec": spec})

    async def _try_acquire_or_renew(self) -> None:
        began_s = time.monotonic()
        lease = await self._api.get(self._path) or {}
        # Expiry is timed from when we saw the last renewal, so nodes' clocks need not agree.
        if lease.get("spec") != self._lease.get("spec"):
            self._lease, self._lease_observed_s = lease, time.monotonic()
        holder = lease.get("spec", {}).get("holderIdentity")
        if holder and holder != self._identity:
            self._leader_until_s = -math.inf
            if time.monotonic() - self._lease_observed_s < _LEASE_DURATION_S:
                return
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_DURATION_S,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if lease:  # its resourceVersion makes this fail if another candidate wrote first
            self._lease = await self._api.request("PUT", self._path, lease | {"spec": spec})
        else:
            body = {"metadata": {"name": self._name}, "spec": spec}
            self._lease = await self._api.request("POST", _LEASES.path(self._namespace), body)
        self._leader_until_s = began_s + _RENEW_DEADLINE_S
