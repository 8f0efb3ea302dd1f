"""Replicas of several pods, and the fabric, on a real cluster."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.manifests.builders import BEST, env_of
from tests.testbed.jobs import gpus, pytorch_job, role
from tests.testbed.product import write
from tests.testbed.services import SLOW_TOKENS, names, synthetic, users
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
IMAGE = "localhost/headrace:test"


def gang(each=2, pods=2, annotations=None, **predictor):
    workers = {"tensorParallelSize": each, "pipelineParallelSize": pods}
    return synthetic(annotations=annotations, model=SLOW_TOKENS, workerSpec=workers, **predictor)


def occupy_gpus(cluster, namespace, count):
    """Starts the pod `other`, which holds this many GPUs."""
    container = {
        "name": "c",
        "image": IMAGE,
        "command": ["sleep", "9999"],
        "resources": gpus(count),
    }
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": spec}
    cluster.apply(namespace, pod)
    cluster.wait_for_condition(namespace, "Ready", "pod/other")


def scheduled_pods(cluster, namespace):
    return [pod for pod in cluster.pods(namespace) if pod["spec"].get("nodeName")]


def last_failure(cluster, namespace):
    status = cluster.get(namespace, "isvc", "demo").get("status", {})
    return status.get("modelStatus", {}).get("lastFailureInfo", {})


def wait_for_failure(cluster, namespace, words):
    wait_until(lambda: words in last_failure(cluster, namespace).get("message", ""), repr(words))


def restarts(cluster, namespace):
    statuses = (pod["status"].get("containerStatuses", [{}]) for pod in cluster.pods(namespace))
    return [status[0].get("restartCount") for status in statuses]


def test_only_a_complete_gang_gets_traffic_and_it_recovers_from_a_killed_worker(cluster, namespace):
    cluster.allow_privileged_pods(namespace)
    occupy_gpus(cluster, namespace, 5)
    cluster.apply(namespace, gang())
    wait_until(lambda: last_failure(cluster, namespace).get("reason") == "NoFreeGPUs", "NoFreeGPUs")
    cluster.wait_for(namespace, ready=0, starting=1)
    ask = {"model": f"{namespace}/demo", "prompt": "a", "max_tokens": 2}
    with ThreadPoolExecutor() as pool:
        early = pool.submit(cluster.http.post, "/v1/completions", json=ask)
        cluster.wait_for(namespace, ready=0, queued=1)
        assert len(scheduled_pods(cluster, namespace)) == 1
        cluster.kubectl("delete", "-n", namespace, "pod/other")
        assert early.result(timeout=300).status_code == 200

    _, worker = cluster.pods(namespace)
    cluster.signal_container(worker, "KILL")
    wait_until(lambda: restarts(cluster, namespace) == [1, 1], "both ranks to start again")
    assert cluster.http.post("/v1/completions", json=ask).status_code == 200


@pytest.mark.slow
def test_it_scales_by_whole_gangs_and_rolls_over_without_losing_a_request(cluster, namespace):
    scaling = {"maxReplicas": 2, "scaleTarget": 4}
    cluster.apply(namespace, gang(**scaling))
    cluster.wait_for(namespace, ready=1)
    with users(cluster, namespace, 8) as more:
        cluster.wait_for(namespace, ready=2)
        assert len(scheduled_pods(cluster, namespace)) == 4
        for force in ([], ["--force", "--grace-period=0"]):
            before = restarts(cluster, namespace)
            worker = cluster.pods(namespace)[1]["metadata"]["name"]
            cluster.kubectl("delete", "-n", namespace, "pod", worker, *force)
            wait_until(
                lambda: restarts(cluster, namespace)[0] > before[0],  # noqa: B023
                "rank 0 to start again",
            )
            cluster.wait_for(namespace, ready=2)
    cluster.wait_for(namespace, ready=1, desired=1, draining=0)
    assert len(cluster.get(namespace, "statefulsets")) == 1

    with users(cluster, namespace, 2) as few:
        for edited, count in [(gang(1, 3, **scaling), 3), (synthetic(model=SLOW_TOKENS), 1)]:
            old = names(cluster.pods(namespace))
            cluster.apply(namespace, edited)
            cluster.wait_until_gone(namespace, old)
            assert len(scheduled_pods(cluster, namespace)) == count
    assert few.failures == more.failures == []
    wait_until(
        lambda: names(cluster.get(namespace, "statefulsets,services")) == {"demo-predictor"},
        "the gangs' objects to go",
    )


@pytest.mark.slow
def test_a_gang_that_cannot_be_placed_gives_its_gpus_back_and_tries_again(cluster, namespace):
    cluster.allow_privileged_pods(namespace)
    occupy_gpus(cluster, namespace, 2)
    cluster.apply(
        namespace, gang(2, minReplicas=2, annotations={"headrace.dev/node-wait-seconds": "10"})
    )
    wait_until(
        lambda: len(scheduled_pods(cluster, namespace)) == 3, "a gang and a half to be scheduled"
    )
    wait_for_failure(cluster, namespace, "only 1 of a gang's 2 pods")
    wait_until(
        lambda: len(cluster.get(namespace, "pods", "-l", "headrace.dev/service")) == 2,
        "the incomplete gang to go",
    )
    cluster.wait_for(namespace, ready=1)
    cluster.kubectl("delete", "-n", namespace, "pod/other")
    cluster.wait_for(namespace, ready=2)


@pytest.mark.slow
def test_on_a_full_cluster_an_old_gang_is_drained_to_free_gpus_for_a_new_one(cluster, namespace):
    quickly = {"minReplicas": 2, "annotations": {"headrace.dev/node-wait-seconds": "5"}}
    cluster.apply(namespace, gang(**quickly))
    cluster.wait_for(namespace, ready=2)
    old = names(cluster.pods(namespace))
    with users(cluster, namespace, 2) as streams:
        cluster.apply(namespace, gang(timeout=200, **quickly))
        cluster.wait_until_gone(namespace, old)
        cluster.wait_for(namespace, ready=2)
    assert streams.failures == []


@pytest.fixture
def coreweave(cluster):
    """Gives the node the label and the devices of CoreWeave's InfiniBand nodes."""

    def offer(label, amount):
        cluster.kubectl("label", "node", "node1", label)
        patch = {"status": {kind: {"rdma/ib": amount} for kind in ("capacity", "allocatable")}}
        cluster.kubectl("patch", "node", "node1", "--subresource=status", "-p", json.dumps(patch))

    offer("ib.coreweave.cloud/fabric=one", "8")
    yield
    offer("ib.coreweave.cloud/fabric-", None)


