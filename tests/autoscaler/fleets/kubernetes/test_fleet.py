"""Runs the whole operator on a virtual clock, to test when it acts and when it does nothing."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from autoscaler.fleets.kubernetes.fleet import running_fleet
from autoscaler.fleets.kubernetes.resources import CHILD_KINDS, inference_services
from autoscaler.load import LoadReader
from autoscaler.loop import ControlLoop
from headrace_core.kube.client import CONFIG_MAPS, PODS, SECRETS, KubeError, Resource
from manifests import names
from manifests.kinds.inference_service.api_key_sources import API_KEYS_SECRET_ANNOTATION
from serve.protocol import LoadCounters, LoadReport, ReplicaStatus, token_digest
from tests.autoscaler.fleets.kubernetes.fake_api import FakeApi
from tests.autoscaler.objective.timings import timing
from tests.testbed.product import manifest

pytestmark = [pytest.mark.looptime, pytest.mark.heavy]
SERVICES = inference_services(names.KSERVE_GROUP)
LEASE = Resource("coordination.k8s.io/v1", "leases").path(names.SYSTEM_NAMESPACE, names.AUTOSCALER)
KEYED = {"annotations": {API_KEYS_SECRET_ANNOTATION: "keys"}}


class Scene:
    """Holds a cluster with two services: `a`, which has an API key and a ready pod, and `b`.

    One HTTP server plays both that pod's replica and the gateway.
    """

    def __init__(self):
        self.api = FakeApi()
        self.replica_status, self.probe_count = ReplicaStatus(phase="ready"), 0
        self.request_timing = None  # that of a request which ends before each probe
        self.load = {}
        self.port = self.loop = None

    @asynccontextmanager
    async def autoscaler(self):
        """Runs an autoscaler, from when it has published its first routes."""
        async with (
            aiohttp.ClientSession() as session,
            running_fleet(self.api, names.KSERVE_GROUP, session) as fleet,
            asyncio.TaskGroup() as tasks,
        ):
            self.loop = ControlLoop(fleet, LoadReader(session))
            task = tasks.create_task(self.loop.run())
            await self.loop.publisher.wait_for_change("", wait_s=10)
            yield
            task.cancel()

    async def until(self, condition, what, within_s=5):
        clock = asyncio.get_running_loop()
        deadline_s = clock.time() + within_s
        while not condition():
            assert clock.time() < deadline_s, f"waited {within_s} s for {what}"
            await asyncio.sleep(0.1)

    async def writes_during(self, seconds):
        """Returns the paths that are written in the next `seconds`, the Lease's apart."""
        self.api.requests.clear()
        await asyncio.sleep(seconds)
        return [path for method, path in self.api.requests if method != "GET" and path != LEASE]

    async def serve_status(self, request):
        self.probe_count += 1
        status = self.replica_status
        if self.request_timing and "timings" in request.query:
            ended = replace(self.request_timing, ended_s=asyncio.get_running_loop().time())
            status = status.model_copy(update={"timings": (ended,), "capacity": 256})
        return web.json_response(text=status.model_dump_json())

    async def serve_load(self, request):
        uptime_s = asyncio.get_running_loop().time()
        if self.request_timing:
            running = self.request_timing.batch
            self.load = {"n/a": LoadCounters(running=running, running_seconds=running * uptime_s)}
        return web.Response(body=LoadReport("boot", uptime_s, self.load).to_json())

    def put_service(self, name, **fields):
        path = SERVICES.path("n", name)
        status = self.api.objects.get(path, {}).get("status", {})
        self.api.put(path, manifest(name, **fields) | {"status": status})

    def put_key(self, key):
        self.api.put(SECRETS.path("n", "keys"), {"stringData": {"keys": key}})

    def put_pod(self, path, labels, port_name, ready="True"):
        container = {"ports": [{"name": port_name, "containerPort": self.port}]}
        status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": ready}]}
        pod = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
        self.api.put(path, pod | {"status": status})

    def put_replica(self, ready="True"):
        labels = self.deployment("a")["metadata"]["labels"]
        self.put_pod(PODS.path("n", "a-pod"), labels, names.REPLICA_PORT_NAME, ready)

    def give_lease_to(self, holder):
        self.api.put(LEASE, {"spec": {"holderIdentity": holder}})

    def deployment(self, name):
        prefix = CHILD_KINDS["Deployment"].path("n", f"{name}-predictor-")
        return next((o for path, o in self.api.objects.items() if path.startswith(prefix)), None)

    def count(self, name):
        deployment = self.deployment(name)
        return deployment["spec"]["replicas"] if deployment else None

    def status(self, name):
        return self.api.objects[SERVICES.path("n", name)]["status"]

    @property
    def routes(self):
        return self.loop.publisher.table.routes

    @property
    def replica(self):
        return self.loop.states["n/a"].replicas[0]


