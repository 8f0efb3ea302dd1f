"""Runs health checks on the replicas that have requests, and aborts the requests of one that hangs.

A frozen process or a lost node closes no connection, so its requests would wait out their whole
timeout. The gateway checks for itself, because the autoscaler may be down too.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp

from serve.api.request_context import RequestContext
from serve.gateway.poison import Fault
from serve.protocol import ENGINE_HEALTH_PATH
from serve.upstream import UpstreamDisconnected, UpstreamUnreachable

HEALTH_CHECK_INTERVAL_S = 2.0  # also each check's timeout
# Missed checks are counted, not timed, so a pause of the gateway itself fails no replica.
MISSES_UNTIL_UNHEALTHY = 4
# An unhealthy replica is checked on without requests, to see it recover, up to this many misses.
_MISSES_UNTIL_FORGOTTEN = 150
_UNHEALTHY_REASON = "it stopped answering"
_TIMEOUT = aiohttp.ClientTimeout(total=HEALTH_CHECK_INTERVAL_S)


@dataclass(slots=True, eq=False)
class Attempt:
    """A request in flight on one replica."""

    ctx: RequestContext
    header_timeout: asyncio.Timeout  # has no deadline until `abort` gives it one
    response: aiohttp.ClientResponse | None = None

    def set_response(self, response: aiohttp.ClientResponse) -> None:
        """Notes that the response's headers have come, so `abort` must now fail its body."""
        self.header_timeout.reschedule(None)
        self.response = response

    def abort(self) -> None:
        """Fails the attempt's wait for its replica.

        It never cancels a write to the client, whose tokens already count as delivered. An attempt
        that waits for a slow client is left alone until a later health check.
        """
        if not self.response:
            if not self.header_timeout.expired():
                self.header_timeout.reschedule(0)
        elif not self.ctx.pending_writes:
            self.response.content.set_exception(aiohttp.ClientConnectionError(_UNHEALTHY_REASON))


@dataclass(slots=True)
class _ReplicaHealth:
    attempts: dict[Attempt, None] = field(default_factory=dict)
    misses: int = 0  # checks in a row that got no answer

    @property
    def unhealthy(self) -> bool:
        return self.misses >= MISSES_UNTIL_UNHEALTHY

    @property
    def needs_checks(self) -> bool:
        return bool(self.attempts) or (self.unhealthy and self.misses < _MISSES_UNTIL_FORGOTTEN)


class HealthChecker:
    """Calls `GET /health` on replicas at intervals. Any answer passes, whatever its status."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._replicas: dict[str, _ReplicaHealth] = {}  # by URL

    @asynccontextmanager
    async def watch(self, url: str, ctx: RequestContext) -> AsyncIterator[Attempt]:
        """Has a replica checked while the block sends it a request.

        Raises `UpstreamUnreachable` if the replica is already unhealthy. If it becomes so later,
        the block fails as if the replica had closed the connection.
        """
        if url not in self._replicas:
            self._replicas[url] = _ReplicaHealth()
        replica = self._replicas[url]
        if replica.unhealthy:
            raise UpstreamUnreachable(_UNHEALTHY_REASON)
        try:
            async with asyncio.timeout(None) as header_timeout:
                attempt = Attempt(ctx, header_timeout)
                replica.attempts[attempt] = None
                try:
                    yield attempt
                finally:
                    del replica.attempts[attempt]
        except TimeoutError:
            raise UpstreamDisconnected(_UNHEALTHY_REASON) from None

    async def diagnose(self, url: str, *, answered: bool) -> Fault:
        """Finds out what became of a replica that has `answered` with an error, or has not."""
        lives = Fault.ERROR if answered else Fault.DISCONNECT
        if url in self._replicas and self._replicas[url].unhealthy:
            return lives
        try:
            async with self._session.get(url + ENGINE_HEALTH_PATH, timeout=_TIMEOUT) as response:
                return Fault.CRASH if response.status == 503 else lives
        except TimeoutError:
            return lives
        except aiohttp.ClientError:  # a replica exits soon after it has reported a crash
            return Fault.CRASH if answered else Fault.EXIT

    async def run(self) -> None:
        """Checks the replicas until it is cancelled."""
        while True:
            self._replicas = {
                url: replica for url, replica in self._replicas.items() if replica.needs_checks
            }
            checks = [self._check(url, replica) for url, replica in self._replicas.items()]
            await asyncio.gather(asyncio.sleep(HEALTH_CHECK_INTERVAL_S), *checks)

    async def _check(self, url: str, replica: _ReplicaHealth) -> None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(f"{url}/health", timeout=_TIMEOUT) as response:
                await response.read()
            replica.misses = 0
            return
        replica.misses += 1
        if replica.unhealthy:
            for attempt in replica.attempts:
                attempt.abort()
