"""How a gang is read from the informers when a node is drained or lost, or a rank dies."""

import itertools

from autoscaler.fleets.interface import Access
from autoscaler.fleets.kubernetes.cache import ClusterCache
from autoscaler.fleets.kubernetes.state import read_state
from autoscaler.probe import Probe
from headrace_core.kube.scheduling import UNREACHABLE_TAINT
from manifests import names
from manifests.render.gang import ORDINAL_LABEL
from serve.protocol import ReplicaStatus
from tests.manifests.builders import TWO_GPUS, gang, node, render_objects

DELETED = {"deletionTimestamp": "1970-01-01T00:05:30Z", "deletionGracePeriodSeconds": 330}


class Cluster:
    """Holds a service with one ready gang, `old`, whose ranks are on node0 and node1."""

    def __init__(self):
        self.cache, self._versions = ClusterCache(None, names.KSERVE_GROUP), itertools.count(1)
        body = gang(tensor=2, pipeline=2, model=TWO_GPUS)
        self.key = f"default/{body['metadata']['name']}"
        self._put(self.cache.services[body["kind"]], body, uid="owner")
        children = render_objects(body)
        self._gang = next(item for item in children if item["kind"] == "StatefulSet")
        for service in (item for item in children if item["kind"] == "Service"):
            self._put(self.cache.children["Service"], service)
        self.put_gang("old")
        for rank in (0, 1):
            self.put_node(f"node{rank}")
            self.put_rank(rank)

    def put_node(self, name, taint=None):
        taints = [{"key": taint, "effect": "NoSchedule"}] if taint else []
        self._put(self.cache.inventory.informers[0], node({}, name) | {"spec": {"taints": taints}})

    def put_gang(self, name):
        self._put(self.cache.children["StatefulSet"], self._gang, name=name)

    def put_rank(self, rank, deleted_for=None, container=None):
        labels = {names.GANG_LABEL: "old", ORDINAL_LABEL: str(rank)}
        conditions = [{"type": "Ready", "status": str(not container)}]
        if deleted_for:
            conditions.append({"type": "DisruptionTarget", "reason": deleted_for})
        pod = {
            "metadata": {
                "name": f"old-{rank}",
                "labels": self._gang["metadata"]["labels"] | labels,
            },
            "spec": self._gang["spec"]["template"]["spec"] | {"nodeName": f"node{rank}"},
            "status": {
                "conditions": conditions,
                "containerStatuses": [container] if container else [],
            },
        }
        self._put(self.cache.pods, pod, **(DELETED if deleted_for else {}))

    def snapshot(self):
        return self.cache.snapshot(self.key, lambda name: None)

    def state(self, now_s=1, phases=("ready", "ready")):
        snapshot = self.snapshot()
        probes = {f"old-{n}": Probe("", ReplicaStatus(phase=p)) for n, p in enumerate(phases)}
        return read_state(snapshot, snapshot.service, probes, Access(), self.cache.settings, now_s)

    def _put(self, informer, item, **fields):
        generated = {
            "namespace": "default",
            "uid": fields.get("name", item["metadata"]["name"]),
            "resourceVersion": str(next(self._versions)),
            "creationTimestamp": "1970-01-01T00:00:00Z",
            "ownerReferences": [{"uid": "owner"}],
        }
        informer.upsert(item | {"metadata": item["metadata"] | generated | fields})


def test_a_gang_that_stands_in_is_not_in_the_count_that_a_new_leader_would_keep():
    cluster = Cluster()
    cluster.put_node("node1", "node.kubernetes.io/unschedulable")
    cluster.put_rank(1, deleted_for="EvictionByEvictionAPI")
    assert cluster.state().size == 1  # its successor is yet to be made
    cluster.put_gang("successor")
    state = cluster.state(now_s=100)
    assert ([replica.id for replica in state.ready], state.size) == (["old"], 1)


def test_a_lost_node_s_pod_holds_gpus_until_it_is_deleted_and_again_once_the_node_is_back():
    cluster = Cluster()

    def gpus_and_lost_pods():
        return cluster.state().gpus, len(cluster.snapshot().lost_pods)

    cluster.put_node("node1", UNREACHABLE_TAINT)
    assert gpus_and_lost_pods() == (4, 0)
    cluster.put_rank(1, deleted_for="DeletionByTaintManager")
    assert gpus_and_lost_pods() == (2, 1)
    cluster.put_node("node1")
    assert gpus_and_lost_pods() == (4, 0)
    assert not cluster.state().ready  # it drains, and does not stand in


def exited(restarts, state=None):
    """Makes the status of a container that has failed after 10 s, and is in `state` since."""
    times = {"startedAt": "1970-01-01T00:00:00Z", "finishedAt": "1970-01-01T00:00:10Z"}
    end = {"terminated": {"exitCode": 1, **times}}
    container = {"name": "c", "ready": False, "restartCount": restarts}
    return container | ({"state": state, "lastState": end} if state else {"state": end})


def test_requests_wait_through_a_gang_s_first_restart_in_whatever_order_it_is_reported():
    running = {"running": {"startedAt": "1970-01-01T00:00:11Z"}}
    by_kubelet = [None, exited(0), exited(1, {"waiting": {}}), exited(1, running)]
    cluster = Cluster()
    for containers in itertools.product(by_kubelet, repeat=2):
        for rank, container in enumerate(containers):
            cluster.put_rank(rank, container=container)
        for phases in itertools.product(("ready", "failed", "loading"), repeat=2):
            assert not cluster.state(12, phases).unavailable, (containers, phases)


def test_requests_are_failed_once_a_restarted_rank_has_failed_too():
    cluster = Cluster()
    for container in (exited(1), exited(1, {"waiting": {"reason": "CrashLoopBackOff"}})):
        cluster.put_rank(0, container=container)
        assert cluster.state(12, ("loading", "loading")).unavailable