@asynccontextmanager
async def settled_cluster():
    """Yields a scene that an autoscaler has reconciled and then left.

    It is not a fixture, because the virtual clock runs only inside a test.
    """
    scene, app = Scene(), web.Application()
    app.router.add_get("/status", scene.serve_status)
    app.router.add_get("/load", scene.serve_load)
    async with Server(app) as server:
        scene.port = server.port
        gateway = PODS.path(names.SYSTEM_NAMESPACE, "gateway")
        scene.put_pod(gateway, {names.COMPONENT: names.GATEWAY}, "admin")
        scene.put_key("one")
        scene.put_service("a", metadata=KEYED)
        scene.put_service("b")
        async with scene.autoscaler():
            await scene.until(lambda: scene.count("a") and scene.count("b"), "the Deployments")
            scene.put_replica()
            await scene.until(lambda: scene.status("a").get("readyReplicas"), "a ready replica")
        yield scene


@asynccontextmanager
async def running_scene():
    async with settled_cluster() as scene, scene.autoscaler():
        await asyncio.sleep(3)
        yield scene


def network_policy(name):
    return CHILD_KINDS["NetworkPolicy"].path("n", names.predictor_name(name))


async def test_a_new_autoscaler_s_first_routes_are_complete_and_it_writes_nothing():
    async def slow_secrets(method, path):
        if path == SECRETS.path("n", "keys"):
            await asyncio.sleep(3)

    async with settled_cluster() as scene:
        scene.api.before_request = slow_secrets
        async with scene.autoscaler():
            route = scene.routes[0]
            assert (len(route.endpoints), route.keys[0].digest) == (1, token_digest("one"))
            version = scene.loop.publisher.table.version
            assert await scene.writes_during(130) == []
            assert scene.loop.publisher.table.version == version


def learn_objective(scene):
    annotations = KEYED["annotations"] | {"headrace.dev/slo-tpot": "50ms"}
    scene.put_service("a", metadata={"annotations": annotations})
    scene.request_timing = timing(batch=2)


async def test_a_capacity_is_seldom_written_and_a_new_autoscaler_starts_from_it():
    async with settled_cluster() as scene:
        async with scene.autoscaler():
            learn_objective(scene)
            await scene.until(lambda: "learnt" in scene.status("a"), "a capacity", within_s=60)
            await asyncio.sleep(120)
            assert await scene.writes_during(300) == []
        stored, scene.request_timing = scene.status("a")["learnt"], None
        async with scene.autoscaler():
            assert await scene.writes_during(130) == []
            assert scene.loop.scalers["n/a"].scaling.target == stored["capacity"] != 16

            scene.put_service("a", metadata=KEYED)
            await scene.until(lambda: "learnt" not in scene.status("a"), "it to be dropped")


async def test_a_standby_takes_up_what_the_leader_stores():
    async with settled_cluster() as scene:
        async with scene.autoscaler():
            learn_objective(scene)
            await scene.until(lambda: "learnt" in scene.status("a"), "a capacity", within_s=60)
        scene.request_timing = None
        scene.give_lease_to("another")
        async with scene.autoscaler():
            await asyncio.sleep(2)
            path = SERVICES.path("n", "a")
            status = scene.status("a") | {"learnt": scene.status("a")["learnt"] | {"capacity": 7}}
            scene.api.put(path, scene.api.objects[path] | {"status": status})
            await scene.until(lambda: scene.loop.scalers["n/a"].scaling.target == 7, "the new one")
            assert not scene.loop.fleet.is_leader
            scene.give_lease_to("")
            await scene.until(lambda: scene.loop.fleet.is_leader, "its turn to lead", within_s=60)
            await asyncio.sleep(30)
            assert scene.status("a")["learnt"]["capacity"] == 7


