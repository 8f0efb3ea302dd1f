"""Talks to a test cluster as a user does: with kubectl, `headrace` and HTTP."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

import httpx
import openai
import yaml

from headrace_core.addresses import join_host_port
from tests.testbed import TESTBED
from tests.testbed.product import headrace
from tests.testbed.waiting import wait_until

BIN = TESTBED / "kubernetes" / "bin"
SYSTEM = "headrace-system"
GATEWAYS = "app.kubernetes.io/name=headrace-gateway"
AUTOSCALERS = "app.kubernetes.io/name=headrace-autoscaler"
INSTALL = ["install", "--registry=localhost", "--tag=test"]
QUIET = ["AWS_EC2_METADATA_DISABLED=true", "DO_NOT_TRACK=1", "HF_HUB_DISABLE_TELEMETRY=1"]
_KUBECTL_TIMEOUT_S = 360  # longer than any `kubectl wait` in the tests


def pod_url(pod, port):
    return f"http://{join_host_port(pod['status']['podIP'], port)}"


class ClusterClient:
    """What the full cluster and the control plane share. `folder` holds the kubeconfig."""

    gateway_port = 80  # of the gateways' Service

    def __init__(self, folder):
        self.folder = folder
        self.env = {"KUBECONFIG": str(folder / "admin.conf"), "KUBECACHEDIR": str(folder / "cache")}

    def kubectl(self, *args, input=None, check=True):
        done = subprocess.run(
            [BIN / "kubectl", *map(str, args)],
            env=os.environ | self.env,
            input=input,
            capture_output=True,
            text=True,
            timeout=_KUBECTL_TIMEOUT_S,
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def wait_for_condition(self, namespace, condition, *what):
        """Runs `kubectl wait`, and again if that fails on an object that has no status yet."""
        command = ["wait", "-n", namespace, f"--for=condition={condition}", *what]
        wait_until(
            lambda: self.kubectl(*command, check=False).returncode == 0,
            f"{' '.join(what)} to be {condition}",
        )

    def headrace(self, *args, **options):
        return headrace(*args, env=self.env, **options)

    def install(self):
        """Installs Headrace, with its replicas' calls to the outside switched off, and connects."""
        done = self.headrace(*INSTALL, *(f"--env={setting}" for setting in QUIET))
        assert done.returncode == 0, done.stderr + self.report()
        self.connect()

    def apply(self, namespace, *objects, check=True):
        text = yaml.safe_dump_all(objects)
        return self.kubectl("apply", "-n", namespace, "-f", "-", input=text, check=check)

    def get(self, namespace, *what):
        found = json.loads(self.kubectl("get", "-n", namespace, *what, "-o", "json").stdout)
        return found.get("items", found)

    def pods(self, namespace, label="headrace.dev/service"):
        """Lists the pods with this label, leaving out those that are terminating."""
        pods = self.get(namespace, "pods", "-l", label)
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def ip(self, service):
        return self.get(SYSTEM, "service", service)["spec"]["clusterIP"]

    @contextmanager
    def namespace_for(self, test_name):
        """Makes a namespace for one test, at the `restricted` level of Pod Security."""
        name = re.sub("[^a-z0-9]+", "-", test_name.removeprefix("test_")[:40]).strip("-")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": name, "labels": labels}
        self.apply(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        yield name
        print(self.report())  # pytest shows it when the test has failed
        self.kubectl("delete", "namespace", name, "--wait=false")

    def allow_privileged_pods(self, namespace):
        level = "pod-security.kubernetes.io/enforce=privileged"
        self.kubectl("label", "namespace", namespace, level, "--overwrite")

    def connect(self):
        """Opens the clients `http` and `openai` to the gateways, and waits for an answer."""
        self.admin_url = f"http://{join_host_port(self.ip('headrace-autoscaler'), 8081)}"
        url = f"http://{join_host_port(self.ip('headrace-gateway'), self.gateway_port)}"
        self.http = httpx.Client(base_url=url, timeout=180)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        wait_until(lambda: self.http.get("/ready").is_success, "the gateway")

    def status(self, namespace, name="demo"):
        def answer():  # a connection to a pod that has just gone may hang, so it is tried anew
            return self.http.get(f"{self.admin_url}/status", timeout=5).raise_for_status()

        services = wait_until(answer, "an autoscaler's status").json()
        return next((s for s in services if (s["namespace"], s["name"]) == (namespace, name)), {})

    def wait_for(self, namespace, name="demo", **expected):
        """Waits until the service's status has these values and every gateway routes to it."""

        def matches():
            status = self.status(namespace, name)
            return expected.items() <= status.items() and all(map(routes_it, gateways)) and status

        def routes_it(gateway):
            card = self.http.get(f"{gateway}/v1/models/{namespace}/{name}", timeout=5)
            return card.is_success and (card.json()["ready"] or not expected.get("ready"))

        gateways = [pod_url(pod, 8080) for pod in self.pods(SYSTEM, GATEWAYS)]
        return wait_until(matches, f"{name} to have {expected}", timeout_s=400)

    def wait_for_problem(self, namespace, words, name="demo"):
        """Waits until the service's status names a problem in these words."""

        def reported():
            return words in self.status(namespace, name).get("problem", "")

        wait_until(reported, f"{name} to report {words!r}")

    def wait_until_gone(self, namespace, pod_names, timeout_s=300):
        def gone():
            return not pod_names & {pod["metadata"]["name"] for pod in self.get(namespace, "pods")}

        wait_until(gone, f"the pods {pod_names} to go", timeout_s)

    def report(self):
        """Describes the cluster for a failed test: its workloads and Headrace's last log lines."""
        workloads = self.kubectl("get", "isvc,deploy,sts,jobs,pods", "-A", check=False).stdout
        return workloads + self.system_logs()

    def system_logs(self):
        selector = ["-n", SYSTEM, "-l", "app.kubernetes.io/part-of=headrace"]
        return self.kubectl("logs", *selector, "--prefix", "--tail=25", check=False).stdout
