import asyncio

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from autoscaler.fleets.interface import ServiceState
from autoscaler.load import LoadReader, traffic_between
from autoscaler.policy.observation import Traffic
from autoscaler.routes import build_routes
from manifests.kinds.inference_service.interpret import parse_service
from manifests.spec import ServiceSpec
from serve.protocol import LoadCounters, LoadReport
from tests.testbed.product import manifest


def report(uptime_s, boot_id="a", **load):
    return LoadReport(boot_id, uptime_s, {"n/s": LoadCounters(**load)})


def test_counters_become_rates_by_the_gateway_s_clock():
    before, after = report(10, arrivals=5), report(14, arrivals=25, running_seconds=12, running=2)
    assert traffic_between(before, after) == {"n/s": Traffic(5, mean_running=3, running=2)}


def test_a_restarted_gateway_gives_its_gauges_and_no_false_rates():
    before, after = report(10, arrivals=5), report(90, "b", arrivals=900, running=2)
    assert traffic_between(before, after) == {"n/s": Traffic(mean_running=2, running=2)}


async def test_gateways_add_up_and_one_that_hangs_does_not_hide_the_rest():
    async def metrics(request):
        if request.match_info["gateway"] == "hung":
            await asyncio.Future()
        return web.Response(text=report(1, running=3).to_text())

    app = web.Application()
    app.router.add_get("/{gateway}/metrics", metrics)
    async with Server(app) as server, aiohttp.ClientSession() as session:
        urls = [str(server.make_url(path)) for path in ("/a", "/hung", "/b")]
        reading = await LoadReader(session).read(urls)
    assert (reading.traffic["n/s"].running, reading.metrics_complete) == (6, False)


async def test_a_reading_has_only_the_services_with_traffic():
    reports = [
        LoadReport("a", 1, {"n/idle": LoadCounters(7), "n/brief": LoadCounters(7)}),
        LoadReport(
            "a", 2, {"n/idle": LoadCounters(7), "n/brief": LoadCounters(9), "n/new": LoadCounters()}
        ),
    ]

    async def metrics(request):
        return web.Response(text=reports.pop(0).to_text())

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    async with Server(app) as server, aiohttp.ClientSession() as session:
        reader, urls = LoadReader(session), [str(server.make_url(""))]
        assert (await reader.read(urls)).traffic == {}
        assert (await reader.read(urls)).traffic == {"n/brief": Traffic(arrivals_per_s=2)}


def test_the_oldest_service_owns_a_bare_name_and_tokens_differ():
    states = [ServiceState(ServiceSpec(name, "default", "llama", ""), (), 0) for name in "ab"]
    first, second = build_routes(states, "secret")
    assert (first.owns_bare_name, second.owns_bare_name) == (True, False)
    assert first.token != second.token


def test_routing_annotations_reach_the_route_and_restart_nothing():
    chosen = {"headrace.dev/routing": "least-loaded", "headrace.dev/cache-per-key": "true"}
    services = [parse_service(manifest(annotations=annotations)) for annotations in ({}, chosen)]
    routes = build_routes([ServiceState(service, (), 0) for service in services], "")
    assert [(r.by_prefix, r.cache_per_key) for r in routes] == [(True, False), (False, True)]
    assert services[0].revision == services[1].revision


def test_a_report_read_with_the_one_before_it_has_every_change_and_forgets_the_rest():
    known = {}
    for services in (
        {"n/a": LoadCounters(1), "n/b": LoadCounters(2), "n/c": LoadCounters()},
        {"n/b": LoadCounters(2), "n/a": LoadCounters(1, waiting=3)},
    ):
        report = LoadReport("boot", 1.0, services, {"n/a": LoadCounters(1)})
        assert LoadReport.from_text(report.to_text(), known) == report
        assert len(known) == len(services)
