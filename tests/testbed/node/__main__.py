"""python -m tests.testbed.node KUBECONFIG POD_NETWORK: registers the node and runs its pods."""

import asyncio
import ipaddress
import sys
from pathlib import Path

import aiohttp
import yaml

from tests.testbed.node.api import ApiServer
from tests.testbed.node.pod import Pod
from tests.testbed.node.proxy import proxy_services

_NAME = "node1"
_CAPACITY = {"cpu": "64", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": "8"}
_NODE = {
    "metadata": {"name": _NAME, "labels": {"kubernetes.io/hostname": _NAME}},
    "status": {"capacity": _CAPACITY, "conditions": [{"type": "Ready", "status": "True"}]},
}


async def main(kubeconfig, pod_network):
    addresses, pods = ipaddress.ip_network(pod_network).hosts(), {}
    # Watches last, and like a kubelet's, each probe has a connection of its own.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
    async with session, asyncio.TaskGroup() as tasks:
        api = ApiServer(session, yaml.safe_load(kubeconfig.read_text()))
        await api.request("POST", "/api/v1/nodes", _NODE)
        tasks.create_task(proxy_services(api, pods))
        async for manifests in api.follow("pods"):
            for uid in pods.keys() - manifests.keys():
                pods.pop(uid).deleted.set()
            for uid, manifest in manifests.items():
                if manifest["spec"].get("nodeName") != _NAME:
                    continue
                if uid not in pods:
                    ip, folder = str(next(addresses)), kubeconfig.with_name("pods")
                    pods[uid] = Pod(api, session, manifest, ip, folder)
                    tasks.create_task(pods[uid].run())
                if "deletionTimestamp" in manifest["metadata"]:
                    pods[uid].deleted.set()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2]))
