"""Gets one request answered, by as many replicas as that takes and is safe."""

import asyncio
import logging
import time
from contextlib import nullcontext

import aiohttp
import orjson

from serve.api.errors import ApiError
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.gateway.balancer import Backend
from serve.gateway.fair_queue import QueuedRequest, WeightsId
from serve.gateway.health_check import HealthChecker
from serve.gateway.metrics import Outcomes
from serve.gateway.queue import QueueFull, ServiceQueue
from serve.gateway.shortcut import Shortcut
from serve.gateway.stream_state import PlainStream, ResumableStream
from serve.protocol import DELIVERED_FIELD, RESUMABLE_HEADER, TOKEN_HEADER
from serve.upstream import (
    UpstreamDisconnected,
    UpstreamRefused,
    UpstreamUnreachable,
    forward,
    head_of,
    whole_events,
)

log = logging.getLogger(__name__)

# A request that is itself what kills replicas must not go on to kill them all. One that got more
# of its answer each time is more likely a bystander, and is given one more chance.
MAX_RETRIES = 2
MAX_FRUITLESS_RETRIES = 1
# Time for a replica to notice that its engine is dead, before a retry is spent on it.
SAME_REPLICA_AFTER_S = 1.5


class _Faulted(Exception):
    """The replica is alive, and answered with an error of its own."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


class Failover:
    def __init__(
        self,
        ctx: RequestContext,
        queue: ServiceQueue,
        request: QueuedRequest,
        session: aiohttp.ClientSession,
        health_checker: HealthChecker,
        outcomes: Outcomes,
        client_wants_ids: bool,
    ) -> None:
        self.answering = False  # the current attempt has given the client some of a good answer
        self._ctx, self._queue, self._ticket = ctx, queue, request
        self._session, self._lookout = session, health_checker
        self._outcomes, self._client_wants_ids = outcomes, client_wants_ids
        self._arrived_s = time.monotonic()
        self._transcript: ResumableStream | None = None
        self._retries = self._fruitless_retries = 0
        self._suspects: list[Backend] = []

    async def run(self, turn: asyncio.Event) -> None:
        """`turn` is set whenever the ticket is woken."""
        queue, request = self._queue, self._ticket
        while True:
            await turn.wait()
            turn.clear()
            if not (backend := request.backend):
                if not request.failure:
                    raise QueueFull
                raise ApiError(503, f"{queue.route.served_name} is unavailable: {request.failure}")
            # A replica that restarts keeps its id, and may come back with other weights.
            weights = WeightsId(backend.endpoint.revision, backend.endpoint.weights_digest)
            self._ctx.log_fields["replica"] = backend.endpoint.id
            try:
                return await self._attempt(backend.endpoint.url)
            except UpstreamRefused as refusal:
                if isinstance(refusal, UpstreamUnreachable):
                    queue.record_failure(backend, time.monotonic())
                queue.requeue(request, time.monotonic())
                continue
            except UpstreamDisconnected:
                if self._ctx.finished:
                    return None
                queue.record_failure(backend, time.monotonic())
                error = ApiError(502, "The replica stopped before it had answered.")
            except _Faulted as fault:
                self._suspects.append(backend)
                error = fault.error
            self._allow_retry(backend, weights, error)
            if not queue.withdraw(request, time.monotonic()):
                await asyncio.sleep(SAME_REPLICA_AFTER_S)
            queue.rejoin(request, time.monotonic())

    def _allow_retry(self, backend: Backend, weights: WeightsId, error: ApiError) -> None:
        """Raises the error unless the request may go on to another replica."""
        fruitful, self.answering = self.answering, False
        self._retries += 1
        self._fruitless_retries += not fruitful
        key = self._queue.route.key
        if fruitful and not (self._transcript and self._transcript.resumable):
            raise _cut(f"{error} An answer of this kind cannot be resumed.")
        if self._retries > MAX_RETRIES or self._fruitless_retries > MAX_FRUITLESS_RETRIES:
            log.warning("%s: gave a request up after %d failures", key, self._retries)
            raise error
        if fruitful:
            self._ticket.needs = weights
        resuming = self._ticket.needs is not None
        next_step = "resuming its answer" if resuming else "trying again"
        log.info("%s: %s failed on a request; %s", key, backend.endpoint.id, next_step)
        self._outcomes.retries["resume" if resuming else "failover"] += 1
        if not resuming:
            self._transcript = None

    async def _attempt(self, url: str) -> None:
        ctx, body = self._ctx, self._ctx.body
        headers = {TOKEN_HEADER: self._queue.route.token, RESUMABLE_HEADER: "begin"}
        if self._transcript:
            delivered = self._transcript.cut().model_dump()
            body = orjson.dumps(ctx.json() | {DELIVERED_FIELD: delivered})
            headers[RESUMABLE_HEADER] = "continue"
        async with (
            self._lookout.watching(url, ctx) as attempt,
            forward(self._session, url + ctx.path, ctx, body, headers) as response,
        ):
            attempt.answered(response)
            if response.status == 200 and response.content_type == EVENT_STREAM.decode():
                await self._stream(response)
            else:
                await self._answer(response)

    async def _answer(self, response: aiohttp.ClientResponse) -> None:
        body, status = await response.read(), response.status
        if status >= 500 and status != 501:
            raise _Faulted(ApiError.from_body(status, body))
        if self._ctx.status:  # too late for the status
            error = ApiError.from_body(status, body)
            raise _cut(f"The answer cannot be resumed: {error}") if self._transcript else error
        if status == 200:
            self._vouch()
        await self._ctx.send_response(status, body, *head_of(response))

    async def _stream(self, response: aiohttp.ClientResponse) -> None:
        ctx = self._ctx
        if tokens := response.headers.get(RESUMABLE_HEADER):
            self._transcript = self._transcript or ResumableStream(self._client_wants_ids)
            self._transcript.rewind(int(tokens))
        reader = self._transcript or PlainStream(ctx.path)
        shortcut = Shortcut(response, self._pass_at_once)
        with shortcut.opened() if tokens else nullcontext():
            async for events in whole_events(response):
                if not ctx.finished:  # reading on to the end lets the connection be used again
                    await self._pass(reader, events, response)
                shortcut.handled_bytes += len(events)
        if not ctx.finished:
            if not (self.answering and reader.may_end):
                raise UpstreamDisconnected("the stream ended early")
            await ctx.end()

    async def _pass(
        self, reader: ResumableStream | PlainStream, events: bytes, response: aiohttp.ClientResponse
    ) -> None:
        if events := reader.edit(events):
            if not self.answering:
                await self._begin(response)
            await (self._ctx.end if reader.complete else self._ctx.write)(events)
        if reader.fault:
            raise _Faulted(reader.fault)

    def _pass_at_once(self, event: bytes) -> bool:
        ctx, transcript = self._ctx, self._transcript
        if not (transcript and self.answering and ctx.can_write_at_once()):
            return False
        if edited := transcript.edit_ordinary(event):
            ctx.write_at_once(edited)
        return bool(edited)

    async def _begin(self, response: aiohttp.ClientResponse) -> None:
        self._vouch()
        if not self._ticket.needs:
            now_s = time.monotonic()
            self._outcomes.note_first_token(now_s - self._arrived_s, now_s)
        if not self._ctx.status:
            await self._ctx.start_response(200, *head_of(response))

    def _vouch(self) -> None:
        """This replica can answer, so those that could not were at fault, and not the request."""
        self.answering = True
        self._ticket.prefill_done()
        while self._suspects:
            self._queue.record_failure(self._suspects.pop(), time.monotonic())


def _cut(message: str) -> ApiError:
    return ApiError(502, message, code="stream_cut")
