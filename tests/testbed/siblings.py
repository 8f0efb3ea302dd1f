"""Runs replicas as if they were pods: each has an address and a cache of its own.

The autoscaler's own prober and directory introduce them to each other.
"""

import asyncio
import json
import random
import struct
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import aiohttp
import pytest

from autoscaler.fleets.kubernetes.replicas import pod_url
from autoscaler.fleets.kubernetes.siblings import SiblingDirectory
from autoscaler.probe import Prober
from autoscaler.routes import replica_token
from serve.protocol import DIGEST_VARIABLE, token_digest
from tests.testbed import PROJECT
from tests.testbed.product import HEADRACE, Running
from tests.testbed.waiting import free_port

_INSTALL_TOKEN, _SERVICE = "install-token", "default/demo"
TOKEN = replica_token(_INSTALL_TOKEN, _SERVICE)
# It pulls as any replica does and loads nothing, so that its start is its pull.
PULL_ONLY = ("--prefetch", "--upstream=http://127.0.0.1:1")


def shard(size_bytes, seed=0):
    """Returns a safetensors file of exactly this size, with one tensor of random bytes."""
    data_bytes = size_bytes - 128
    tensor = {"dtype": "U8", "shape": [data_bytes], "data_offsets": [0, data_bytes]}
    header = json.dumps({"w": tensor}).encode().ljust(120)
    return struct.pack("<Q", len(header)) + header + random.Random(seed).randbytes(data_bytes)


class Pods:
    def __init__(self, stack, folder, loop, session):
        self._stack, self._folder, self._loop = stack, folder, loop
        self._directory, self._pods = SiblingDirectory(_INSTALL_TOKEN), []
        self._prober = Prober(session, introduce=partial(self._directory.introduce, _SERVICE))
        self._network = f"127.{random.randrange(2, 64)}.{random.randrange(256)}"

    def start(self, uri, *args, env=None, account="default", launcher=()):
        """Starts a replica without waiting for it. Those of one `account` are siblings."""
        number, port = len(self._pods) + 1, free_port()
        host, home = f"{self._network}.{number}", self._folder / f"pod-{number}"
        home.mkdir(parents=True)
        variables = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "PYTHONPATH": str(PROJECT),
            "XDG_CACHE_HOME": str(home / "cache"),
            DIGEST_VARIABLE: token_digest(TOKEN),
        }
        command = [*launcher, *HEADRACE, "serve", uri, "--name=demo", f"--host={host}"]
        replica = Running([*command, f"--port={port}", *args], port, variables | (env or {}), home)
        self._stack.enter_context(closing(replica))
        replica.host, replica.home = host, home
        replica.url = replica.http.base_url = f"http://{host}:{port}"
        container = {"args": ["--", uri], "ports": [{"name": "replica", "containerPort": port}]}
        self._pods.append(
            {
                "metadata": {"namespace": "default", "uid": host, "creationTimestamp": ""},
                "spec": {"containers": [container], "serviceAccountName": account},
                "status": {"podIP": host},
            }
        )
        self._loop.call_soon_threadsafe(self._track, list(self._pods))
        return replica

    def status(self, replica):
        """Returns what the replica last reported, or None."""
        probe = self._prober.probes.get(replica.host)
        return probe and probe.reported

    def key_of(self, replica):
        return self._directory.introduce(_SERVICE, replica.host, self.status(replica))[1].key

    def wait_for(self, replica, condition=lambda status: status.phase == "ready"):
        def met():
            status = self.status(replica)
            return status and condition(status) and status

        return replica.wait_until(met, "a replica's status")

    def _track(self, pods):
        self._prober.set_targets({pod["metadata"]["uid"]: pod_url(pod) for pod in pods})
        self._directory.update(_SERVICE, pods, self._prober.probes)

    async def close(self):
        self._prober.close()


@contextmanager
def pods_in(folder):
    if sys.platform != "linux":
        pytest.skip("needs all of 127.0.0.0/8 on the loopback, as Linux has it")
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    async def open_session():
        return aiohttp.ClientSession()

    with ExitStack() as stack:
        thread.start()
        stack.callback(loop.close)
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        session = run(open_session())
        stack.callback(lambda: run(session.close()))
        pods = Pods(stack, folder, loop, session)
        stack.callback(lambda: run(pods.close()))
        yield pods
