"""Finds replicas that have gone silent with requests on them.

A frozen process or a vanished node closes no connection, so its requests would wait out their
whole timeout. The gateway looks for itself, because the autoscaler may be away too.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp

from serve.api.request_context import RequestContext
from serve.upstream import UpstreamDisconnected, UpstreamUnreachable

# Probes are counted, not timed, so that a pause of the gateway's own condemns nobody.
PROBE_EVERY_S = 2.0
_MISSES_TO_GIVE_UP = 4
_MISSES_TO_FORGET = 150
_SILENT = "it stopped answering"


@dataclass(slots=True, eq=False)
class Attempt:
    ctx: RequestContext
    head_deadline: asyncio.Timeout
    response: aiohttp.ClientResponse | None = None

    def answered(self, response: aiohttp.ClientResponse) -> None:
        self.head_deadline.reschedule(None)
        self.response = response

    def abandon(self) -> None:
        """Never by cancelling a write to the client, which would lose what counts as sent."""
        if not self.response:
            if not self.head_deadline.expired():
                self.head_deadline.reschedule(0)
        elif not self.ctx.writing:  # else it waits for its reader, and not for its replica
            self.response.content.set_exception(aiohttp.ClientConnectionError(_SILENT))


@dataclass(slots=True)
class _Watched:
    attempts: set[Attempt] = field(default_factory=set)
    misses: int = 0
    silent: bool = False


class HealthChecker:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._replicas: dict[str, _Watched] = {}

    @asynccontextmanager
    async def watching(self, url: str, ctx: RequestContext) -> AsyncIterator[Attempt]:
        """Raises `UpstreamUnreachable` if the replica is silent, and `UpstreamDisconnected` if it falls silent."""
        replica = self._replicas.get(url) or self._replicas.setdefault(url, _Watched())
        if replica.silent:
            raise UpstreamUnreachable(_SILENT)
        try:
            async with asyncio.timeout(None) as head_deadline:
                replica.attempts.add(attempt := Attempt(ctx, head_deadline))
                try:
                    yield attempt
                finally:
                    replica.attempts.remove(attempt)
        except TimeoutError:
            raise UpstreamDisconnected(_SILENT) from None

    async def run(self) -> None:
        while True:
            self._replicas = {
                url: replica
                for url, replica in self._replicas.items()
                if replica.attempts or (replica.silent and replica.misses < _MISSES_TO_FORGET)
            }
            probes = (self._probe(*item) for item in self._replicas.items())
            await asyncio.gather(asyncio.sleep(PROBE_EVERY_S), *probes)

    async def _probe(self, url: str, replica: _Watched) -> None:
        replica.misses += 1
        timeout = aiohttp.ClientTimeout(total=PROBE_EVERY_S)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(f"{url}/health", timeout=timeout) as response:
                await response.read()
                replica.misses = 0
        replica.silent = replica.misses >= _MISSES_TO_GIVE_UP
        for attempt in replica.attempts if replica.silent else ():
            attempt.abandon()
