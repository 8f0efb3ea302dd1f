"""Runs a replica that only pulls: it keeps its weights in the cache, and gives them to siblings."""

import asyncio

from serve.api.request_context import RequestContext
from serve.replica.replica import Replica


class PrefetchReplica(Replica):
    """Is ready once it has the files that its engine would load. It never starts that engine."""

    loads_model = False  # so it takes a model of any size; the replicas have other limits

    async def handle(self, ctx: RequestContext) -> None:
        raise self._refuse(503, "prefetching")

    async def has_crashed(self) -> bool:
        return self.phase == "failed"

    async def _start_and_monitor(self) -> None:
        await self._pull()
        self._timer.begin(None)
        if self.phase == "loading":  # a drain may have begun meanwhile
            self._set_phase("ready", "to give its weights")
        await asyncio.Future()
