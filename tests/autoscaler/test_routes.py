from autoscaler.fleets.interface import ServiceState
from autoscaler.routes import build_routes
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.spec import ServiceSpec
from tests.testbed.product import manifest


def test_the_oldest_service_owns_a_bare_name_and_tokens_differ():
    states = [ServiceState(ServiceSpec(name, "default", "llama", ""), (), 0) for name in "ab"]
    first, second = build_routes(states, "secret")
    assert (first.owns_bare_name, second.owns_bare_name) == (True, False)
    assert first.token != second.token


def test_routing_annotations_reach_the_route_and_restart_nothing():
    chosen = {"headrace.dev/routing": "least-loaded", "headrace.dev/cache-per-key": "true"}
    services = [
        parse_inference_service(manifest(annotations=annotations)) for annotations in ({}, chosen)
    ]
    routes = build_routes([ServiceState(service, (), 0) for service in services], "")
    assert [(r.by_prefix, r.cache_per_key) for r in routes] == [(True, False), (False, True)]
    assert services[0].revision == services[1].revision
