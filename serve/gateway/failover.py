"""Sends a request to a replica, and fails over to another if that one cannot answer it.

What happens next depends on how an attempt ends:

- The replica refused the request, or could not be reached. It did no work, so the request returns
  to its place in the queue and spends no retry.
- It failed before the client had any of the answer. The request is retried from the start.
- It failed in the middle of a stream. A replica with the same weights resumes the stream from the
  last token that the client has. A stream that cannot be resumed ends with an error event.
"""

import asyncio
import logging

import aiohttp
import orjson

from serve.api.errors import ApiError
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.gateway.balancer import Backend
from serve.gateway.fair_queue import QueuedRequest, WeightsId
from serve.gateway.health_check import HealthChecker
from serve.gateway.metrics import ServiceMetrics
from serve.gateway.queue import QueueFull, ServiceQueue
from serve.gateway.stream_state import PlainStream, ResumableStream
from serve.protocol import DELIVERED_FIELD, QUEUED_HEADER, RESUMABLE_HEADER, TOKEN_HEADER
from serve.upstream import (
    UpstreamDisconnected,
    UpstreamRefused,
    UpstreamUnreachable,
    client_headers,
    complete_events,
    forward,
)

log = logging.getLogger(__name__)

# A request that itself crashes replicas must not go on to crash them all. One that gets more of
# its answer at each attempt is less likely to be the cause, and has one more retry.
MAX_RETRIES = 2
MAX_RETRIES_WITHOUT_PROGRESS = 1
# Gives a replica time to notice that its engine is dead, before a retry is spent on it.
SAME_REPLICA_RETRY_DELAY_S = 1.5


