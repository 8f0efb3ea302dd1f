"""The route table that gateways long-poll."""

import asyncio
import hashlib
import hmac
from collections.abc import Sequence
from contextlib import suppress

from autoscaler.fleet import ServiceState
from manifests.kube.names import predictor_name
from serve.wire import Endpoint, Route, RouteTable


def replica_token(install_token: str, service_key: str) -> str:
    """What a service's replicas expect from a gateway. It opens no other service."""
    return hmac.new(install_token.encode(), service_key.encode(), "sha256").hexdigest()


def build_routes(states: Sequence[ServiceState], install_token: str) -> tuple[Route, ...]:
    """`states` are oldest first, which decides who owns a name that several claim."""
    owners: dict[str, str] = {}
    routes = []
    for state in states:
        service = state.service
        # An edit that renames the model takes effect when a replica knows the new name.
        known = [replica.status.served_name or service.served_name for replica in state.ready]
        served_name = (
            known[0] if known and service.served_name not in known else service.served_name
        )
        if state.bare_name_allowed:
            owners.setdefault(served_name, service.key)
        endpoints = tuple(
            Endpoint(id=r.id, url=r.url, revision=r.revision, capacity=r.status.capacity)
            for r in state.ready
            if not r.status.stalled and r.status.served_name in ("", served_name)
        )
        failure = state.problem if state.hopeless and not endpoints else ""
        if service.stopped:
            endpoints, failure = (), "it is stopped"
        route = Route(
            namespace=service.namespace,
            name=service.name,
            served_name=served_name,
            host=predictor_name(service.name),
            owns_bare_name=owners.get(served_name) == service.key,
            token=replica_token(install_token, service.key),
            timeout_s=service.timeout_s,
            target=service.scaling.target,
            hard_limit=service.container_concurrency,
            endpoints=endpoints,
            starting=len(state.starting),
            failure=failure,
        )
        routes.append(route)
    return tuple(routes)


class RouteBoard:
    def __init__(self) -> None:
        self.table: RouteTable | None = None
        self._changed = asyncio.Event()

    def publish(self, routes: tuple[Route, ...]) -> None:
        if self.table and self.table.routes == routes:
            return
        # The version is a hash, so every autoscaler gives the same table the same one.
        text = "".join(route.model_dump_json() for route in routes)
        self.table = RouteTable(
            version=hashlib.sha256(text.encode()).hexdigest()[:16], routes=routes
        )
        self.release()

    def release(self) -> None:
        """Ends the polls that are waiting."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def other_than(self, version: str, wait_s: float) -> RouteTable | None:
        if not self.table or self.table.version == version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), wait_s)
        return self.table if self.table and self.table.version != version else None
