"""Handles an inference request: routes it, admits it, and runs it within its service's timeout."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus

import aiohttp
from opentelemetry.trace import Tracer

from serve.api.apis.responses import STORED_RESPONSE_PATH
from serve.api.errors import ApiError
from serve.api.form_body import FormBody
from serve.api.json_body import model_of
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.api.sse import encode_comment
from serve.gateway.admission import Admitted, admit
from serve.gateway.cors import ROUTE
from serve.gateway.failover import Failover
from serve.gateway.health_check import HealthChecker
from serve.gateway.keys import invalid_key, require_key
from serve.gateway.memory_budget import RESERVATION, Account, Reservation, out_of_memory
from serve.gateway.queue import QueueFull
from serve.gateway.results import RequestResult
from serve.gateway.router import Router, Service
from serve.gateway.tracing import RequestTrace
from serve.protocol import REVISION_HEADER

# Proxies commonly close a connection that is idle for 60 s. The first heartbeat must send a
# status, 200, so it comes as late as is safe: an error before then still gets its own status.
FIRST_HEARTBEAT_S = 50.0
HEARTBEAT_INTERVAL_S = 15.0
_FIRST_TABLE_TIMEOUT_S = 15.0
_SMALL_BODY_BYTES = 64 << 10
_MAX_PROMPT_IDS_BYTES = 1 << 20  # a stream keeps its prompt's token ids, to be resumed


class Proxy:
    """Handles the inference requests of all services."""

    def __init__(
        self,
        router: Router,
        session: aiohttp.ClientSession,
        health_checker: HealthChecker,
        tracer: Tracer | None = None,
    ) -> None:
        self._router = router
        self._session = session
        self._health_checker = health_checker
        self._trace = RequestTrace(tracer)

    async def handle(self, ctx: RequestContext) -> None:
        """Answers one request, or raises the `ApiError` that the client is to get."""
        # A gateway that takes over another's socket has requests before it has routes.
        if not self._router.has_table.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._router.has_table.wait(), _FIRST_TABLE_TIMEOUT_S)
        digest = self._router.key_digest(ctx.headers)
        self._refuse_large_body_without_key(ctx, digest)
        await ctx.read_body(ctx.api.max_body_bytes, reserve=partial(_reserve_memory, ctx))
        service, model = self._find(ctx, digest)
        route = ctx.state[ROUTE] = service.queue.route
        ctx.log_fields["service"] = route.key
        error_status = 0
        try:
            with self._trace.request(ctx, route):
                await self._serve(ctx, service, model, digest)
        except Exception as error:
            error_status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            service.metrics.responses[error_status or ctx.final_status] += 1

    def _refuse_large_body_without_key(self, ctx: RequestContext, digest: str) -> None:
        """Raises a 401 before a large body is read, if the headers show that no model will have it.

        A small one is read first, so that its 401 can be counted for its service.
        """
        size_bytes = int(ctx.headers.get("content-length", _SMALL_BODY_BYTES + 1))
        if size_bytes <= _SMALL_BODY_BYTES and "content-encoding" not in ctx.headers:
            return
        if service := self._router.find_by_host(ctx.headers.get("host", "")):
            require_key(service.keys, digest, time.time())
        elif not self._router.may_admit(digest):
            raise invalid_key(digest)

    def _find(self, ctx: RequestContext, digest: str) -> tuple[Service, str | None]:
        """Returns a request's service, and the model that it names."""
        if stored := STORED_RESPONSE_PATH.fullmatch(ctx.path):
            return self._router.find_by_response(stored["id"]), None
        if ctx.api.has_form:
            model = FormBody(ctx.body, ctx.headers.get("content-type", "")).get("model")
        else:
            model = model_of(ctx.body)
        return self._router.find(ctx.headers.get("host", ""), model, digest), model

    async def _serve(
        self, ctx: RequestContext, service: Service, model: str | None, digest: str
    ) -> None:
        route, teams = service.queue.route, self._router.teams
        key = require_key(service.keys, digest, time.time())
        if key.name:
            ctx.log_fields["key"] = key.name
        admitted = await admit(ctx, model, route, key)
        _pin_revision(ctx, admitted, service)
        more_bytes = min(len(ctx.body), _MAX_PROMPT_IDS_BYTES) if admitted.request.streams else 0
        _reserve_memory(ctx, more_bytes, Account(key.digest, route.key))
        await teams.wait_for_share(route, key, admitted.meter)
        with teams.charge(ctx, route, key, admitted.meter, service.metrics):
            await self._run(ctx, service, admitted)

    async def _run(self, ctx: RequestContext, service: Service, admitted: Admitted) -> None:
        route, streams = service.queue.route, admitted.request.streams
        failover = Failover(
            ctx, admitted, service, self._session, self._health_checker, self._trace
        )
        result, now_s = failover.result, asyncio.get_running_loop().time
        began_s = now_s()
        service.queue.choose_share(admitted.request)
        timeout_s = (admitted.request.canary and route.canary_timeout_s) or route.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                with _heartbeats(ctx, enabled=streams):
                    await failover.run()
        except ApiError as error:
            if error.status >= 500:  # no replica may know of it
                service.queue.count_failure(admitted.request)
            _record_status(result, error.status, now_s())
            raise
        except QueueFull:
            message = f"Too many requests are waiting for {route.served_name}."
            raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"}) from None
        except TimeoutError:
            service.queue.count_failure(admitted.request)
            result.record_timeout(now_s())
            raise _timed_out(service, timeout_s, began_s) from None
        except asyncio.CancelledError:
            if admitted.meter.is_complete:  # clients hang up on reading [DONE]
                _record_end(result, ctx, admitted, now_s())
            raise
        else:
            _record_end(result, ctx, admitted, now_s())
        finally:
            self._trace.record(admitted.key.name, admitted.meter.tokens, failover.first_chunk_s)


