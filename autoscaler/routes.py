"""The route table that gateways long-poll."""

import asyncio
import hashlib
import hmac
from collections.abc import Iterable, Sequence
from contextlib import suppress

from autoscaler.fleets.interface import ServiceState
from autoscaler.replica_plan import ReplicaInfo
from manifests.names import predictor_name
from serve.protocol import Endpoint, Route, RouteTable


def replica_token(install_token: str, service_key: str) -> str:
    """What a service's replicas expect from a gateway. It opens no other service."""
    return hmac.new(install_token.encode(), service_key.encode(), "sha256").hexdigest()


def build_routes(states: Sequence[ServiceState], install_token: str) -> tuple[Route, ...]:
    """`states` are oldest first, which decides who owns a name that several claim."""
    return _settle_names(_route(state, install_token) for state in states)


def _settle_names(routes: Iterable[Route]) -> tuple[Route, ...]:
    """Of those that claim one bare name, the first keeps it."""
    owners: dict[str, Route] = {}
    return tuple(
        route.model_copy(update={"owns_bare_name": False})
        if route.owns_bare_name and owners.setdefault(route.served_name, route) is not route
        else route
        for route in routes
    )


def _route(state: ServiceState, install_token: str) -> Route:
    service, traffic_split = state.service, state.traffic_split
    endpoints = tuple(
        Endpoint(
            id=r.id,
            url=r.url,
            revision=r.revision,
            capacity=r.status.capacity,
            weights_digest=r.status.weights_digest,
        )
        for r in _usable(state)
    )
    failure = state.problem if state.unavailable and not endpoints else ""
    if service.stopped:
        endpoints, failure = (), "it is stopped"
    return Route(
        namespace=service.namespace,
        name=service.name,
        served_name=_served_name(state),
        host=predictor_name(service.name),
        owns_bare_name=state.bare_name_allowed,
        token=replica_token(install_token, service.key),
        timeout_s=service.timeout_s,
        target=service.scaling.target,
        hard_limit=service.container_concurrency,
        endpoints=endpoints,
        starting=len(state.starting),
        failure=failure,
        revisions=() if service.stopped else traffic_split.revisions,
        keys=state.access.keys,
        canary_revision=traffic_split.canary,
        canary_percent=_canary_percent(state),
        by_prefix=service.by_prefix,
        cache_per_key=service.cache_per_key,
        adapters=_adapters(state),
        claims_adapter_names=state.bare_name_allowed,
    )


def traffic_shares(state: ServiceState) -> dict[str, int]:
    """The percentage of requests that each revision is meant to have now, the stable one first."""
    traffic_split, percent = state.traffic_split, _canary_percent(state)
    if traffic_split.canary:
        return {traffic_split.stable: 100 - percent, traffic_split.canary: percent}
    serving = traffic_split.history.rolled_out if state.ready else ""
    return {revision: 100} if (revision := serving or traffic_split.stable) else {}


def _served_name(state: ServiceState) -> str:
    """An edit that renames the model takes effect when a stable replica knows the new name."""
    name = state.service.served_name
    known = [r.status.served_name or name for r in state.traffic_split.stable_replicas(state.ready)]
    return known[0] if known and name not in known else name


def _adapters(state: ServiceState) -> tuple[str, ...]:
    """A request may go to any replica, so a new adapter is offered once all of them have it."""
    return tuple(
        name
        for name in state.service.adapters
        # A replica that has not said its name has not been heard from at all.
        if all(name in r.status.adapters or not r.status.served_name for r in _usable(state))
    )


def _usable(state: ServiceState) -> list[ReplicaInfo]:
    names = ("", _served_name(state))
    return [
        r
        for r in state.ready
        if not r.status.stalled
        and r.status.served_name in names
        and r.revision not in state.traffic_split.history.withdrawn
    ]


def _canary_percent(state: ServiceState) -> int:
    """Requests wait for a canary only to wake it. Otherwise the stable revision has them."""
    traffic_split = state.traffic_split
    if not traffic_split.percent or not traffic_split.canary_works:
        return 0
    if any(replica.revision == traffic_split.canary for replica in state.ready):
        return traffic_split.percent * any(
            r.revision == traffic_split.canary for r in _usable(state)
        )
    return traffic_split.percent * (state.service.scaling.min_replicas == 0)


class RouteCache:
    """`build_routes`, at next to no cost for a state that is the same object as last time."""

    def __init__(self, install_token: str) -> None:
        self._token = install_token
        self._states: Sequence[ServiceState] = ()
        self._alone: list[Route] = []  # the route of each, were it the only service
        self._routes: tuple[Route, ...] = ()

    def build(self, states: Sequence[ServiceState]) -> tuple[Route, ...]:
        known = dict(zip(map(id, self._states), self._alone, strict=True))
        alone = [
            known[id(s)] if id(s) in known else build_routes([s], self._token)[0] for s in states
        ]
        self._states = states
        if alone != self._alone:
            self._alone, self._routes = alone, _settle_names(alone)
        return self._routes


class RoutePublisher:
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

    async def wait_for_change(self, version: str, wait_s: float) -> RouteTable | None:
        if not self.table or self.table.version == version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), wait_s)
        return self.table if self.table and self.table.version != version else None
