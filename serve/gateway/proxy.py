"""A request's way through the gateway."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
import orjson

from serve.errors import ApiError
from serve.exchange import Exchange
from serve.gateway.directory import Directory
from serve.gateway.queue import QueueFull, ServiceQueue, Ticket
from serve.relay import BrokeOff, NotTaken, relay
from serve.wire import TOKEN_HEADER

# A request that is itself what kills replicas must not go on to kill them all.
MAX_RETRIES = 1


class Proxy:
    def __init__(self, directory: Directory, session: aiohttp.ClientSession) -> None:
        self._directory, self._session = directory, session

    async def handle(self, exchange: Exchange) -> None:
        queue = self._match(exchange)
        route = queue.route
        turn = asyncio.Event()
        try:
            async with asyncio.timeout(route.timeout_s):
                with _place(queue, exchange, turn) as ticket:
                    await self._deliver(exchange, queue, ticket, turn)
        except QueueFull:
            raise ApiError(
                429,
                f"Too many requests are waiting for {route.served_name}.",
                code="queue_full",
                headers={"retry-after": "1"},
            ) from None
        except TimeoutError:
            raise ApiError(
                504,
                f"{route.served_name} did not finish within its timeout, {route.timeout_s:g} s.",
            ) from None

    def _match(self, exchange: Exchange) -> ServiceQueue:
        fields = exchange.json()
        model = fields.get("model")
        queue = self._directory.find(exchange.headers.get("host", ""), model)
        if not model or model == queue.route.key:  # a replica knows only its served name
            try:
                exchange.body = orjson.dumps(fields | {"model": queue.route.served_name})
            except orjson.JSONEncodeError:
                raise ApiError(400, "The request body is nested too deeply.") from None
        return queue

    async def _deliver(
        self, exchange: Exchange, queue: ServiceQueue, ticket: Ticket, turn: asyncio.Event
    ) -> None:
        retries_left = MAX_RETRIES
        while True:
            await turn.wait()
            turn.clear()
            if not ticket.backend:
                raise ApiError(503, f"{queue.route.served_name} is unavailable: {ticket.failure}")
            try:
                url = ticket.backend.endpoint.url
                return await relay(self._session, url, exchange, {TOKEN_HEADER: queue.route.token})
            except NotTaken:
                pass
            except BrokeOff:
                if exchange.status or not retries_left:
                    raise ApiError(502, "The replica stopped before it had answered.") from None
                retries_left -= 1
            queue.put_back(ticket, time.monotonic())


@contextmanager
def _place(queue: ServiceQueue, exchange: Exchange, turn: asyncio.Event) -> Iterator[Ticket]:
    ticket = Ticket(len(exchange.body), turn.set)
    queue.arrive(ticket, time.monotonic())
    try:
        yield ticket
    finally:
        # Clients hang up on reading [DONE], a moment before the stream ends, so a stream that
        # had begun counts. Errors do not: they are quick, and would make the model look quick.
        queue.leave(ticket, time.monotonic(), completed=exchange.status == 200)