def _pin_revision(ctx: RequestContext, admitted: Admitted, service: Service) -> None:
    """Has a request go to the canary or to the stable revision, if its caller asks for that."""
    asked = ctx.headers.get(REVISION_HEADER, "").lower()
    if not asked:
        return
    if asked not in ("canary", "stable"):
        raise ApiError(400, f"{REVISION_HEADER} must be canary or stable.")
    route = service.queue.route
    if asked == "canary" and not route.canary_revision:
        raise ApiError(404, f"{route.served_name} has no canary.", code="no_canary")
    admitted.request.chose_revision, admitted.request.canary = True, asked == "canary"


def _record_end(
    result: RequestResult, ctx: RequestContext, admitted: Admitted, now_s: float
) -> None:
    """Counts a request whose replica's response has been relayed."""
    if (meter := admitted.meter).has_answer:
        result.record_answer(meter.tokens.completion / max(1, meter.choices), now_s)
    else:
        _record_status(result, ctx.status, now_s)


def _record_status(result: RequestResult, status: int, now_s: float) -> None:
    if status < 500 or status == HTTPStatus.NOT_IMPLEMENTED:
        result.record_caller_error(now_s)
    else:
        result.record_error(now_s, int(status))


def _reserve_memory(ctx: RequestContext, more_bytes: int, account: Account | None = None) -> None:
    reservation: Reservation = ctx.state[RESERVATION]
    if not reservation.grow(more_bytes, account):
        raise out_of_memory()


def _timed_out(service: Service, timeout_s: float, began_s: float) -> ApiError:
    """Returns the 504 for a request, with whatever is known to have held it up."""
    route = service.queue.route
    message = f"{route.served_name} did not finish within its timeout, {timeout_s:g} s."
    if service.last_fault_s >= began_s:
        message += f" The last cause: a replica {service.last_fault}."
    if waiting := route.waiting_for_gpus:
        # Who holds them is not for a caller, who may be of another team.
        message += f" It lacks GPUs: {waiting} of the replicas that it needs are waiting for them."
        return ApiError(504, message, code="no_free_gpus")
    return ApiError(504, message, code="timeout")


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
