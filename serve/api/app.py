"""Builds the ASGI application that the gateway and the replicas share."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace_core.logs import wants_json, write_json
from serve.api.errors import ApiError
from serve.api.paths import INFERENCE_PATHS, KSERVE_PREFIX
from serve.api.request_context import JSON, RequestContext


def openai_app(title: str) -> FastAPI:
    """A FastAPI application all of whose errors have OpenAI's shape."""
    app = FastAPI(title=title, openapi_url=None, redirect_slashes=False)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return Response(error.body(), error.status, error.headers, JSON.decode())

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if path.removeprefix(KSERVE_PREFIX) in INFERENCE_PATHS:
            return await refuse(request, ApiError(405, "Use POST.", headers={"allow": "POST"}))
        message = f"{error.detail}: {request.method} {path[:200]}"
        return await refuse(request, ApiError(error.status_code, message))

    return app


def with_inference(app: FastAPI, handle: Callable[[RequestContext], Awaitable[None]]) -> ASGIApp:
    """Sends inference requests to `handle`, past the framework, and all others to `app`."""

    logs_requests = wants_json()

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        posted = scope.get("method") == "POST"
        if posted and scope["path"].removeprefix(KSERVE_PREFIX) in INFERENCE_PATHS:
            ctx, began_s = RequestContext(scope, receive, send), time.monotonic()
            await ctx.run(handle)
            if logs_requests:
                write_json(
                    "info",
                    __name__,
                    "request",
                    path=ctx.path,
                    status=ctx.outcome,
                    seconds=round(time.monotonic() - began_s, 4),
                    **ctx.log_fields,
                )
        else:
            await app(scope, receive, send)

    return dispatch


def model_card(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "headrace"}
