"""Reads one inference request and writes its response.

This is plain ASGI, not FastAPI, so that a client's disconnect cancels its request at once.
"""

import asyncio
import codecs
import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, ClassVar

import orjson
from starlette.types import Receive, Scope, Send

from headrace_core.logs import request_id
from serve.api.errors import ApiError
from serve.api.paths import KSERVE_PREFIX
from serve.api.sse import encode_event

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
UPLOAD_TIMEOUT_S = 60
MAX_UPLOADING_BYTES = 256 << 20  # of all unfinished bodies, whose API keys are not yet checked
_SMALL_BODY_BYTES = 256 << 10  # such a body is read even when the others have used that up
MAX_JSON_DEPTH = 64
MAX_BRACKETS = 200_000
REQUEST_ID_HEADER = "x-request-id"
_VALID_REQUEST_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
CLIENT_CLOSED_REQUEST = 499  # nginx's code for it
JSON = b"application/json"
EVENT_STREAM = b"text/event-stream"

Header = tuple[bytes, bytes]
Headers = Iterable[Header]
Handler = Callable[["RequestContext"], Awaitable[None]]


class RequestContext:
    """Holds one inference request, and the state of the response to it."""

    _uploading_bytes: ClassVar[int] = 0  # in the whole process

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.path: str = scope["path"].removeprefix(KSERVE_PREFIX)
        self.headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        if not _VALID_REQUEST_ID.fullmatch(self.headers.get(REQUEST_ID_HEADER, "")):
            self.headers[REQUEST_ID_HEADER] = os.urandom(16).hex()
        self.body = b""
        self.log_fields: dict[str, Any] = {}  # added to its line in the request log
        self.status = 0  # as sent; 0 until the response has started
        self.finished = False
        self.write_count = 0
        self.pending_writes = 0  # those that wait for a slow client
        self._error_status = 0
        self._streaming = False
        self._receive = receive
        self._send = send

    @property
    def final_status(self) -> int:
        """Returns the status to log and count: an error's, even one in a stream begun with 200."""
        return self._error_status or self.status or CLIENT_CLOSED_REQUEST

    def json(self) -> dict[str, Any]:
        """Parses the body, anew at each call. Raises a 400 unless it is a JSON object."""
        # Parsing a body of nothing but brackets would hold every other request up for seconds.
        brackets = self.body.count(b"[") + self.body.count(b"{")
        if brackets > MAX_BRACKETS:
            raise ApiError(400, f"The request body has over {MAX_BRACKETS:,} opening brackets.")
        try:
            fields = orjson.loads(self.body.removeprefix(codecs.BOM_UTF8))
        except orjson.JSONDecodeError as error:
            raise ApiError(400, f"The request body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The request body must be a JSON object.")
        if brackets > MAX_JSON_DEPTH and _is_too_deep(fields):
            raise ApiError(400, f"The request body is nested more than {MAX_JSON_DEPTH} deep.")
        return fields

    async def start_response(self, status: int, content_type: bytes, headers: Headers = ()) -> None:
        """Sends the status and the headers. `write` and `end` send the body."""
        self.status = status
        self._streaming = content_type.startswith(EVENT_STREAM)
        all_headers = [
            (b"content-type", content_type),
            (REQUEST_ID_HEADER.encode(), self.headers[REQUEST_ID_HEADER].encode()),
            *headers,
        ]
        if self._streaming:  # the second header tells nginx not to buffer the stream
            all_headers += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        await self._send({"type": "http.response.start", "status": status, "headers": all_headers})

    async def write(self, data: bytes) -> None:
        """Sends part of the body. It waits while the client is behind with reading."""
        self.write_count += 1
        self.pending_writes += 1
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        finally:
            self.pending_writes -= 1

    async def end(self, data: bytes = b"") -> None:
        """Sends the last part of the body."""
        self.finished = True
        await self._send({"type": "http.response.body", "body": data})

    async def send_response(
        self, status: int, body: bytes, content_type: bytes = JSON, headers: Headers = ()
    ) -> None:
        """Sends a complete response that is not a stream."""
        content_length = (b"content-length", b"%d" % len(body))
        await self.start_response(status, content_type, [content_length, *headers])
        await self.end(body)

    async def send_error(self, error: ApiError) -> None:
        """Sends an error as the response, or as the last event of a stream that has started."""
        self._error_status = error.status
        if not self.status:
            headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
            await self.send_response(error.status, error.body(), headers=headers)
        elif self._streaming and not self.finished:
            # The status has been sent; this event is what makes OpenAI's clients raise.
            await self.end(encode_event(error.body()))

    async def run(self, handle: Handler) -> None:
        """Reads the request, runs `handle` on it, and sends any error that either raises."""
        request_id.set(self.headers[REQUEST_ID_HEADER])
        try:
            if await self._read_body():
                await self._run_until_disconnect(handle)
        except ApiError as error:
            await self.send_error(error)
        except Exception:
            log.exception("a request to %s failed", self.path)
            await self.send_error(
                ApiError(500, "The server failed on this request; its log says why.")
            )

    async def _read_body(self) -> bool:
        """Reads the body within its limits. Returns false if the client disconnected first."""
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()
        body = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                while (message := await self._receive())["type"] == "http.request":
                    body += message["body"]
                    RequestContext._uploading_bytes += len(message["body"])
                    if len(body) > MAX_BODY_BYTES:
                        raise _too_large()
                    if not message.get("more_body"):
                        self.body = bytes(body)
                        return True
                    over_limit = RequestContext._uploading_bytes > MAX_UPLOADING_BYTES
                    if over_limit and len(body) > _SMALL_BODY_BYTES:
                        reason = "Too many large requests are arriving."
                        raise ApiError(429, reason, headers={"retry-after": "1"})
        except TimeoutError:
            reason = f"The request took over {UPLOAD_TIMEOUT_S} s to arrive."
            raise ApiError(408, reason, headers={"connection": "close"}) from None
        finally:
            RequestContext._uploading_bytes -= len(body)
        return False

    async def _run_until_disconnect(self, handle: Handler) -> None:
        """Runs `handle`, and cancels it if the client disconnects before the response has ended."""

        async def cancel_on_disconnect() -> None:
            await self._receive()  # all that can follow the body is a disconnect
            if not self.finished:
                cancel_scope.reschedule(0)

        try:
            # A timeout without a deadline is asyncio's way to cancel just one block of a task.
            async with asyncio.timeout(None) as cancel_scope:
                watcher = asyncio.create_task(cancel_on_disconnect())
                try:
                    await handle(self)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not cancel_scope.expired():
                raise


def _too_large() -> ApiError:
    return ApiError(413, f"The request body is over {MAX_BODY_BYTES >> 20} MiB.")


def _is_too_deep(fields: dict[str, Any]) -> bool:
    """Returns whether any object or array is left after descending `MAX_JSON_DEPTH` levels."""
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        contents = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [
            child for children in contents for child in children if type(child) in (dict, list)
        ]
    return bool(level)
