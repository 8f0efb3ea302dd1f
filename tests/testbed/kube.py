"""A real cluster of the tests' own, and the images to run in it."""

import ctypes
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest
import yaml

from tests.testbed import PROJECT, TESTBED
from tests.testbed.product import headrace
from tests.testbed.waiting import wait_until

BIN = TESTBED / "kubernetes" / "bin"
NODE_IP = "10.244.0.1"
SYSTEM = "headrace-system"
NEEDS = "needs root and a cluster: tests/testbed/install.sh cluster"
_SCRIPTS = PROJECT / "tests" / "testbed"
_CLONE_NEWNET = 0x40000000


def has_tools():
    tools = [BIN / "kubelet", "buildah", "containerd", "mmdebstrap"]
    return all(map(shutil.which, tools)) and not os.geteuid()


def require_tools():
    if not has_tools():
        pytest.skip(NEEDS)


def build_images(folder, *targets):
    subprocess.run([_SCRIPTS / "images.sh", folder, *targets], check=True)
    return [folder / f"{target}.tar" for target in targets]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"KUBECONFIG": str(folder / "admin.conf"), "KUBECACHEDIR": str(folder / "cache")}

    def script(self, verb, *args):
        env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        command = [_SCRIPTS / "cluster.sh", verb, self.folder, *args]
        return subprocess.run(
            command, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    @contextmanager
    def network(self):
        """Moves this thread, and what it starts, into the cluster's sealed network."""
        pid = (self.folder / "pid").read_text().split()[0]
        setns = ctypes.CDLL(None).setns
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path(f"/proc/{pid}/ns/net").open() as away,
        ):
            assert setns(away.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), _CLONE_NEWNET) == 0

    def kubectl(self, *args, input=None, check=True):
        command = [BIN / "kubectl", *map(str, args)]
        env = os.environ | self.env
        done = subprocess.run(command, env=env, input=input, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def headrace(self, *args, **options):
        return headrace(*args, env=self.env, **options)

    def apply(self, namespace, *objects, check=True):
        text = yaml.safe_dump_all(objects)
        return self.kubectl("apply", "-n", namespace, "-f", "-", input=text, check=check)

    def get(self, namespace, *what):
        found = json.loads(self.kubectl("get", "-n", namespace, *what, "-o", "json").stdout)
        return found.get("items", found)

    def pods(self, namespace, label="headrace.dev/service"):
        """Those that are not terminating."""
        pods = self.get(namespace, "pods", "-l", label)
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def ip(self, service):
        return self.get(SYSTEM, "service", service)["spec"]["clusterIP"]

    def connect(self):
        self.admin_url = f"http://{self.ip('headrace-autoscaler')}:8081"
        url = f"http://{self.ip('headrace-gateway')}"
        self.http = httpx.Client(base_url=url, timeout=180)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        wait_until(lambda: self.http.get("/ready").is_success, "the gateway")

    def status(self, namespace, name="demo"):
        services = self.http.get(f"{self.admin_url}/status", timeout=5).raise_for_status().json()
        return next((s for s in services if (s["namespace"], s["name"]) == (namespace, name)), {})

    def wait_for(self, namespace, name="demo", **expected):
        def matches():
            status = self.status(namespace, name)
            return expected.items() <= status.items() and all(map(routes_it, gateways)) and status

        def routes_it(gateway):
            card = self.http.get(f"http://{gateway}:8080/v1/models/{namespace}/{name}", timeout=5)
            return card.is_success and (card.json()["ready"] or not expected.get("ready"))

        pods = self.pods(SYSTEM, "app.kubernetes.io/name=headrace-gateway")
        gateways = [pod["status"]["podIP"] for pod in pods]
        return wait_until(matches, f"{name} to have {expected}", timeout_s=400)

    def report(self):
        """What a failed test shows."""
        pods = self.kubectl("get", "isvc,deploy,sts,jobs,pods", "-A", check=False).stdout
        selector = ["-n", SYSTEM, "-l", "app.kubernetes.io/part-of=headrace"]
        return pods + self.kubectl("logs", *selector, "--prefix", "--tail=25", check=False).stdout


@contextmanager
def running(folder, images):
    cluster = Cluster(folder)
    cluster.script("up")
    try:
        for image in images:
            cluster.script("load", image)
        with cluster.network():
            yield cluster
    finally:
        cluster.script("down")
