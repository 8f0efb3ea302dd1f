"""Handles an inference request: routes it, admits it, and runs it within its service's timeout."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp

from serve.api.errors import ApiError
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.api.sse import encode_comment
from serve.gateway.admission import admit
from serve.gateway.failover import Failover
from serve.gateway.fair_queue import QueuedRequest
from serve.gateway.health_check import HealthChecker
from serve.gateway.queue import QueueFull, ServiceQueue
from serve.gateway.router import Router

# Proxies commonly close a connection that is idle for 60 s. The first heartbeat must send a
# status, 200, so it comes as late as is safe: an error before then still gets its own status.
FIRST_HEARTBEAT_S = 50.0
HEARTBEAT_INTERVAL_S = 15.0
_FIRST_TABLE_TIMEOUT_S = 15.0


class Proxy:
    """Handles the inference requests of all services."""

    def __init__(
        self, router: Router, session: aiohttp.ClientSession, health_checker: HealthChecker
    ) -> None:
        self._router = router
        self._session = session
        self._health_checker = health_checker

    async def handle(self, ctx: RequestContext) -> None:
        """Answers one request, or raises the `ApiError` that the client is to get."""
        # A gateway that takes over another's socket has requests before it has routes.
        if not self._router.has_table.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._router.has_table.wait(), _FIRST_TABLE_TIMEOUT_S)
        fields = ctx.json()
        queue = self._router.find(ctx.headers.get("host", ""), fields.get("model"))
        ctx.log_fields["service"] = queue.route.key
        metrics = self._router.service_metrics[queue.route.key]
        error_status = 0
        try:
            request = admit(ctx, fields, queue.route)
            failover = Failover(
                ctx,
                request,
                queue,
                session=self._session,
                health_checker=self._health_checker,
                metrics=metrics,
                client_wants_ids=bool(fields.get("return_token_ids")),
            )
            del fields  # several times the size of the body, and the wait may be long
            with _count_server_error(queue, request):
                async with _service_limits(queue):
                    with _heartbeats(ctx, enabled=request.streams):
                        await failover.run()
        except Exception as error:
            error_status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            metrics.responses[error_status or ctx.final_status] += 1


@contextmanager
def _count_server_error(queue: ServiceQueue, request: QueuedRequest) -> Iterator[None]:
    """Counts a 5xx into the service's load, since no replica may know of it."""
    try:
        yield
    except ApiError as error:
        if error.status >= 500:
            queue.count_failure(request)
        raise


@asynccontextmanager
async def _service_limits(queue: ServiceQueue) -> AsyncIterator[None]:
    """Ends the block with a 504 at the service's timeout, and turns `QueueFull` into a 429."""
    name, timeout_s = queue.route.served_name, queue.route.timeout_s
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except QueueFull:
        message = f"Too many requests are waiting for {name}."
        raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"}) from None
    except TimeoutError:
        message = f"{name} did not finish within its timeout, {timeout_s:g} s."
        if waiting := queue.route.waiting_for_gpus:
            # Who holds them is not for a caller, who may be of another team.
            message += (
                f" It lacks GPUs: {waiting} of the replicas that it needs are waiting for them."
            )
            raise ApiError(504, message, code="no_free_gpus") from None
        raise ApiError(504, message) from None


@contextmanager
def _heartbeats(ctx: RequestContext, *, enabled: bool) -> Iterator[None]:
    """Keeps an idle stream's connection alive during the block, with comments as heartbeats."""
    task = asyncio.create_task(_send_heartbeats(ctx)) if enabled else None
    try:
        yield
    finally:
        if task:
            task.cancel()


async def _send_heartbeats(ctx: RequestContext) -> None:
    await asyncio.sleep(FIRST_HEARTBEAT_S)
    last_write_count = ctx.write_count
    while not ctx.finished:
        if not ctx.status:
            await ctx.start_response(200, EVENT_STREAM)
        if ctx.write_count == last_write_count:
            await ctx.write(encode_comment(b"waiting for the model"))
        last_write_count = ctx.write_count
        await asyncio.sleep(HEARTBEAT_INTERVAL_S)
