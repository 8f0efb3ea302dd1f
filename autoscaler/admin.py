"""The autoscaler's port: routes for gateways, and status, metrics and the dashboard."""

import hmac
from pathlib import Path
from typing import Annotated, Any

import orjson
from fastapi import FastAPI, Header, HTTPException, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import generate_latest

from autoscaler.loop import ControlLoop
from autoscaler.observability.history import KEPT_S
from autoscaler.observability.metrics import AutoscalerMetrics
from autoscaler.observability.recorder import Recorder
from autoscaler.observability.status import describe

_POLL_S = 5
_PAGE = Path(__file__).parent / "observability" / "dashboard"


def admin_app(controller: ControlLoop, recorder: Recorder, log_folder: Path | None) -> FastAPI:
    app = FastAPI(title="Headrace autoscaler", openapi_url=None)

    @app.get("/health")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/ready")
    async def ready() -> dict[str, bool]:
        if not controller.board.table:
            raise HTTPException(503, "the autoscaler is starting")
        return {"ready": True}

    @app.get("/routes")
    async def routes(after: str = "", authorization: Annotated[str, Header()] = "") -> Response:
        if not hmac.compare_digest(authorization.encode(), f"Bearer {controller.token}".encode()):
            raise HTTPException(401, "the token is wrong")
        if table := await controller.board.wait_for_change(after, _POLL_S):
            return Response(table.model_dump_json(), media_type="application/json")
        return Response(status_code=204)

    @app.get("/status")
    async def status() -> list[dict[str, Any]]:
        await ready()
        return [describe(s, controller.sizers.get(s.service.key)) for s in controller.states]

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(AutoscalerMetrics(controller, recorder))
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/history/{namespace}/{name}")
    async def history(namespace: str, name: str, seconds: float = KEPT_S) -> Response:
        if not (found := recorder.histories.get(f"{namespace}/{name}")):
            raise HTTPException(404, "there is no such service")
        return Response(orjson.dumps(found.last(seconds)), media_type="application/json")

    @app.get("/logs")
    async def logs() -> dict[str, Path | None]:
        """Where `headrace logs` finds them on this machine."""
        return {"folder": log_folder}

    @app.get("/")
    async def dashboard() -> Response:
        # Whatever a name or a reason holds, the page runs no script but its own.
        policy = {"content-security-policy": "default-src 'self'; img-src 'self' data:"}
        return FileResponse(_PAGE / "index.html", headers=policy)

    app.mount("/static", StaticFiles(directory=_PAGE))
    return app
