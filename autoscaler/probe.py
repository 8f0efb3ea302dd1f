"""Keeps the latest status of each replica, without ever making the control loop wait."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from autoscaler.asker import Asker
from autoscaler.jitter import pause_s
from serve.protocol import ReplicaStatus

_WARM_START_S, _WARM_EVERY_S = 3, 0.05
_STARTING_EVERY_S = 0.2
_READY_EVERY_S = 1.0
_RESTING_EVERY_S = 20
_SUSPECT_SILENCE_S = 10
_TIMEOUT_S = 2


@dataclass
class Probe:
    url: str
    status: ReplicaStatus | None = None
    silent_s: float = 0
    tried: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def sound_and_empty(self) -> bool:
        status = self.status
        return bool(status and status.phase == "ready" and not status.running and not self.silent_s)

    def latest(self) -> ReplicaStatus | None:
        if self.status and self.silent_s > _SUSPECT_SILENCE_S:
            return self.status.model_copy(update={"stalled": True})
        return self.status


class Prober:
    """`on_change` is called whenever a replica's latest status differs from the one before."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._running: dict[str, tuple[Probe, asyncio.Task[None]]] = {}
        self._first = True
        self._alert = asyncio.Event()
        self._alert.set()

    def follow(self, urls: Mapping[str, str]) -> dict[str, Probe]:
        """Probes exactly these replicas, by id, from now on."""
        for id, (probe, task) in list(self._running.items()):
            if urls.get(id) != probe.url:
                task.cancel()
                del self._running[id]
        for id in urls.keys() - self._running.keys():
            probe = Probe(urls[id])
            self._running[id] = probe, asyncio.create_task(self._follow(probe))
        return {id: probe for id, (probe, _) in self._running.items()}

    async def first_round(self) -> None:
        """Waits until every replica has been tried. Only the first call does."""
        if self._first:
            self._first = False
            for probe, _ in self._running.values():
                await probe.tried.wait()

    def rest(self, resting: bool) -> None:
        """While resting, it seldom asks a replica that is sound and empty. Waking asks at once."""
        (self._alert.clear if resting else self._alert.set)()

    async def _follow(self, probe: Probe) -> None:
        with closing(Asker(f"{probe.url}/status")) as asker:
            await self._poll(probe, asker)

    async def _poll(self, probe: Probe, asker: Asker) -> None:
        began_s = last_s = time.monotonic()
        known = None
        while True:
            before = probe.latest()
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    body = await asker.get()
                if body != known:
                    probe.status, known = ReplicaStatus.model_validate_json(body), body
                probe.silent_s = 0
            except (OSError, ValidationError):
                # The fleet judges how long a silence may last. A pause of this process is none.
                probe.silent_s += min(time.monotonic() - last_s, _TIMEOUT_S + _READY_EVERY_S)
            last_s = time.monotonic()
            probe.tried.set()
            if (latest := probe.latest()) is not before and latest != before:
                self._on_change()
            ready = probe.status and probe.status.phase == "ready"
            starting_s = _WARM_EVERY_S if last_s - began_s < _WARM_START_S else _STARTING_EVERY_S
            await asyncio.sleep(pause_s(probe.url, _READY_EVERY_S, last_s) if ready else starting_s)
            if probe.sound_and_empty and not self._alert.is_set():
                rest_s = pause_s(probe.url, _RESTING_EVERY_S, time.monotonic())
                with suppress(TimeoutError):
                    async with asyncio.timeout(rest_s):
                        await self._alert.wait()
