"""A replica's HTTP routes."""

import hmac
import time
from typing import Any

from fastapi import Response
from prometheus_client import generate_latest
from starlette.types import ASGIApp

from serve.api.app import model_card, openai_app, with_inference
from serve.api.errors import ApiError, model_not_found
from serve.api.request_context import RequestContext
from serve.protocol import REFUSED_HEADER, TOKEN_HEADER, ReplicaStatus, token_digest
from serve.replica.gang import GangReplica, RankState
from serve.replica.metrics import ReplicaMetrics
from serve.replica.replica import Replica


def replica_app(replica: Replica) -> ASGIApp:
    app = openai_app("Headrace replica")
    served_name, digest = replica.settings.served_name, replica.settings.token_digest
    created = int(time.time())

    def cards() -> dict[str, dict[str, Any]]:
        return {name: model_card(name, created) for name in (served_name, *replica.engine.adapters)}

    async def handle(ctx: RequestContext) -> None:
        offered = ctx.headers.get(TOKEN_HEADER, "")
        if digest and not hmac.compare_digest(token_digest(offered), digest):
            message = "This replica takes requests from its gateway alone."
            raise ApiError(401, message, headers={REFUSED_HEADER: "token"})
        await replica.handle(ctx)

    @app.get("/")
    @app.get("/health")
    @app.get("/v2/health/live")
    async def live() -> dict[str, bool]:
        if replica.phase == "failed":
            raise ApiError(503, f"The replica has failed: {replica.status().cause}")
        return {"live": True}

    @app.get("/ready")
    @app.get("/v2/health/ready")
    async def ready() -> dict[str, bool]:
        await live()
        if replica.phase != "ready":
            raise ApiError(503, f"The replica is {replica.phase}.")
        return {"ready": True}

    @app.get("/pulled")
    async def pulled() -> dict[str, bool]:
        """In a pod, a user's own server is started once this succeeds."""
        if replica.phase in ("pulling", "failed"):
            raise ApiError(503, f"The replica is {replica.phase}.")
        return {"pulled": True}

    @app.get("/drained")
    async def drained() -> dict[str, bool]:
        """And it is stopped once this returns."""
        await replica.drained()
        return {"drained": True}

    @app.get("/status")
    async def status() -> ReplicaStatus:
        return replica.status()

    if isinstance(replica, GangReplica):

        @app.get("/rank")
        async def rank() -> RankState:
            return replica.state()

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(ReplicaMetrics(replica)) + await replica.engine.metrics()
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    @app.get("/openai/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(cards().values())}

    @app.get("/v1/models/{name:path}")
    @app.get("/openai/v1/models/{name:path}")
    @app.get("/v2/models/{name:path}/ready")
    async def model(name: str) -> dict[str, Any]:
        """OpenAI's model object, which KServe's clients also read as a readiness check."""
        if name not in cards():
            raise model_not_found(name)
        return cards()[name] | {"name": name} | await ready()

    return with_inference(app, handle)
