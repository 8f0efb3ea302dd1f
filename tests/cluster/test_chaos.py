"""The chaos run on a cluster: faults that overlap, under streamed and plain requests."""

import json
import random
import subprocess
import time
from contextlib import suppress

import pytest

from benchmarks.chaos.clients import MAX_USERS, Users, answers_of, make_questions
from tests.testbed.cluster_client import AUTOSCALERS, GATEWAYS, SYSTEM
from tests.testbed.services import synthetic
from tests.testbed.waiting import wait_until

# As the first test on its cluster, it also waits for that and for the images.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROUNDS = 3


class Faults:
    """Injects faults. None of them waits for the cluster to recover."""

    def __init__(self, cluster, namespace, rng):
        self._cluster, self._namespace, self._rng = cluster, namespace, rng
        self._edit, self.replicas = 0, 3
        self._signalled = set()  # container ids

    def apply(self):
        model = {"args": [f"--profile={json.dumps({'step_s': 0.05})}"]}
        model["env"] = [{"name": "EDIT", "value": str(self._edit)}]
        size = {"minReplicas": self.replicas, "maxReplicas": self.replicas}
        self._cluster.apply(self._namespace, synthetic(model=model, **size))

    def roll_out(self):
        self._edit += 1
        self.apply()

    def scale(self):
        self.replicas = 4 if self.replicas == 3 else 3
        self.apply()

    def kill(self):
        self._signal("KILL")

    def freeze(self):
        self._signal("STOP")

    def delete_replica(self):
        self._delete(self._namespace, self._ready_pod())

    def delete_gateway(self):
        self._delete(SYSTEM, self._rng.choice(self._cluster.pods(SYSTEM, GATEWAYS)))

    def delete_autoscalers(self):
        for pod in self._cluster.pods(SYSTEM, AUTOSCALERS):
            self._delete(SYSTEM, pod)

    def has_recovered(self):
        pods = self._cluster.get(self._namespace, "pods")
        edits = {
            variable["value"]
            for pod in pods
            for variable in pod["spec"]["containers"][0]["env"]
            if variable["name"] == "EDIT"
        }
        is_whole = len(pods) == len(self._ready_pods()) == self.replicas
        return is_whole and edits == {str(self._edit)}

    def _ready_pods(self):
        return [
            pod
            for pod in self._cluster.pods(self._namespace)
            for container in pod["status"].get("containerStatuses", ())
            if container["ready"] and container["containerID"] not in self._signalled
        ]

    def _ready_pod(self):
        return self._rng.choice(wait_until(self._ready_pods, "a ready pod"))

    def _signal(self, signal):
        pod = self._ready_pod()
        self._signalled.add(pod["status"]["containerStatuses"][0]["containerID"])
        with suppress(subprocess.CalledProcessError):  # a rollout has just stopped it
            self._cluster.signal_container(pod, signal)

    def _delete(self, namespace, pod):
        name = pod["metadata"]["name"]
        options = ["--wait=false", "--ignore-not-found"]
        self._cluster.kubectl("delete", "pod", "-n", namespace, name, *options)


def test_faults_that_overlap_lose_no_request(cluster, namespace):
    rng = random.Random(1)
    faults = Faults(cluster, namespace, rng)
    faults.apply()
    cluster.wait_for(namespace, ready=faults.replicas)
    url, questions = str(cluster.http.base_url), make_questions(1, f"{namespace}/demo")
    answers = answers_of(url, questions)
    users = Users(url, {q: [answer] for q, answer in zip(questions, answers, strict=True)}, 1)
    every_fault = [faults.roll_out, faults.scale, faults.kill, faults.kill, faults.freeze]
    every_fault += [faults.delete_replica, faults.delete_gateway, faults.delete_autoscalers]
    with users.asking():
        for _ in range(ROUNDS):
            for fault in rng.sample(every_fault, len(every_fault)):
                fault()
                time.sleep(rng.uniform(0, 2))  # a part of the faults' schedule, and no wait
            wait_until(faults.has_recovered, "the cluster to recover", timeout_s=600)
    print(f"{users.requests} requests under {ROUNDS * len(every_fault)} faults")
    assert users.failures == []
    assert users.requests > MAX_USERS
    cluster.wait_for(namespace, running=0, queued=0)
