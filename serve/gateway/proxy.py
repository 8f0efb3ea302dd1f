"""A request's way into the gateway: matched, admitted, queued, and held to its timeout."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
import orjson

from serve.api.errors import ApiError
from serve.api.paths import GENERATING_PATHS
from serve.api.prefixes import prefix_hashes
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.gateway.admission import cache_salt, rank_of, require_few_choices, require_key
from serve.gateway.failover import Failover
from serve.gateway.fair_queue import QueuedRequest
from serve.gateway.health_check import HealthChecker
from serve.gateway.queue import QueueFull, ServiceQueue
from serve.gateway.router import Router
from serve.protocol import Route

# Proxies commonly close a connection that is silent for 60 s. The first sign of life must carry a
# status, 200, so it comes as late as is safe: errors until then keep their own.
FIRST_SIGN_OF_LIFE_S = 50.0
SIGN_OF_LIFE_EVERY_S = 15.0
FIRST_TABLE_WAIT_S = 15.0


class Proxy:
    def __init__(
        self, router: Router, session: aiohttp.ClientSession, health_checker: HealthChecker
    ) -> None:
        self._directory, self._session, self._lookout = router, session, health_checker

    async def handle(self, ctx: RequestContext) -> None:
        if not self._directory.version:
            await self._await_first_table()
        fields = ctx.json()
        queue = self._directory.find(ctx.headers.get("host", ""), fields.get("model"))
        ctx.log_fields["service"] = key = queue.route.key
        outcomes, status = self._directory.outcomes[key], 0
        try:
            turn = asyncio.Event()
            request = _admit(ctx, fields, queue.route, turn)
            wants_ids = bool(fields.get("return_token_ids"))
            del fields  # several times the size of the body, and the wait may be long
            delivery = Failover(
                ctx, queue, request, self._session, self._lookout, outcomes, wants_ids
            )
            await _in_time(delivery, ctx, queue, request, turn)
        except Exception as error:
            status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            outcomes.codes[status or ctx.outcome] += 1

    async def _await_first_table(self) -> None:
        """A gateway that takes over its socket from another has requests before it has routes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_TABLE_WAIT_S):
                while not self._directory.version:
                    await asyncio.sleep(0.05)


def _admit(
    ctx: RequestContext, fields: dict[str, Any], route: Route, turn: asyncio.Event
) -> QueuedRequest:
    key = require_key(route, ctx.headers)
    require_few_choices(fields)
    edits = {}
    if bare := route.full_names().get(fields.get("model") or route.key):  # all that a replica knows
        edits["model"] = bare
    if route.cache_per_key:
        edits["cache_salt"] = cache_salt(route, key, fields.get("cache_salt"))
    if edits:
        fields |= edits
        ctx.body = orjson.dumps(fields)
    homes = prefix_hashes(fields) if route.by_prefix and ctx.path in GENERATING_PATHS else ()
    rank, streams = rank_of(key, ctx.headers), fields.get("stream") is True
    return QueuedRequest(len(ctx.body), turn.set, key.digest, rank, homes, streams)


async def _in_time(
    delivery: Failover,
    ctx: RequestContext,
    queue: ServiceQueue,
    request: QueuedRequest,
    turn: asyncio.Event,
) -> None:
    name, timeout_s = queue.route.served_name, queue.route.timeout_s
    try:
        async with asyncio.timeout(timeout_s):
            with _place(queue, request, delivery), _kept_alive(ctx, request.streams):
                await delivery.run(turn)
    except QueueFull:
        message = f"Too many requests are waiting for {name}."
        raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"}) from None
    except TimeoutError:
        raise ApiError(504, f"{name} did not finish within its timeout, {timeout_s:g} s.") from None


@contextmanager
def _place(queue: ServiceQueue, request: QueuedRequest, delivery: Failover) -> Iterator[None]:
    queue.enqueue(request, time.monotonic())
    try:
        yield
    finally:
        # Clients hang up on reading [DONE], a moment before the stream ends, so a stream that
        # had begun counts. Errors do not: they are quick, and would make the model look quick.
        queue.release(request, time.monotonic(), completed=delivery.answering)


@contextmanager
def _kept_alive(ctx: RequestContext, streams: bool) -> Iterator[None]:
    task = asyncio.create_task(_show_signs_of_life(ctx)) if streams else None
    try:
        yield
    finally:
        if task:
            task.cancel()


async def _show_signs_of_life(ctx: RequestContext) -> None:
    await asyncio.sleep(FIRST_SIGN_OF_LIFE_S)
    writes = ctx.writes
    while not ctx.finished:
        if not ctx.status:
            await ctx.start_response(200, EVENT_STREAM)
        if ctx.writes == writes:
            await ctx.write(b": waiting for the model\n\n")
        writes = ctx.writes
        await asyncio.sleep(SIGN_OF_LIFE_EVERY_S)
