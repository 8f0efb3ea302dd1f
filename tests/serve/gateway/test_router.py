import pytest

from serve.api.errors import ApiError
from serve.gateway.memory_budget import MemoryBudget
from serve.gateway.router import Router
from serve.protocol import RouteTable
from tests.serve.gateway.queues import enqueue, route


def test_a_request_is_matched_by_host_then_qualified_name_then_served_name():
    router = Router(10, MemoryBudget(1 << 30))
    routes = [
        route(name="one", served_name="llama"),
        route(name="two", namespace="team", served_name="llama", owns_bare_name=False),
        route(name="one", namespace="team"),
        route(name="thief", served_name="team/two"),
    ]
    router.update(RouteTable(version="1", routes=routes), 0)

    def service_for(host, model):
        return router.find(host, model).queue.route.name

    assert service_for("localhost:8080", "llama") == "one"
    assert service_for("localhost", "team/two") == "two"
    assert service_for("Two-Predictor.team.svc.cluster.local:80", "llama") == "two"
    assert service_for("two-predictor.team", None) == "two"
    assert service_for("two-predictor", "llama") == "two"
    with pytest.raises(ApiError, match="Several namespaces"):
        service_for("one-predictor", "llama")
    with pytest.raises(ApiError, match="does not exist"):
        service_for("localhost", "two")


def test_requests_that_wait_for_a_deleted_service_are_rejected():
    router = Router(10, MemoryBudget(1 << 30))
    router.update(RouteTable(version="1", routes=[route()]), 0)
    (request,) = enqueue(router.find("", "demo").queue, 1)
    router.update(RouteTable(version="2", routes=[]), 1)
    assert request.failure == "it was deleted"
