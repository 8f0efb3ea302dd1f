"""One inference request and its answer, over plain ASGI so that a hang-up is seen at once."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, ClassVar, Protocol

import orjson
from starlette.types import Receive, Scope, Send

from headrace_core.logs import request_id
from serve.api.errors import ApiError
from serve.api.paths import KSERVE_PREFIX

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
UPLOAD_TIMEOUT_S = 60
MAX_UPLOADING_BYTES = 256 << 20  # of all unfinished bodies, whose keys are not yet checked
_SMALL_BYTES = 256 << 10
MAX_JSON_DEPTH = 64
MAX_BRACKETS = 200_000
REQUEST_ID_HEADER = "x-request-id"
_PLAIN_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
CLIENT_CLOSED_REQUEST = 499  # nginx's code for it
JSON = b"application/json"
EVENT_STREAM = b"text/event-stream"
OUTLET = "headrace.outlet"
DONE = b"data: [DONE]\n\n"

Header = tuple[bytes, bytes]
Headers = Iterable[Header]


class Outlet(Protocol):
    """A server may put one in the scope, for a stream that has begun."""

    def has_room(self) -> bool: ...

    def write_chunk(self, data: bytes) -> None: ...


class RequestContext:
    _uploading_bytes: ClassVar[int] = 0

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.path: str = scope["path"].removeprefix(KSERVE_PREFIX)
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        if not _PLAIN_ID.fullmatch(self.headers.get(REQUEST_ID_HEADER, "")):
            self.headers[REQUEST_ID_HEADER] = os.urandom(16).hex()
        self.body = b""
        self.log_fields: dict[str, Any] = {}  # for its line in the log
        self.error_status = 0  # which may come too late to be the answer's
        self.status = 0  # until the answer has begun
        self.finished = False
        self.writes = self.writing = 0  # so far, and those that wait for the reader
        self._streaming = False
        self._receive, self._send = receive, send
        self._outlet: Outlet | None = scope.get(OUTLET)

    @property
    def outcome(self) -> int:
        return self.error_status or self.status or CLIENT_CLOSED_REQUEST

    def json(self) -> dict[str, Any]:
        # Parsing a body of nothing but these would hold every other request up for seconds.
        if (brackets := self.body.count(b"[") + self.body.count(b"{")) > MAX_BRACKETS:
            raise ApiError(400, f"The request body has over {MAX_BRACKETS:,} opening brackets.")
        try:
            fields = orjson.loads(self.body.removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError as error:
            raise ApiError(400, f"The request body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The request body must be a JSON object.")
        if brackets > MAX_JSON_DEPTH and _too_deep(fields):
            raise ApiError(400, f"The request body is nested more than {MAX_JSON_DEPTH} deep.")
        return fields

    async def start_response(self, status: int, content_type: bytes, headers: Headers = ()) -> None:
        self.status = status
        self._streaming = content_type.startswith(EVENT_STREAM)
        id = REQUEST_ID_HEADER.encode(), self.headers[REQUEST_ID_HEADER].encode()
        sent = [(b"content-type", content_type), id, *headers]
        if self._streaming:  # the second tells nginx not to hold the stream back
            sent += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        await self._send({"type": "http.response.start", "status": status, "headers": sent})

    async def write(self, data: bytes) -> None:
        self.writes += 1
        self.writing += 1
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        finally:
            self.writing -= 1

    def can_write_at_once(self) -> bool:
        return not self.finished and self._outlet is not None and self._outlet.has_room()

    def write_at_once(self, data: bytes) -> None:
        assert self._outlet
        self.writes += 1
        self._outlet.write_chunk(data)

    async def end(self, data: bytes = b"") -> None:
        self.finished = True
        await self._send({"type": "http.response.body", "body": data})

    async def send_response(
        self, status: int, body: bytes, content_type: bytes = JSON, headers: Headers = ()
    ) -> None:
        await self.start_response(
            status, content_type, [(b"content-length", b"%d" % len(body)), *headers]
        )
        await self.end(body)

    async def send_error(self, error: ApiError) -> None:
        self.error_status = error.status
        if not self.status:
            headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
            await self.send_response(error.status, error.body(), headers=headers)
        elif self._streaming and not self.finished:
            # The status is long gone; this event is what makes OpenAI's clients raise.
            await self.end(b"data: " + error.body() + b"\n\n")

    async def run(self, handle: Callable[["RequestContext"], Awaitable[None]]) -> None:
        """Reads the request, then runs `handle` until it is done or the client has gone."""
        request_id.set(self.headers[REQUEST_ID_HEADER])
        try:
            if await self._read_body():
                await self._until_hang_up(handle)
        except ApiError as error:
            await self.send_error(error)
        except Exception:
            log.exception("a request to %s failed", self.path)
            await self.send_error(
                ApiError(500, "The server failed on this request; its log says why.")
            )

    async def _read_body(self) -> bool:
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
                    if (
                        RequestContext._uploading_bytes > MAX_UPLOADING_BYTES
                        and len(body) > _SMALL_BYTES
                    ):
                        raise ApiError(
                            429,
                            "Too many large requests are arriving.",
                            headers={"retry-after": "1"},
                        )
        except TimeoutError:
            late = f"The request took over {UPLOAD_TIMEOUT_S} s to arrive."
            raise ApiError(408, late, headers={"connection": "close"}) from None
        finally:
            RequestContext._uploading_bytes -= len(body)
        return False

    async def _until_hang_up(self, handle: Callable[["RequestContext"], Awaitable[None]]) -> None:
        async def watch() -> None:
            await self._receive()  # all that can follow the body is a disconnect
            if not self.finished:
                hang_up.reschedule(0)

        try:
            async with asyncio.timeout(None) as hang_up:
                watcher = asyncio.create_task(watch())
                try:
                    await handle(self)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not hang_up.expired():
                raise


def _too_large() -> ApiError:
    return ApiError(413, f"The request body is over {MAX_BODY_BYTES >> 20} MiB.")


def _too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        inner = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for children in inner for child in children if type(child) in (dict, list)]
    return bool(level)
