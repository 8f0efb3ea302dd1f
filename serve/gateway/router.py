"""Finds the service that a request is for, by its Host header or by its model name."""

import asyncio
import math
from dataclasses import dataclass, field
from functools import cached_property

from serve.api.errors import ApiError, model_not_found
from serve.gateway.memory_budget import Account, MemoryBudget
from serve.gateway.metrics import ServiceMetrics
from serve.gateway.poison import Quarantine
from serve.gateway.queue import ServiceQueue
from serve.protocol import LoadCounters, Route, RouteTable


@dataclass(eq=False)
class Service:
    """All that a gateway keeps of one service."""

    queue: ServiceQueue
    quarantine: Quarantine = field(default_factory=Quarantine)
    last_fault: str = ""  # what last went wrong with a replica, for a request that times out
    last_fault_s: float = -math.inf
    has_metrics: bool = False

    @cached_property
    def metrics(self) -> ServiceMetrics:
        """Its metrics, which exist only from its first request on."""
        self.has_metrics = True
        return ServiceMetrics()

    def record_fault(self, fault: str, now_s: float) -> None:
        self.last_fault, self.last_fault_s = fault, now_s


class Router:
    """Holds a `Service` for each route of the latest route table."""

    def __init__(self, max_waiting: int, budget: MemoryBudget) -> None:
        self.version = ""  # of the route table
        self.has_table = asyncio.Event()
        self.services: dict[str, Service] = {}  # by `namespace/name`
        self.budget = budget
        self._max_waiting = max_waiting
        self._by_host_and_namespace: dict[str, dict[str, Service]] = {}
        self._by_model_name: dict[str, Service] = {}
        self._key_digests: set[str] = set()
        self._all_need_keys = False

    def update(self, table: RouteTable, now_s: float) -> None:
        """Applies a new route table, and fails the waiting requests of services that it lacks."""
        previous, self.services = self.services, {}
        for route in table.routes:
            service = previous.pop(route.key, None)
            if not service:
                service = Service(ServiceQueue(route, now_s, self._max_waiting))
            elif service.queue.route != route:
                service.queue.update(route, now_s)
            self.services[route.key] = service
        for service in previous.values():
            gone = {"endpoints": (), "draining": (), "failure": "it was deleted"}
            service.queue.update(service.queue.route.model_copy(update=gone), now_s)
        self._build_indexes()
        self._key_digests = {key.digest for route in table.routes for key in route.keys or ()}
        self._all_need_keys = bool(table.routes) and all(r.keys is not None for r in table.routes)
        self.budget.protects_keys = bool(self._key_digests)
        self.version = table.version
        self.has_table.set()

    def find(self, host: str, model: str | None) -> Service:
        """Returns the service that the Host header names, or else `model`."""
        self.require_table()
        if service := self.find_by_host(host):
            return service
        if not model:
            raise ApiError(400, "model is missing; GET /v1/models lists the names.", param="model")
        if service := self._by_model_name.get(model):
            return service
        raise model_not_found(model)

    def find_by_host(self, host: str) -> Service | None:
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

    def may_admit(self, key_digest: str) -> bool:
        """Returns whether any service would take a request with this key, or without one."""
        return not self._all_need_keys or key_digest in self._key_digests

    def upload_account(self, key_digest: str) -> Account:
        """Returns whom a body is charged to while it arrives. A wrong key is as good as none."""
        return Account(key_digest if key_digest in self._key_digests else "")

    def models(self, host: str) -> dict[str, Route]:
        """Returns the models and adapters on offer at this host, each by its shortest name."""
        self.require_table()
        if service := self.find_by_host(host):
            return dict.fromkeys(service.queue.route.full_names().values(), service.queue.route)
        routes = {}
        for service in self.services.values():
            route = service.queue.route
            for full_name, bare_name in route.full_names().items():
                owns_bare_name = self._by_model_name.get(bare_name) is service
                routes[bare_name if owns_bare_name else full_name] = route
        return routes

    def require_table(self) -> None:
        """Raises a 503 until the first route table has come."""
        if not self.has_table.is_set():
            raise ApiError(503, "The gateway is starting.", headers={"retry-after": "1"})

    def dispatch(self, now_s: float) -> None:
        """Gives waiting requests the capacity that time frees, as in a slow start."""
        for service in self.services.values():
            service.queue.dispatch(now_s)

    def loads(self, now_s: float) -> dict[str, LoadCounters]:
        return {key: service.queue.load(now_s) for key, service in self.services.items()}

    def canary_loads(self, now_s: float) -> dict[str, LoadCounters]:
        loads = ((key, service.queue.canary_load(now_s)) for key, service in self.services.items())
        return {key: load for key, load in loads if load}

    def metrics(self) -> dict[str, ServiceMetrics]:
        return {key: s.metrics for key, s in self.services.items() if s.has_metrics}

    def _build_indexes(self) -> None:
        routes = [(service.queue.route, service) for service in self.services.values()]
        self._by_host_and_namespace = {}
        for route, service in routes:
            self._by_host_and_namespace.setdefault(route.host, {})[route.namespace] = service
        # Full names come first, or a served name with a slash could take another's traffic.
        self._by_model_name = {
            name: service for route, service in routes for name in route.full_names()
        }
        for route, service in routes:  # oldest first, so the oldest service gets a contested name
            if route.owns_bare_name:
                self._by_model_name.setdefault(route.served_name, service)
            if route.claims_adapter_names:
                for adapter in route.adapters:
                    self._by_model_name.setdefault(adapter, service)
