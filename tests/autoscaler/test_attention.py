"""The Kubernetes fleet looks at a service when there is cause to, and leaves the others alone."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from autoscaler import probe
from autoscaler.fleets.kubernetes import fleet as kube_fleet
from autoscaler.fleets.kubernetes import key_secrets as keyring
from autoscaler.fleets.kubernetes import worker
from autoscaler.fleets.kubernetes.cache import ClusterCache
from autoscaler.loop import ControlLoop
from autoscaler.policy.observation import Decision
from autoscaler.revisions import ServiceDecision
from headrace_core.kube.client import KubeError
from manifests.kinds.inference_service.key_sources import SECRET_ANNOTATION
from manifests.names import KSERVE_GROUP, REPLICA_PORT_NAME, selector
from serve.protocol import ReplicaStatus, token_digest
from tests.testbed.product import manifest

NEVER_S = 1e9


class Scene:
    """Objects go straight into the mirrors, and a pass only notes that it ran."""

    def __init__(self):
        self.status, self.probes = ReplicaStatus(phase="ready"), 0
        self.key, self.idle, self.sizes = "one", set(), {}
        self.passes, self.refusals = [], 0
        self.election = SimpleNamespace(leading=True)
        self.view, self._sizes_before = ClusterCache(self, KSERVE_GROUP), {}
        self._numbers = itertools.count()
        for mirror in self.view.mirrors:
            mirror.listed = True

    async def get(self, path):
        return {"stringData": {"keys": self.key}}

    async def answer(self, request):
        self.probes += 1
        return web.json_response(text=self.status.model_dump_json())

    async def run(self, entry, state, sizing):
        if self.refusals:
            self.refusals -= 1
            raise KubeError(500, "not now")
        self.passes.append(entry.manifest["metadata"]["name"])

    def put(self, mirror, name, item):
        number = next(self._numbers)
        known = {"name": name, "namespace": "n", "uid": name, "labels": selector(name)}
        known |= {"resourceVersion": number, "creationTimestamp": "2025-01-01T00:00:00Z"}
        item = item | {"metadata": known | item.get("metadata", {})}
        mirror.remember(item)
        return item

    def put_pod(self, name, ready="True"):
        ports = [{"name": REPLICA_PORT_NAME, "containerPort": self.port}]
        status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": ready}]}
        pod = {"spec": {"containers": [{"ports": ports}]}, "status": status}
        self.put(self.view.pods, name, pod)

    async def step(self):
        """One turn of the steering loop. Returns the services that had a pass."""
        self.passes, states = [], await self.fleet.observe(set(self.idle))
        self.states = {state.service.name: state for state in states}
        for name, state in self.states.items():
            decision = Decision(self.sizes.get(name, 1), f"a new reason: {next(self._numbers)}")
            self.controller.sizers[state.service.key] = SimpleNamespace(
                sizing=ServiceDecision(decision)
            )
        if self.sizes != self._sizes_before:
            self._sizes_before = dict(self.sizes)
            self.controller._redecided = {f"n/{name}" for name in self.sizes}
        await self.controller._steer(states)
        await asyncio.sleep(0)
        return sorted(self.passes)

    async def until(self, condition):
        passes = await self.step()
        while not condition():
            passes += await self.step()
        return passes


@pytest.fixture
async def scene(monkeypatch):
    scene = Scene()
    monkeypatch.setattr(kube_fleet, "Reconciler", lambda *_: scene)
    monkeypatch.setattr(kube_fleet, "CREDENTIALS_EVERY_S", NEVER_S)
    monkeypatch.setattr(kube_fleet, "_UNSETTLED_EVERY_S", 0)
    monkeypatch.setattr(probe, "_RESTING_EVERY_S", NEVER_S)
    monkeypatch.setattr(probe, "_READY_EVERY_S", 0)
    monkeypatch.setattr(keyring, "_READ_EVERY_S", 0)
    monkeypatch.setattr(worker, "_RETRY_S", 0)
    app = web.Application()
    app.router.add_get("/status", scene.answer)
    async with Server(app) as server:
        scene.port = server.port
        scene.fleet = kube_fleet.KubeFleet(scene, scene.view, scene.election, "token")
        scene.controller = ControlLoop(scene.fleet, None)
        scene.board = scene.controller.board
        keyed = {"annotations": {SECRET_ANNOTATION: "keys"}}
        scene.put(scene.view.services, "a", manifest("a", metadata=keyed))
        scene.put(scene.view.services, "b", manifest("b"))
        scene.put_pod("a")
        assert await scene.step() == ["a", "b"]
        assert scene.states["a"].ready, "the first survey waits for the replicas"
        await scene.step()
        yield scene
        for name in "ab":
            scene.view.services.forget({"metadata": {"uid": name}})
        await scene.step()


async def test_only_the_service_that_changed_is_read_and_reconciled(scene):
    before, table = scene.states, scene.board.table
    assert await scene.step() == []
    policy = scene.put(scene.view.children["NetworkPolicy"], "b", {})
    assert await scene.step() == ["b"]
    scene.view.children["NetworkPolicy"].forget(policy)
    assert await scene.step() == ["b"]
    scene.sizes["b"] = 3
    assert [await scene.step(), await scene.step()] == [["b"], []]
    assert scene.states["b"].size == 3
    assert scene.states["a"] is before["a"]
    assert scene.board.table is table


async def test_a_replica_s_load_is_followed_but_only_its_health_calls_for_a_pass(scene):
    scene.status = ReplicaStatus(phase="ready", running=5)
    assert await scene.until(lambda: scene.states["a"].ready[0].status.running == 5) == []
    scene.status = ReplicaStatus(phase="ready", running=5, stalled=True)
    assert await scene.until(lambda: not scene.board.table.routes[0].endpoints) == ["a"]


async def test_a_rotated_key_reaches_the_routes_of_an_idle_service(scene):
    scene.idle, scene.key = {"n/a"}, "two"
    digest = token_digest("two")
    assert await scene.until(lambda: scene.board.table.routes[0].keys[0].digest == digest) == ["a"]


async def test_new_settings_and_a_new_leader_concern_every_service(scene):
    data = {"settings.yaml": "bareNameNamespaces: [other]"}
    scene.put(scene.view.mirrors[2], "settings", {"data": data})
    assert await scene.step() == ["a", "b"]
    assert not any(route.owns_bare_name for route in scene.board.table.routes)
    for leading, passes in ((False, []), (True, ["a", "b"])):
        scene.election.leading = leading
        assert await scene.step() == passes
        assert {state.is_leader for state in scene.states.values()} == {leading}


async def test_a_failed_pass_is_repeated_and_an_unsettled_service_needs_no_event(scene):
    scene.refusals, scene.sizes["b"] = 2, 2
    assert await scene.until(lambda: scene.passes) == ["b"]
    scene.put_pod("a", ready="False")
    assert [await scene.step() for _ in range(3)] == [["a"]] * 3


@pytest.mark.parametrize("cause", ["traffic", "pod"])
async def test_an_idle_replica_is_left_alone_until_there_is_cause(scene, cause):
    scene.idle = {"n/a"}
    await scene.step()
    before = scene.probes
    for _ in range(500):
        await scene.step()
    assert scene.probes <= before + 1  # one may have been under way
    scene.status = ReplicaStatus(phase="ready", capacity=7)
    if cause == "traffic":
        scene.idle = set()
    else:
        scene.put_pod("a", ready="False")
    await scene.until(lambda: scene.states["a"].replicas[0].status.capacity == 7)


async def test_a_bare_name_passes_on_when_its_owner_goes(scene):
    named = manifest("b", model={"args": ["--served-model-name=a"]})
    scene.put(scene.view.services, "b", named)
    await scene.step()
    assert [route.owns_bare_name for route in scene.board.table.routes] == [True, False]
    scene.view.services.forget({"metadata": {"uid": "a"}})
    await scene.step()
    assert [(r.name, r.owns_bare_name) for r in scene.board.table.routes] == [("b", True)]