class _ServerError(Exception):
    """The replica is alive, and answered with a server error that another might not have."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


class Failover:
    """Takes one admitted request through the queue, and through as many attempts as it may have."""

    def __init__(
        self,
        ctx: RequestContext,
        request: QueuedRequest,
        queue: ServiceQueue,
        *,
        session: aiohttp.ClientSession,
        health_checker: HealthChecker,
        metrics: ServiceMetrics,
        client_wants_ids: bool,
    ) -> None:
        self._ctx = ctx
        self._request = request
        self._queue = queue
        self._session = session
        self._health_checker = health_checker
        self._metrics = metrics
        self._client_wants_ids = client_wants_ids
        self._now_s = asyncio.get_running_loop().time
        self._arrived_s = self._now_s()
        self._dequeued = asyncio.Event()
        request.wake = self._dequeued.set
        self._resumable_stream: ResumableStream | None = None
        self._made_progress = False  # the current attempt has produced some of a good answer
        self._retries = 0
        self._retries_without_progress = 0
        # A server error may be the request's own doing. It counts against these replicas only once
        # another has answered, or a bad request could get every replica ejected.
        self._backends_with_errors: list[Backend] = []

    async def run(self) -> None:
        """Queues the request and relays its answer. Raises `QueueFull` or `ApiError`."""
        self._queue.enqueue(self._request, self._now_s())
        try:
            await self._attempt_until_answered()
        finally:
            # Clients hang up on reading [DONE], a moment before the stream ends, so a stream that
            # had begun counts as completed. Errors do not: they would make the model look fast.
            self._queue.release(self._request, self._now_s(), completed=self._made_progress)

    async def _attempt_until_answered(self) -> None:
        queue, request = self._queue, self._request
        while True:
            backend = await self._wait_for_backend()
            # Read now, since a replica that restarts keeps its id and may load other weights.
            weights = WeightsId.from_endpoint(backend.endpoint)
            self._ctx.log_fields["replica"] = backend.endpoint.id
            try:
                await self._attempt(backend.endpoint.url)
                return
            except UpstreamRefused as refusal:
                if isinstance(refusal, UpstreamUnreachable):
                    queue.record_failure(backend, self._now_s())
                queue.requeue(request, self._now_s())
                continue
            except UpstreamDisconnected:
                if self._ctx.finished:
                    return
                queue.record_failure(backend, self._now_s())
                error = ApiError(502, "The replica stopped before it had answered.")
            except _ServerError as server_error:
                self._backends_with_errors.append(backend)
                error = server_error.error
            self._prepare_retry(backend, weights, error)
            queue.release_failed(request, self._now_s())
            if not queue.has_other_backend(request, self._now_s()):
                await asyncio.sleep(SAME_REPLICA_RETRY_DELAY_S)
            queue.retry(request, self._now_s())

    async def _wait_for_backend(self) -> Backend:
        """Waits until the queue binds the request to a replica, and raises if it rejects it."""
        await self._dequeued.wait()
        self._dequeued.clear()
        request = self._request
        if request.backend:
            return request.backend
        if request.failure:
            name = self._queue.route.served_name
            raise ApiError(503, f"{name} is unavailable: {request.failure}")
        raise QueueFull

    def _prepare_retry(self, backend: Backend, weights: WeightsId, error: ApiError) -> None:
        """Spends a retry and decides whether it resumes the stream. Raises if there can be none."""
        made_progress, self._made_progress = self._made_progress, False
        if made_progress:
            if not (self._resumable_stream and self._resumable_stream.can_resume):
                raise _stream_cut(f"{error} An answer of this kind cannot be resumed.")
            self._request.resume_on = weights
        else:
            self._retries_without_progress += 1
        self._retries += 1
        service, replica = self._queue.route.key, backend.endpoint.id
        if (
            self._retries > MAX_RETRIES
            or self._retries_without_progress > MAX_RETRIES_WITHOUT_PROGRESS
        ):
            log.warning("%s: gave a request up after %d failures", service, self._retries)
            raise error
        if self._request.resume_on:
            log.info("%s: %s failed on a request; resuming its answer", service, replica)
            self._metrics.retries["resume"] += 1
        else:
            log.info("%s: %s failed on a request; trying again", service, replica)
            self._metrics.retries["failover"] += 1
            self._resumable_stream = None

    async def _attempt(self, replica_url: str) -> None:
        """Sends the request to one replica, and relays what it answers."""
        ctx, body = self._ctx, self._ctx.body
        headers = {
            TOKEN_HEADER: self._queue.route.token,
            RESUMABLE_HEADER: "begin",
            QUEUED_HEADER: f"{self._now_s() - self._arrived_s:.3f}",
        }
        if self._resumable_stream:
            delivered = self._resumable_stream.rewind_to_delivered()
            body = orjson.dumps(ctx.json() | {DELIVERED_FIELD: delivered.model_dump()})
            headers[RESUMABLE_HEADER] = "continue"
        async with (
            self._health_checker.watch(replica_url, ctx) as attempt,
            forward(self._session, replica_url + ctx.path, ctx, body, headers) as response,
        ):
            attempt.set_response(response)
            if response.status == 200 and response.content_type == EVENT_STREAM.decode():
                await self._relay_stream(response)
            else:
                await self._relay_body(response)

    async def _relay_body(self, response: aiohttp.ClientResponse) -> None:
        """Relays an answer that is not a stream, which includes every error status."""
        status, body = response.status, await response.read()
        if status >= 500 and status != 501:  # what one replica does not implement, none does
            raise _ServerError(ApiError.from_body(status, body))
        if self._ctx.status:  # the client's stream has begun, so this must become an error event
            error = ApiError.from_body(status, body)
            if self._resumable_stream:
                raise _stream_cut(f"The answer cannot be resumed: {error}")
            raise error
        if status == 200:
            self._record_progress()
        await self._ctx.send_response(status, body, *client_headers(response))

    async def _relay_stream(self, response: aiohttp.ClientResponse) -> None:
        ctx = self._ctx
        if kept_tokens := response.headers.get(RESUMABLE_HEADER):
            if not self._resumable_stream:
                self._resumable_stream = ResumableStream(self._client_wants_ids)
            self._resumable_stream.keep_tokens(int(kept_tokens))
        stream = self._resumable_stream or PlainStream(ctx.path)
        async for events in complete_events(response):
            if ctx.finished:
                continue  # reading to the end lets the connection be reused
            if output := stream.feed(events):
                if not self._made_progress:
                    await self._begin_stream(response)
                if stream.complete:
                    await ctx.end(output)
                else:
                    await ctx.write(output)
            if stream.server_error:
                raise _ServerError(stream.server_error)
        if not ctx.finished:
            if not (self._made_progress and stream.may_end):
                raise UpstreamDisconnected("the stream ended early")
            await ctx.end()

    async def _begin_stream(self, response: aiohttp.ClientResponse) -> None:
        """Handles an attempt's first output. Until then, the client's status is still open."""
        self._record_progress()
        if not self._request.resume_on:
            now_s = self._now_s()
            self._metrics.record_ttft(now_s - self._arrived_s, now_s)
        if not self._ctx.status:
            await self._ctx.start_response(200, *client_headers(response))

    def _record_progress(self) -> None:
        """Notes that this replica can answer, so earlier errors were their replicas' fault."""
        self._made_progress = True
        self._request.prefill_done()
        while self._backends_with_errors:
            self._queue.record_failure(self._backends_with_errors.pop(), self._now_s())


def _stream_cut(message: str) -> ApiError:
    return ApiError(502, message, code="stream_cut")