async def test_only_the_service_that_changed_is_read_and_reconciled():
    async with settled_cluster() as scene, aiohttp.ClientSession() as session:
        async with running_fleet(scene.api, names.KSERVE_GROUP, session) as fleet:
            for _ in range(5):
                await asyncio.sleep(0.2)
                await fleet.observe(idle=set())
            assert (await fleet.observe(idle=set())).changed == set()
            scene.put_service("b", maxReplicas=5)
            await asyncio.sleep(0.01)
            assert (await fleet.observe(idle=set())).changed == {"n/b"}
        async with scene.autoscaler():
            await asyncio.sleep(3)
            scene.api.remove(network_policy("b"))
            assert await scene.writes_during(1) == [network_policy("b")]


async def test_a_decision_is_written_when_its_count_changes_and_not_when_its_reason_does():
    async def send_load(concurrency, seconds):
        """Sends requests that take a second each. Returns the writes, and the last reason."""
        writes = []
        for _ in range(seconds):
            total = scene.load.get("n/b", LoadCounters()).arrivals + concurrency
            counters = ("arrivals", "completions", "service_seconds", "running_seconds")
            scene.load["n/b"] = LoadCounters(running=concurrency, **dict.fromkeys(counters, total))
            writes += await scene.writes_during(1)
        return writes, scene.loop.scalers["n/b"].decision.total.reason

    async with running_scene() as scene:
        scene.put_service("b", maxReplicas=3, scaleTarget=1)
        _, first_reason = await send_load(concurrency=20, seconds=15)
        assert (scene.count("b"), scene.loop.states["n/b"].size) == (3, 3)
        writes, second_reason = await send_load(concurrency=40, seconds=10)
        assert writes == [] and second_reason != first_reason


async def test_a_replica_s_load_and_health_are_followed_without_any_event():
    async with running_scene() as scene:
        scene.load["n/a"] = LoadCounters(running=1)
        scene.replica_status = ReplicaStatus(phase="ready", running=5)
        assert await scene.writes_during(3) == []
        assert scene.replica.status.running == 5
        scene.replica_status = ReplicaStatus(phase="ready", running=5, stalled=True)
        await scene.until(lambda: not scene.routes[0].endpoints, "a route without the replica")
        scene.replica_status = ReplicaStatus(phase="draining")
        await scene.until(lambda: not scene.status("a")["readyReplicas"], "a new status", 2)


async def test_a_rotated_key_reaches_the_routes_of_an_idle_service():
    async with running_scene() as scene:
        scene.put_key("two")
        await scene.until(lambda: scene.routes[0].keys[0].digest == token_digest("two"), "the key")


async def test_an_edit_that_names_a_secret_does_not_close_the_service_while_it_is_read():
    async with running_scene() as scene:
        scene.api.put(SECRETS.path("n", "more"), {"stringData": {"keys": "two"}})
        scene.put_service("a", metadata={"annotations": {API_KEYS_SECRET_ANNOTATION: "more"}})
        publisher = scene.loop.publisher
        table = await publisher.wait_for_change(publisher.table.version, wait_s=2)
        assert [key.digest for key in table.routes[0].keys] == [token_digest("two")]


async def test_new_settings_concern_every_service():
    async with running_scene() as scene:
        data = {"settings.yaml": "{bareNameNamespaces: [other], externalUrl: 'http://llm.test'}"}
        scene.api.put(CONFIG_MAPS.path(names.SYSTEM_NAMESPACE, names.SETTINGS), {"data": data})
        await asyncio.sleep(1)
        assert [route.owns_bare_name for route in scene.routes] == [False, False]
        assert [scene.status(name)["url"] for name in "ab"] == ["http://llm.test"] * 2


