"""Builds the ASGI application that the gateway and the replicas share."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace_core.logs import wants_json, write_json
from serve.api.apis import find_api
from serve.api.errors import ApiError
from serve.api.paths import KSERVE_PREFIX
from serve.api.request_context import JSON, Handler, RequestContext


def openai_app(title: str) -> FastAPI:
    """Returns a FastAPI application all of whose errors have OpenAI's shape."""
    app = FastAPI(title=title, openapi_url=None, redirect_slashes=False)

    @app.exception_handler(ApiError)
    async def send_api_error(request: Request, error: ApiError) -> Response:
        return Response(error.body(), error.status, error.headers, JSON.decode())

    @app.exception_handler(HTTPException)
    async def send_routing_error(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if found := find_api(path.removeprefix(KSERVE_PREFIX)):
            api, method = found
            body = api.error_body(ApiError(405, f"Use {method}."))
            return Response(body, 405, {"allow": method}, JSON.decode())
        message = f"{error.detail}: {request.method} {path[:200]}"
        return await send_api_error(request, ApiError(error.status_code, message))

    return app


def with_inference(app: FastAPI, handle: Handler) -> ASGIApp:
    """Sends inference requests to `handle`, bypassing FastAPI, and all others to `app`."""
    logs_requests = wants_json()

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].rstrip("/") or "/"  # not every client follows a redirect
        api, method = find_api(scope["path"].removeprefix(KSERVE_PREFIX)) or (None, "")
        if not api or method != scope["method"]:
            await app(scope, receive, send)
            return
        ctx = RequestContext(api, scope, receive, send)
        started_s = time.monotonic()
        await ctx.run(handle)
        if logs_requests:
            write_json(
                "info",
                __name__,
                "request",
                path=ctx.path,
                status=ctx.final_status,
                seconds=round(time.monotonic() - started_s, 4),
                **ctx.log_fields,
            )

    return dispatch


def model_card(name: str, created: int, context_tokens: int) -> dict[str, Any]:
    """Returns a model's entry in `GET /v1/models`."""
    card = {"id": name, "object": "model", "created": created, "owned_by": "headrace"}
    return card | {"max_model_len": context_tokens or None}
