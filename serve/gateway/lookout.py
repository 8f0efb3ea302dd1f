"""Finds replicas that have gone silent with requests on them.

A frozen process or a vanished node closes no connection, so its requests would wait out their
whole timeout. The gateway looks for itself, because the autoscaler may be away too.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from serve.relay import BrokeOff

# Probes are counted, not timed, so that a pause of the gateway's own condemns nobody.
PROBE_EVERY_S = 2.0
_MISSES_TO_GIVE_UP = 4


class Lookout:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._requests: dict[str, set[asyncio.Timeout]] = {}  # expiring one ends its attempt
        self._misses: dict[str, int] = {}

    @asynccontextmanager
    async def watching(self, url: str) -> AsyncIterator[None]:
        """Raises `BrokeOff` in the block if the replica falls silent."""
        try:
            async with asyncio.timeout(None) as request:
                requests = self._requests.setdefault(url, set())
                requests.add(request)
                try:
                    yield
                finally:
                    requests.discard(request)
        except TimeoutError:
            raise BrokeOff("it stopped answering") from None

    async def run(self) -> None:
        while True:
            self._requests = {url: requests for url, requests in self._requests.items() if requests}
            self._misses = {url: self._misses.get(url, 0) for url in self._requests}
            await asyncio.gather(asyncio.sleep(PROBE_EVERY_S), *map(self._probe, self._misses))

    async def _probe(self, url: str) -> None:
        self._misses[url] += 1
        timeout = aiohttp.ClientTimeout(total=PROBE_EVERY_S)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(f"{url}/health", timeout=timeout) as response:
                await response.read()
                self._misses[url] = 0
        if self._misses[url] >= _MISSES_TO_GIVE_UP:
            while self._requests[url]:
                self._requests[url].pop().reschedule(0)
