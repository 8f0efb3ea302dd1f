"""The autoscaler's port: routes for gateways, and status for people."""

import hmac
from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException, Response

from autoscaler.control import Controller
from autoscaler.fleet import ServiceState
from autoscaler.policy.observation import Decision, Traffic
from autoscaler.routes import traffic_shares
from autoscaler.sizer import Sizer

_POLL_S = 5


def admin_app(controller: Controller) -> FastAPI:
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
        if table := await controller.board.other_than(after, _POLL_S):
            return Response(table.model_dump_json(), media_type="application/json")
        return Response(status_code=204)

    @app.get("/status")
    async def status() -> list[dict[str, Any]]:
        await ready()
        return [_describe(s, controller.sizers.get(s.service.key)) for s in controller.states]

    return app


def _describe(state: ServiceState, sizer: Sizer | None) -> dict[str, Any]:
    service = state.service
    sizing = sizer and sizer.sizing
    decision = sizing.total if sizing else Decision(state.size, "no decision yet")
    traffic = sizer.whole.traffic if sizer else Traffic()
    # When a refused edit closes a service, the first already quotes the second.
    also = "" if state.problem in state.access.problem else state.problem
    problem = "; ".join(filter(None, [state.access.problem, also]))
    replica_notes = (note for replica in state.replicas for note in replica.status.notes)
    return {
        "name": service.name,
        "namespace": service.namespace,
        "served_name": service.served_name,
        "scale_metric": service.scaling.metric,
        "scale_target": service.scaling.target,
        "ready": len(state.ready),
        "starting": len(state.starting),
        "draining": sum(replica.draining for replica in state.replicas),
        "desired": decision.replicas if state.steered else state.size,
        "running": round(traffic.running),
        "queued": round(traffic.waiting),
        "reason": f"{decision.reason}; {problem}" if problem else decision.reason,
        "problem": problem,
        "keys": None if state.access.keys is None else len(state.access.keys),
        "latest_revision": state.lineup.latest,
        "rolled_out_revision": state.lineup.history.rolled_out,
        "traffic": [
            {"revision": revision, "percent": percent}
            for revision, percent in traffic_shares(state).items()
        ],
        "notes": list(dict.fromkeys([*state.notes, *replica_notes])),
        "replicas": [
            {"id": replica.id, "revision": replica.revision, "url": replica.url}
            | replica.status.model_dump(exclude={"notes"})
            for replica in state.replicas
        ],
    }
