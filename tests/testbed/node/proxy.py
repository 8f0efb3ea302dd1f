"""Carries connections from each Service's cluster IP to one of its ready pods, like kube-proxy."""

import asyncio
import random
from contextlib import closing, suppress
from functools import partial

_PRIVILEGED_PORT_SHIFT = 8000  # only root may listen below 1024, so port 80 is served on 8080


async def proxy_services(api, pods):
    """Runs for ever. `pods` holds the node's current pods by their uid."""
    listeners = {}
    async for services in api.follow("services"):
        for uid in listeners.keys() - services.keys():
            for listener in listeners.pop(uid):
                listener.close()
        for uid in services.keys() - listeners.keys():
            listeners[uid] = await _listen(services[uid], pods)


async def _listen(service, pods):
    spec, listeners = service["spec"], []
    if "selector" not in spec or spec["clusterIP"] == "None":
        return listeners
    for port in spec["ports"]:
        number = port["port"] if port["port"] >= 1024 else port["port"] + _PRIVILEGED_PORT_SHIFT
        forward = partial(_forward, service, port["targetPort"], pods)
        listeners.append(await asyncio.start_server(forward, spec["clusterIP"], number))
    return listeners


async def _forward(service, target_port, pods, client_reader, client_writer):
    with closing(client_writer), suppress(OSError):
        if not (endpoints := [pod for pod in pods.values() if _is_endpoint(service, pod)]):
            return
        pod = random.choice(endpoints)
        pod_reader, pod_writer = await asyncio.open_connection(pod.ip, pod.port(target_port))
        await asyncio.gather(_copy(client_reader, pod_writer), _copy(pod_reader, client_writer))


def _is_endpoint(service, pod):
    metadata = pod.manifest["metadata"]
    return (
        pod.ready
        and not pod.deleted.is_set()
        and metadata["namespace"] == service["metadata"]["namespace"]
        and service["spec"]["selector"].items() <= metadata.get("labels", {}).items()
    )


async def _copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(65_536):
            writer.write(data)
            await writer.drain()