@pytest.mark.slow
def test_pods_on_coreweave_s_nodes_get_the_fabric(cluster, namespace, coreweave, tmp_path):
    cluster.apply(namespace, gang(annotations=BEST))
    wait_for_failure(cluster, namespace, 'level "privileged"')
    show = role(
        ["sh", "-c", "echo $NCCL_IB_HCA; python3 -c \"print(open('/proc/self/status').read())\""],
        image=IMAGE,
        resources=gpus(1),
        securityContext={"runAsUser": 0},
    )
    job = write(tmp_path / "job.yaml", pytorch_job(show, annotations=BEST))
    assert cluster.headrace("job", "run", job, "-n", namespace, "--detach").returncode == 0
    wait_until(
        lambda: 'level "privileged"' in cluster.headrace("job", "status", "-n", namespace).stdout,
        "the job's status to name the Pod Security level",
    )

    cluster.allow_privileged_pods(namespace)
    cluster.wait_for(namespace, ready=1)
    cluster.headrace("job", "delete", f"{namespace}/train")
    done = cluster.headrace("job", "run", job, "-n", namespace)
    assert "[master-0] ibp\n" in done.stdout
    effective = int(done.stdout.partition("CapEff:")[2].split()[0], 16)
    assert effective >> 14 & 1  # CAP_IPC_LOCK
    pods = cluster.get(namespace, "pods")
    assert len(pods) == 3
    for pod in pods:
        (main,) = pod["spec"]["containers"]
        assert main["resources"]["limits"]["rdma/ib"] == "1"
        assert main["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
        assert env_of(pod["spec"])["NCCL_SOCKET_IFNAME"] == "eth0"
