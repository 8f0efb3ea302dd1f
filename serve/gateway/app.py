"""The gateway's two ports: inference and health in public, load on the admin port."""

import secrets
import time
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.types import ASGIApp

from serve.api.app import model_card, openai_app, with_inference
from serve.gateway.admission import find_key, offered_digest, require_key
from serve.gateway.metrics import OutcomeMetrics
from serve.gateway.proxy import Proxy
from serve.gateway.router import Router
from serve.protocol import LoadReport


def public_app(router: Router, proxy: Proxy) -> ASGIApp:
    app = openai_app("Headrace gateway")
    created = int(time.time())

    @app.get("/health")
    @app.get("/v2/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/ready")
    @app.get("/v2/health/ready")
    async def ready() -> dict[str, bool]:
        router.require_table()
        return {"ready": True}

    @app.get("/v1/models")
    @app.get("/openai/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        routes = router.models(request.headers.get("host", ""))
        digest = offered_digest(request.headers)
        names = [name for name, route in routes.items() if find_key(route, digest)]
        return {"object": "list", "data": [model_card(name, created) for name in names]}

    @app.get("/v1/models/{name:path}")
    @app.get("/openai/v1/models/{name:path}")
    async def model(name: str, request: Request) -> dict[str, Any]:
        route = router.find(request.headers.get("host", ""), name).route
        require_key(route, request.headers)
        name = name if name in (*route.full_names(), *route.adapters) else route.served_name
        return model_card(name, created) | {"name": name, "ready": not route.failure}

    return with_inference(app, proxy.handle)


def admin_app(router: Router) -> FastAPI:
    app = openai_app("Headrace gateway admin")
    boot_id, booted_s = secrets.token_hex(8), time.monotonic()

    def load_report() -> LoadReport:
        now_s = time.monotonic()
        loads = router.loads(now_s), router.canary_loads(now_s)
        return LoadReport(boot_id, now_s - booted_s, *loads)

    @app.get("/load")
    async def load() -> Response:
        return Response(load_report().to_json(), media_type="application/json")

    @app.get("/metrics")
    async def metrics(only: str = "") -> Response:
        """The autoscaler asks for `only=load`, which is far shorter."""
        outcomes = b"" if only == "load" else generate_latest(OutcomeMetrics(router.outcomes))
        return Response(
            load_report().to_text().encode() + outcomes, media_type="text/plain; version=0.0.4"
        )

    @app.get("/first-tokens")
    async def first_tokens() -> Response:
        now_s, services = time.monotonic(), router.outcomes.items()
        recent = {key: took for key, o in services if (took := o.recent_first_tokens(now_s))}
        return Response(orjson.dumps(recent), media_type="application/json")

    return app
