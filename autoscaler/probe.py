"""Keeps the latest status of each replica, without ever making the control loop wait."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp
from pydantic import ValidationError

from serve.wire import ReplicaStatus

_WARM_START_S, _WARM_EVERY_S = 3, 0.05
_STARTING_EVERY_S = 0.2
_READY_EVERY_S = 1.0
_SUSPECT_SILENCE_S = 10
_TIMEOUT_S = 2
_TIMEOUT = aiohttp.ClientTimeout(total=_TIMEOUT_S)


@dataclass
class Probe:
    url: str
    status: ReplicaStatus | None = None
    silent_s: float = 0
    tried: asyncio.Event = field(default_factory=asyncio.Event)

    def latest(self) -> ReplicaStatus | None:
        if self.status and self.silent_s > _SUSPECT_SILENCE_S:
            return self.status.model_copy(update={"stalled": True})
        return self.status


class Prober:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._running: dict[str, tuple[Probe, asyncio.Task[None]]] = {}
        self._first = True

    async def follow(self, urls: Mapping[str, str]) -> dict[str, Probe]:
        """Probes exactly these replicas, by id, from now on. Only the first call waits."""
        for id, (probe, task) in list(self._running.items()):
            if urls.get(id) != probe.url:
                task.cancel()
                del self._running[id]
        for id in urls.keys() - self._running.keys():
            probe = Probe(urls[id])
            self._running[id] = probe, asyncio.create_task(self._poll(probe))
        probes = {id: probe for id, (probe, _) in self._running.items()}
        if self._first:
            self._first = False
            await asyncio.gather(*(probe.tried.wait() for probe in probes.values()))
        return probes

    async def _poll(self, probe: Probe) -> None:
        began_s = last_s = time.monotonic()
        while True:
            try:
                async with self._session.get(f"{probe.url}/status", timeout=_TIMEOUT) as response:
                    response.raise_for_status()
                    probe.status = ReplicaStatus.model_validate_json(await response.read())
                    probe.silent_s = 0
            except (aiohttp.ClientError, TimeoutError, ValidationError):
                # The fleet judges how long a silence may last. A pause of this process is none.
                probe.silent_s += min(time.monotonic() - last_s, _TIMEOUT_S + _READY_EVERY_S)
            last_s = time.monotonic()
            probe.tried.set()
            ready = probe.status and probe.status.phase == "ready"
            starting_s = _WARM_EVERY_S if last_s - began_s < _WARM_START_S else _STARTING_EVERY_S
            await asyncio.sleep(_READY_EVERY_S if ready else starting_s)
