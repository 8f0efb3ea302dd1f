"""Relays a replica's answer to the client, and keeps what another replica needs to continue it."""

from collections.abc import Callable

import aiohttp

from serve.api.errors import ApiError
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.gateway.admission import Admitted
from serve.gateway.memory_budget import Reservation
from serve.gateway.stream_state import PlainStream, ResumableStream
from serve.protocol import RESUMABLE_HEADER
from serve.upstream import UpstreamDisconnected, client_headers, complete_events

_MAX_UNCOUNTED_BYTES = 16 << 10  # a request's own reservation has room for so small an answer
_EVENT_STREAM = EVENT_STREAM.decode()


class ServerError(Exception):
    """The replica answered with a server error that another might not have."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


class Answer:
    """One client's answer, to which several attempts may contribute.

    `on_progress` is called when an attempt first gives some of a good answer.
    """

    def __init__(
        self,
        ctx: RequestContext,
        admitted: Admitted,
        reservation: Reservation,
        on_progress: Callable[[], None],
    ) -> None:
        self.stream: ResumableStream | None = None
        self.made_progress = False  # in the current attempt
        self.on_progress = on_progress
        self._ctx, self._reservation = ctx, reservation
        self._wants_token_ids, self._meter = admitted.wants_token_ids, admitted.meter

    async def relay(self, response: aiohttp.ClientResponse) -> None:
        """Relays one attempt's response. Raises `ServerError` if another attempt may do better."""
        if response.status == 200 and response.content_type == _EVENT_STREAM:
            await self._relay_stream(response)
            return
        size_bytes = response.content_length or 0
        is_large = size_bytes > _MAX_UNCOUNTED_BYTES and response.status == 200
        # It is held whole, so that a break in its middle can be retried: as read, and as joined.
        if is_large and not self._ctx.status and not self._reservation.grow(2 * size_bytes):
            await self._relay_in_parts(response, size_bytes)
        else:
            await self._relay_whole(response)

    async def _relay_whole(self, response: aiohttp.ClientResponse) -> None:
        """Relays an answer that is not a stream, which includes every error status."""
        status, body = response.status, await response.read()
        if status >= 500 and status != 501:  # what one replica does not implement, none does
            raise ServerError(ApiError.from_body(status, body))
        if self._ctx.status:  # the client's stream has begun, so this must become an error event
            error = ApiError.from_body(status, body)
            raise stream_cut(f"The answer cannot be resumed: {error}") if self.stream else error
        if status == 200:
            self._meter.read_body(body)
            self._record_progress()
        await self._ctx.send_response(status, body, *client_headers(response))

    async def _relay_in_parts(self, response: aiohttp.ClientResponse, size_bytes: int) -> None:
        """Relays an answer for which there is no memory as it comes, so it cannot be retried."""
        content_type, headers = client_headers(response)
        self._record_progress()
        content_length = b"content-length", b"%d" % size_bytes
        await self._ctx.start_response(200, content_type, [content_length, *headers])
        while part := await response.content.readany():
            await self._ctx.write(part)
        await self._ctx.end()

    async def _relay_stream(self, response: aiohttp.ClientResponse) -> None:
        ctx = self._ctx
        if kept_tokens := response.headers.get(RESUMABLE_HEADER):
            self.stream = self.stream or ResumableStream(self._meter, self._wants_token_ids)
            self.stream.keep_tokens(int(kept_tokens))
        stream = self.stream or PlainStream(ctx.api, self._meter)
        async for events in complete_events(response):
            if ctx.finished:
                continue  # reading to the end lets the connection be reused
            if output := stream.feed(events):
                if not self.made_progress:
                    self._record_progress()
                    if not ctx.status:  # as late as this, so that an error before keeps its status
                        await ctx.start_response(200, *client_headers(response))
                self._meter.count_sent(output)
                if stream.complete:
                    await ctx.end(output)
                else:
                    await ctx.write(output)
            if stream.server_error:
                raise ServerError(stream.server_error)
        if not ctx.finished:
            if not (self.made_progress and stream.may_end):
                raise UpstreamDisconnected("the stream ended early")
            await ctx.end()

    def _record_progress(self) -> None:
        self.made_progress = self._meter.has_answer = True
        self.on_progress()


def stream_cut(message: str) -> ApiError:
    return ApiError(502, message, code="stream_cut")
