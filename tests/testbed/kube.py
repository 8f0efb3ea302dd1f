"""Runs a full one-node cluster with a real kubelet, and builds the images to run in it."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.testbed import PROJECT
from tests.testbed.cluster_client import BIN, ClusterClient
from tests.testbed.cluster_client import SYSTEM as SYSTEM

NODE_IP = "10.244.0.1"
NEEDS = "needs root and a cluster: tests/testbed/install.sh cluster"
_SCRIPTS = PROJECT / "tests" / "testbed"
_CLONE_NEWNET = 0x40000000
_BUILD_TIMEOUT_S = 1800
_SCRIPT_TIMEOUT_S = 600


def has_tools():
    tools = [BIN / "kubelet", "buildah", "containerd", "mmdebstrap"]
    return all(map(shutil.which, tools)) and os.geteuid() == 0


def require_tools():
    if not has_tools():
        pytest.skip(NEEDS)


def build_images(folder, *targets):
    """Builds these targets of the Dockerfile, and returns their archives in `folder`."""
    command = [_SCRIPTS / "images.sh", folder, *targets]
    subprocess.run(command, check=True, timeout=_BUILD_TIMEOUT_S)
    return [folder / f"{target}.tar" for target in targets]


class Cluster(ClusterClient):
    """A cluster that cluster.sh runs, in namespaces with no route to the outside."""

    def script(self, verb, *args):
        """Runs a command of cluster.sh, and returns what it printed."""
        return subprocess.run(
            [_SCRIPTS / "cluster.sh", verb, self.folder, *args],
            env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"},
            check=True,
            stdout=subprocess.PIPE,
            text=True,
            timeout=_SCRIPT_TIMEOUT_S,
        ).stdout

    def signal_container(self, pod, signal):
        """Sends a signal, such as KILL, to a pod's container behind the kubelet's back."""
        (container,) = pod["status"]["containerStatuses"]
        self.script("ctr", "task", "kill", "-s", signal, container["containerID"].split("//")[1])

    @contextmanager
    def network(self):
        """Moves this thread, and what it starts, into the cluster's network namespace."""
        pid = (self.folder / "pid").read_text().split()[0]
        setns = ctypes.CDLL(None).setns
        with (
            Path("/proc/thread-self/ns/net").open() as original,
            Path(f"/proc/{pid}/ns/net").open() as inside,
        ):
            assert setns(inside.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(original.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def running(folder, images):
    """Starts an empty cluster that has these image archives, and enters its network."""
    cluster = Cluster(folder)
    cluster.script("up")
    try:
        for image in images:
            cluster.script("load", image)
        with cluster.network():
            yield cluster
    finally:
        cluster.script("down")
