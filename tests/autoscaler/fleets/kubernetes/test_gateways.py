"""Tests, on a virtual clock, when the operator leaves the gateways' count alone."""

import asyncio

import pytest

from headrace_core.kube.client import CONFIG_MAPS, DEPLOYMENTS, KubeError
from manifests import names
from tests.autoscaler.fleets.kubernetes.test_fleet import running_scene, settled_cluster

pytestmark = pytest.mark.looptime
GATEWAYS = DEPLOYMENTS.path(names.SYSTEM_NAMESPACE, names.GATEWAY)


def install(scene, count, settings):
    data = {"settings.yaml": settings}
    scene.api.put(CONFIG_MAPS.path(names.SYSTEM_NAMESPACE, names.SETTINGS), {"data": data})
    metadata = {"labels": {names.MANAGED_BY: "headrace"}}
    scene.api.put(GATEWAYS, {"metadata": metadata, "spec": {"replicas": count}})


def count(scene):
    return scene.api.objects[GATEWAYS]["spec"]["replicas"]


async def test_only_the_leader_writes_the_count():
    async with settled_cluster() as scene:
        scene.give_lease_to("another")
        install(scene, 1, "minGateways: 3")
        async with scene.autoscaler():
            assert await scene.writes_during(8) == []
            scene.give_lease_to("")
            await scene.until(lambda: count(scene) == 3, "the minimum")


async def test_settings_that_cannot_be_read_do_not_bring_the_default_bounds():
    async with settled_cluster() as scene:
        install(scene, 20, "maxGateway: 30")
        async with scene.autoscaler():
            await asyncio.sleep(10)
            assert count(scene) == 20
            install(scene, 20, "maxGateways: 10")
            await scene.until(lambda: count(scene) == 10, "the maximum")


async def test_a_count_that_is_left_to_the_user_is_not_written():
    async with running_scene() as scene:
        install(scene, 20, "scaleGateways: false")
        assert await scene.writes_during(10) == []
        assert scene.loop.fleet.gateways.status is None


async def test_gateways_that_report_no_cpu_keep_their_count():
    async with running_scene() as scene:
        install(scene, 5, "gatewayScaleDownSeconds: 0")
        assert await scene.writes_during(30) == []
        assert scene.loop.fleet.gateways.status.decision[:2] == (5, "missing_data")


async def test_a_write_that_fails_is_logged_once_and_tried_each_second(caplog):
    async def refuse(method, path):
        if path.startswith(GATEWAYS):
            raise KubeError(403, "forbidden")

    async with running_scene() as scene:
        scene.api.before_request = refuse
        install(scene, 1, "version: 1")
        assert len(await scene.writes_during(10)) in (9, 10)
        assert caplog.messages.count("cannot scale the gateways to 2: forbidden") == 1
        scene.api.before_request = None
        await scene.until(lambda: count(scene) == 2, "the minimum")
