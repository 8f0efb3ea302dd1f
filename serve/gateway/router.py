"""The services that a gateway knows, and which of them a request is for."""

from collections import defaultdict

from serve.api.errors import ApiError, model_not_found
from serve.gateway.metrics import Outcomes
from serve.gateway.queue import ServiceQueue
from serve.protocol import LoadCounters, Route, RouteTable


class Router:
    def __init__(self, max_waiting: int) -> None:
        self.version = ""  # of the table; empty until the first
        self.queues: dict[str, ServiceQueue] = {}
        self.outcomes = defaultdict[str, Outcomes](
            Outcomes
        )  # of the services that have had requests
        self._max_waiting = max_waiting
        self._by_host: dict[str, dict[str, ServiceQueue]] = {}
        self._by_name: dict[str, ServiceQueue] = {}

    def update(self, table: RouteTable, now_s: float) -> None:
        previous, self.queues = self.queues, {}
        for route in table.routes:
            if (queue := previous.pop(route.key, None)) and queue.route != route:
                queue.update(route, now_s)
            self.queues[route.key] = queue or ServiceQueue(route, now_s, self._max_waiting)
        for queue in previous.values():
            self.outcomes.pop(queue.route.key, None)
            gone = {"endpoints": (), "failure": "it was deleted"}
            queue.update(queue.route.model_copy(update=gone), now_s)
        queues = self.queues.values()
        self._by_host = {}
        for queue in queues:
            self._by_host.setdefault(queue.route.host, {})[queue.route.namespace] = queue
        # Full names come first, or a served name with a slash could take another's traffic.
        self._by_name = {name: queue for queue in queues for name in queue.route.full_names()}
        for queue in queues:  # the oldest first
            route = queue.route
            own = (route.served_name,) * route.owns_bare_name
            for name in own + route.adapters * route.claims_adapter_names:
                self._by_name.setdefault(name, queue)
        self.version = table.version

    def find(self, host: str, model: object) -> ServiceQueue:
        self.require_table()
        if model is not None and not isinstance(model, str):
            raise ApiError(400, "model must be a string.", param="model")
        if queue := self._at_host(host):
            return queue
        if not model:
            raise ApiError(400, "model is missing; GET /v1/models lists the names.", param="model")
        if queue := self._by_name.get(model):
            return queue
        raise model_not_found(model)

    def models(self, host: str) -> dict[str, Route]:
        """By the names to ask for."""
        self.require_table()
        if queue := self._at_host(host):
            return dict.fromkeys(queue.route.full_names().values(), queue.route)
        return {
            bare if self._by_name.get(bare) is queue else full: queue.route
            for queue in self.queues.values()
            for full, bare in queue.route.full_names().items()
        }

    def require_table(self) -> None:
        if not self.version:
            raise ApiError(503, "The gateway is starting.", headers={"retry-after": "1"})

    def loads(self, now_s: float) -> dict[str, LoadCounters]:
        return {key: queue.load(now_s) for key, queue in self.queues.items()}

    def canary_loads(self, now_s: float) -> dict[str, LoadCounters]:
        return {key: load for key, q in self.queues.items() if (load := q.canary_load(now_s))}

    def _at_host(self, host: str) -> ServiceQueue | None:
        name, _, rest = host.partition(":")[0].lower().partition(".")
        namesakes = self._by_host.get(name, {}) if name else {}
        if rest or not namesakes:
            return namesakes.get(rest.partition(".")[0])
        # A caller in the service's own namespace may leave it out, and we cannot see which it is.
        if len(namesakes) > 1:
            raise ApiError(400, f"Several namespaces have {name}; call {name}.NAMESPACE.")
        return next(iter(namesakes.values()))
