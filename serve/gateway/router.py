"""Finds the service that a request is for, by its Host header or by its model name."""

import asyncio
from collections import defaultdict

from serve.api.errors import ApiError, model_not_found
from serve.gateway.metrics import ServiceMetrics
from serve.gateway.queue import ServiceQueue
from serve.protocol import LoadCounters, Route, RouteTable


class Router:
    """Holds a queue for each service of the latest route table."""

    def __init__(self, max_waiting: int) -> None:
        self.version = ""  # of the route table
        self.has_table = asyncio.Event()
        self.queues: dict[str, ServiceQueue] = {}  # by `namespace/name`
        # Only a service that has had a request has metrics.
        self.service_metrics = defaultdict[str, ServiceMetrics](ServiceMetrics)
        self._max_waiting = max_waiting
        self._by_host_and_namespace: dict[str, dict[str, ServiceQueue]] = {}
        self._by_model_name: dict[str, ServiceQueue] = {}

    def update(self, table: RouteTable, now_s: float) -> None:
        """Applies a new route table, and fails the waiting requests of services that it lacks."""
        previous, self.queues = self.queues, {}
        for route in table.routes:
            queue = previous.pop(route.key, None)
            if not queue:
                queue = ServiceQueue(route, now_s, self._max_waiting)
            elif queue.route != route:
                queue.update(route, now_s)
            self.queues[route.key] = queue
        for key, queue in previous.items():
            self.service_metrics.pop(key, None)
            deleted = queue.route.model_copy(update={"endpoints": (), "failure": "it was deleted"})
            queue.update(deleted, now_s)
        self._build_indexes()
        self.version = table.version
        self.has_table.set()

    def find(self, host: str, model: object) -> ServiceQueue:
        """Returns the queue of the service that the Host header names, or else `model`."""
        self.require_table()
        if model is not None and not isinstance(model, str):
            raise ApiError(400, "model must be a string.", param="model")
        if queue := self._find_by_host(host):
            return queue
        if not model:
            raise ApiError(400, "model is missing; GET /v1/models lists the names.", param="model")
        if queue := self._by_model_name.get(model):
            return queue
        raise model_not_found(model)

    def models(self, host: str) -> dict[str, Route]:
        """Returns the models and adapters on offer at this host, each by its shortest name."""
        self.require_table()
        if queue := self._find_by_host(host):
            return dict.fromkeys(queue.route.full_names().values(), queue.route)
        routes = {}
        for queue in self.queues.values():
            for full_name, bare_name in queue.route.full_names().items():
                owns_bare_name = self._by_model_name.get(bare_name) is queue
                routes[bare_name if owns_bare_name else full_name] = queue.route
        return routes

    def require_table(self) -> None:
        """Raises a 503 until the first route table has come."""
        if not self.has_table.is_set():
            raise ApiError(503, "The gateway is starting.", headers={"retry-after": "1"})

    def loads(self, now_s: float) -> dict[str, LoadCounters]:
        return {key: queue.load(now_s) for key, queue in self.queues.items()}

    def canary_loads(self, now_s: float) -> dict[str, LoadCounters]:
        return {
            key: load for key, queue in self.queues.items() if (load := queue.canary_load(now_s))
        }

    def _build_indexes(self) -> None:
        queues = self.queues.values()
        self._by_host_and_namespace = {}
        for queue in queues:
            route = queue.route
            self._by_host_and_namespace.setdefault(route.host, {})[route.namespace] = queue
        # Full names come first, or a served name with a slash could take another's traffic.
        self._by_model_name = {name: queue for queue in queues for name in queue.route.full_names()}
        for queue in queues:  # oldest first, so the oldest service gets a contested name
            route = queue.route
            if route.owns_bare_name:
                self._by_model_name.setdefault(route.served_name, queue)
            if route.claims_adapter_names:
                for adapter in route.adapters:
                    self._by_model_name.setdefault(adapter, queue)

    def _find_by_host(self, host: str) -> ServiceQueue | None:
        """Matches a Kubernetes Service's DNS name, `NAME[.NAMESPACE[.svc...]][:PORT]`."""
        hostname, _, _port = host.lower().partition(":")
        name, _, domain = hostname.partition(".")
        by_namespace = self._by_host_and_namespace.get(name)
        if not name or not by_namespace:
            return None
        if domain:
            namespace, _, _ = domain.partition(".")
            return by_namespace.get(namespace)
        # A caller in the service's own namespace may leave it out, and we cannot see which it is.
        if len(by_namespace) > 1:
            raise ApiError(400, f"Several namespaces have {name}; call {name}.NAMESPACE.")
        return next(iter(by_namespace.values()))
