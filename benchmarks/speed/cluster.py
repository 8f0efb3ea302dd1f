"""Fills the test cluster with services, under a real autoscaler and two real gateway processes.

No pod is scheduled. This module plays the kubelet, and gives each pod a stub replica's address.
"""

import asyncio
import base64
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from autoscaler.fleets.kubernetes.resources import inference_services
from autoscaler.fleets.kubernetes.writer import timestamp
from benchmarks.speed.api_writes import FLOW_SCHEMAS, autoscaler_kubeconfig, flow_schemas
from benchmarks.speed.row import RequestsFailed
from benchmarks.speed.service_stubs import API_KEY, BUSY_EVERY, REPLICA_PORT, address_of, name_of
from headrace_core.kube.apply import apply_all
from headrace_core.kube.client import PODS, SECRETS, KubeClient, connect
from headrace_core.kube.objects import Object
from manifests import names
from manifests.kinds.inference_service.api_key_sources import API_KEYS_SECRET_ANNOTATION
from manifests.names import KSERVE_GROUP
from manifests.render.installation import installation_objects
from manifests.render.settings import Settings
from serve.protocol import TOKEN_VARIABLE
from tests.testbed.kube import SYSTEM, Cluster
from tests.testbed.product import HEADRACE, Running, manifest, metric
from tests.testbed.waiting import free_port

_STUBS = (sys.executable, "-m", "benchmarks.speed.service_stubs")
_NAMESPACE, _SCHEDULER = "default", "nobody"
_BATCH_SIZE, _GROW_TIMEOUT_S = 100, 1200


@dataclass
class BenchmarkCluster:
    """The test cluster, Headrace's processes, and the number of services created so far."""

    cluster: Cluster
    autoscaler: Running
    gateways: list[Running]
    count: int = 0

    async def grow(self, count: int) -> None:
        """Creates services until there are `count`, and waits until each has a ready replica."""
        async with connect(None) as api, asyncio.timeout(_GROW_TIMEOUT_S):
            while self.count < count:
                first, self.count = self.count, min(count, self.count + _BATCH_SIZE)
                for number in range(first, self.count):
                    await _create(api, number)
                while sum(service["ready"] for service in self._status()) < self.count:
                    await asyncio.sleep(1)
                    await _start_pods(api)

    @contextmanager
    def traffic(self) -> Iterator[None]:
        """Keeps clients sending requests to some of the services. Raises `RequestsFailed`."""
        command = [*_STUBS, "clients", self.count, *(gateway.url for gateway in self.gateways)]
        with closing(Running(command, 0, {})) as clients:
            clients.wait_until(self._sees_traffic, "the autoscaler to see the traffic")
            yield
            if clients.process.poll() is not None:
                raise RequestsFailed(f"a request failed:\n{clients.output}")

    def check(self) -> None:
        """Checks that the autoscaler still does its job, since a broken one would cost little."""
        assert self._sees_traffic(), "the autoscaler has lost sight of some traffic"
        assert all(service["ready"] == service["desired"] == 1 for service in self._status())
        assert metric(self.autoscaler.url, "headrace_autoscaler_leader"), "it does not lead"

    def _sees_traffic(self) -> bool:
        busy = {service["name"] for service in self._status() if service["running"]}
        return busy == set(map(name_of, range(0, self.count, BUSY_EVERY)))

    def _status(self) -> list[Object]:
        return list(self.autoscaler.http.get("/status").raise_for_status().json())


@contextmanager
def running_headrace(cluster: Cluster) -> Iterator[BenchmarkCluster]:
    """Installs Headrace, and runs its autoscaler, its gateways and the stub replicas."""
    with ExitStack() as stack:

        def start(command: list[object], port: int, **env: str) -> Running:
            server = stack.enter_context(closing(Running(command, port, env)))
            server.wait_until(lambda: server.http.get("/ready").is_success, str(command))
            return server

        stack.enter_context(patch.dict(os.environ, cluster.env))
        admin_ports = [free_port(), free_port()]
        asyncio.run(_install(admin_ports))
        start([*_STUBS, "replicas"], REPLICA_PORT)
        port = free_port()
        account = str(autoscaler_kubeconfig(cluster))
        autoscaler = start([*HEADRACE, "autoscaler", f"--port={port}"], port, KUBECONFIG=account)
        token = cluster.get(SYSTEM, "secret", names.TOKEN_SECRET)["data"]["token"]
        os.environ[TOKEN_VARIABLE] = base64.b64decode(token).decode()
        gateways = []
        for admin_port in admin_ports:
            port = free_port()
            ports = [f"--port={port}", f"--admin-port={admin_port}"]
            command = [*HEADRACE, "gateway", *ports, f"--autoscaler-url={autoscaler.url}"]
            gateways.append(start([*command], port))
        yield BenchmarkCluster(cluster, autoscaler, gateways)


async def _install(admin_ports: list[int]) -> None:
    """Installs Headrace, with a pod for each gateway process so that the autoscaler finds it."""
    objects = installation_objects(Settings(), KSERVE_GROUP)
    deployments = {o["metadata"]["name"]: o for o in objects if o["kind"] == "Deployment"}
    pod = deployments[names.GATEWAY]["spec"]["template"]
    # The namespace's default account may not exist yet.
    pod["spec"] |= {"schedulerName": _SCHEDULER, "serviceAccountName": names.AUTOSCALER}
    async with connect(None) as api:
        await apply_all(api, [item for item in objects if item not in deployments.values()])
        for schema in flow_schemas():
            await api.apply(FLOW_SCHEMAS.path_of(schema), schema)
        for port in admin_ports:
            pod["metadata"]["name"] = f"gateway-{port}"
            pod["spec"]["containers"][0]["ports"] = [{"name": "admin", "containerPort": port}]
            await _mark_ready(api, await api.request("POST", PODS.path(SYSTEM), pod), "127.0.0.1")


async def _create(api: KubeClient, number: int) -> None:
    name, annotations = name_of(number), {}
    if number % BUSY_EVERY == 0:
        secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"keys": API_KEY}}
        await api.apply(SECRETS.path(_NAMESPACE, name), secret | {"metadata": {"name": name}})
        annotations[API_KEYS_SECRET_ANNOTATION] = name
    metadata = {"annotations": annotations}
    body = manifest(name, metadata=metadata, maxReplicas=4, schedulerName=_SCHEDULER)
    await api.apply(inference_services(KSERVE_GROUP).path(_NAMESPACE, name), body)


async def _start_pods(api: KubeClient) -> None:
    listing = await api.list_all(PODS.path(_NAMESPACE), fieldSelector="status.phase=Pending")
    for pod in listing.items:
        await _mark_ready(api, pod, address_of(pod["metadata"]["labels"][names.SERVICE_LABEL]))


async def _mark_ready(api: KubeClient, pod: Object, ip: str) -> None:
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": timestamp()}
    running = {"ready": True, "restartCount": 0, "state": {"running": {"startedAt": timestamp()}}}
    containers = [
        running | {"name": container["name"], "image": container["image"], "imageID": ""}
        for container in pod["spec"]["containers"]
    ]
    status = {"phase": "Running", "podIP": ip, "conditions": [ready]}
    change = {"status": status | {"containerStatuses": containers}}
    await api.patch(f"{PODS.path_of(pod)}/status", change)