async def test_nothing_is_written_without_the_lease_and_everything_is_checked_with_it():
    async def slow_reads(method, path):
        if method == "GET" and path == network_policy("a"):
            await asyncio.sleep(4)

    async with running_scene() as scene:
        scene.api.before_request = slow_reads
        scene.api.requests.clear()
        scene.api.remove(network_policy("a"))
        await scene.until(lambda: ("GET", network_policy("a")) in scene.api.requests, "a reconcile")
        scene.give_lease_to("another")
        await scene.until(lambda: not scene.loop.fleet.is_leader, "the Lease to be lost")
        scene.api.remove(network_policy("b"))
        assert await scene.writes_during(8) == []
        assert [state.is_leader for state in scene.loop.states.values()] == [False, False]
        scene.give_lease_to("")
        assert sorted(await scene.writes_during(8)) == [network_policy("a"), network_policy("b")]
        assert [state.is_leader for state in scene.loop.states.values()] == [True, True]


async def test_a_failed_reconcile_is_retried_without_any_event():
    failures = [KubeError(500, "not now")] * 2

    async def fail_twice(method, path):
        if path == network_policy("b") and failures:
            raise failures.pop()

    async with running_scene() as scene:
        scene.api.before_request = fail_twice
        scene.api.remove(network_policy("b"))
        await scene.until(lambda: network_policy("b") in scene.api.objects, "the third attempt")
        assert not failures


async def test_a_service_whose_requests_hang_holds_up_no_other():
    async def hang(method, path):
        if path == network_policy("a"):
            await asyncio.Future()

    async with running_scene() as scene:
        scene.api.before_request = hang
        scene.api.remove(network_policy("a"))
        await asyncio.sleep(1)
        scene.api.remove(network_policy("b"))
        assert await scene.writes_during(1) == [network_policy("b")]


async def test_a_new_leader_of_many_services_leaves_connections_free_for_its_lease():
    async with settled_cluster() as scene:
        many = [f"s{number}" for number in range(120)]
        for name in many:
            scene.put_service(name)
        async with scene.autoscaler():
            await scene.until(lambda: all(map(scene.count, many)), "all Deployments")
    assert scene.api.max_in_flight in range(10, 50), "the client has 100 connections"


async def test_a_service_with_a_problem_is_resynced_without_any_event():
    async with running_scene() as scene:
        scene.put_service("b", uri="", model={"storage": {"key": "models", "path": "m"}})
        await scene.until(lambda: "lastFailureInfo" in scene.status("b")["modelStatus"], "a fault")
        await asyncio.sleep(2)
        entry = '{"type": "s3", "bucket": "b"}'
        scene.api.put(SECRETS.path("n", "storage-config"), {"stringData": {"models": entry}})
        await scene.until(lambda: not scene.loop.states["n/b"].problem, "the Secret to be found")


@pytest.mark.parametrize("cause", ["traffic", "an unready pod"])
async def test_an_idle_replica_is_seldom_probed_until_there_is_cause(cause):
    async with running_scene() as scene:
        scene.probe_count = 0
        await scene.until(lambda: scene.probe_count, "a probe", within_s=21)
        await asyncio.sleep(42)
        assert scene.probe_count == 3
        scene.replica_status = ReplicaStatus(phase="ready", capacity=7)
        if cause == "traffic":
            scene.load["n/a"] = LoadCounters(running=1)
        else:
            scene.put_replica(ready="False")
        await scene.until(lambda: scene.replica.status.capacity == 7, "an early probe", within_s=3)


async def test_a_bare_name_passes_on_when_its_owner_goes():
    async with running_scene() as scene:
        scene.put_service("b", model={"args": ["--served-model-name=a"]})
        await asyncio.sleep(1)
        assert [route.owns_bare_name for route in scene.routes] == [True, False]
        scene.api.remove(SERVICES.path("n", "a"))
        await asyncio.sleep(1)
        assert [(route.name, route.owns_bare_name) for route in scene.routes] == [("b", True)]
