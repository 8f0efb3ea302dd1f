"""Replicas of several pods, the fabric and TPUs, on a real cluster."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.conftest import allow_anything, names, synthetic
from tests.cluster.test_scaling import SLOW, users
from tests.manifests.test_gangs import BEST, TPU_SLICE, env_of
from tests.testbed.jobs import gpus, pytorch_job, role, train_job
from tests.testbed.product import write
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
IMAGE = "localhost/headrace:test"


def gang(each=2, pods=2, annotations=None, **predictor):
    workers = {"tensorParallelSize": each, "pipelineParallelSize": pods}
    return synthetic(annotations=annotations, model=SLOW, workerSpec=workers, **predictor)


def occupy(cluster, namespace, count):
    container = {
        "name": "c",
        "image": IMAGE,
        "command": ["sleep", "9999"],
        "resources": gpus(count),
    }
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": spec}
    cluster.apply(namespace, pod)
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", "pod/other", "--timeout=5m")


def placed(cluster, namespace):
    return [pod for pod in cluster.pods(namespace) if pod["spec"].get("nodeName")]


def fault(cluster, namespace):
    status = cluster.get(namespace, "isvc", "demo").get("status", {})
    return status.get("modelStatus", {}).get("lastFailureInfo", {})


def restarts(cluster, namespace):
    statuses = (pod["status"].get("containerStatuses", [{}]) for pod in cluster.pods(namespace))
    return [status[0].get("restartCount") for status in statuses]


def test_only_a_whole_gang_gets_traffic_and_it_recovers_from_a_killed_worker(cluster, namespace):
    allow_anything(cluster, namespace)
    occupy(cluster, namespace, 5)
    cluster.apply(namespace, gang())
    wait_until(lambda: fault(cluster, namespace).get("reason") == "NoFreeGPUs")
    cluster.wait_for(namespace, ready=0, starting=1)
    ask = {"model": f"{namespace}/demo", "prompt": "a", "max_tokens": 2}
    with ThreadPoolExecutor() as pool:
        early = pool.submit(cluster.http.post, "/v1/completions", json=ask)
        cluster.wait_for(namespace, ready=0, queued=1)
        assert len(placed(cluster, namespace)) == 1
        cluster.kubectl("delete", "-n", namespace, "pod/other")
        assert early.result().status_code == 200

    _, worker = cluster.pods(namespace)
    container = worker["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    cluster.script("ctr", "tasks", "kill", "--signal=SIGKILL", container)
    wait_until(lambda: restarts(cluster, namespace) == [1, 1], "both ranks to start again")
    assert cluster.http.post("/v1/completions", json=ask).status_code == 200


@pytest.mark.slow
def test_it_scales_by_whole_gangs_and_rolls_over_without_losing_a_request(cluster, namespace):
    scaling = {"maxReplicas": 2, "scaleTarget": 4}
    cluster.apply(namespace, gang(**scaling))
    cluster.wait_for(namespace, ready=1)
    with users(cluster, namespace, 8) as more:
        cluster.wait_for(namespace, ready=2)
        assert len(placed(cluster, namespace)) == 4
        for force in ([], ["--force", "--grace-period=0"]):
            before = restarts(cluster, namespace)
            worker = cluster.pods(namespace)[1]["metadata"]["name"]
            cluster.kubectl("delete", "-n", namespace, "pod", worker, *force)
            wait_until(lambda: restarts(cluster, namespace)[0] > before[0])  # noqa: B023
            cluster.wait_for(namespace, ready=2)
    cluster.wait_for(namespace, ready=1, desired=1, draining=0)
    assert len(cluster.get(namespace, "statefulsets")) == 1

    with users(cluster, namespace, 2) as few:
        for edited, count in [(gang(1, 3, **scaling), 3), (synthetic(model=SLOW), 1)]:
            old = names(cluster.pods(namespace))
            cluster.apply(namespace, edited)
            wait_until(lambda: not old & names(cluster.get(namespace, "pods")))  # noqa: B023
            assert len(placed(cluster, namespace)) == count
    assert few.failures == more.failures == []
    wait_until(lambda: names(cluster.get(namespace, "statefulsets,services")) == {"demo-predictor"})


@pytest.mark.slow
def test_a_gang_that_cannot_be_placed_gives_its_gpus_back_and_tries_again(cluster, namespace):
    allow_anything(cluster, namespace)
    occupy(cluster, namespace, 2)
    cluster.apply(
        namespace, gang(2, minReplicas=2, annotations={"headrace.dev/node-wait-seconds": "10"})
    )
    wait_until(lambda: len(placed(cluster, namespace)) == 3)
    wait_until(lambda: "only 1 of a gang's 2 pods" in fault(cluster, namespace).get("message", ""))
    wait_until(lambda: len(cluster.get(namespace, "pods", "-l", "headrace.dev/service")) == 2)
    cluster.wait_for(namespace, ready=1)
    cluster.kubectl("delete", "-n", namespace, "pod/other")
    cluster.wait_for(namespace, ready=2)


@pytest.mark.slow
def test_on_a_full_cluster_an_old_gang_gives_way_to_a_new_one(cluster, namespace):
    quickly = {"minReplicas": 2, "annotations": {"headrace.dev/node-wait-seconds": "5"}}
    cluster.apply(namespace, gang(**quickly))
    cluster.wait_for(namespace, ready=2)
    old = names(cluster.pods(namespace))
    with users(cluster, namespace, 2) as streams:
        cluster.apply(namespace, gang(timeout=200, **quickly))
        wait_until(lambda: not old & names(cluster.get(namespace, "pods")))
        cluster.wait_for(namespace, ready=2)
    assert streams.failures == []


@pytest.fixture
def coreweave(cluster):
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
    wait_until(lambda: 'level "privileged"' in fault(cluster, namespace).get("message", ""))
    show = role(
        ["sh", "-c", "echo $NCCL_IB_HCA; python3 -c \"print(open('/proc/self/status').read())\""],
        image=IMAGE,
        resources=gpus(1),
        securityContext={"runAsUser": 0},
    )
    job = write(tmp_path / "job.yaml", pytorch_job(show, annotations=BEST))
    assert cluster.headrace("job", "run", job, "-n", namespace, "--detach").returncode == 0
    wait_until(
        lambda: 'level "privileged"' in cluster.headrace("job", "status", "-n", namespace).stdout
    )

    allow_anything(cluster, namespace)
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


@pytest.mark.slow
def test_tpu_objects_are_accepted_and_a_missing_fabric_is_reported(cluster, namespace, tmp_path):
    allow_anything(cluster, namespace)
    chips, slice = {"limits": {"google.com/tpu": 4}}, {"nodeSelector": TPU_SLICE}
    cluster.apply(namespace, synthetic(annotations=BEST, model={"resources": chips}, **slice))
    job = train_job("jax-distributed", ["true"], slice, annotations=BEST, resourcesPerNode=chips)
    done = cluster.headrace("job", "run", write(tmp_path / "j.yaml", job), "-n", namespace, "-d")
    assert (done.returncode, "no fabric was found" in done.stderr) == (0, True)
    wait_until(lambda: len(cluster.get(namespace, "pods")) == 8)
    for pod in cluster.get(namespace, "pods"):
        assert len(env_of(pod["spec"])["TPU_WORKER_HOSTNAMES"].split(",")) == 4
    assert "no fabric was found" in cluster.get(namespace, "isvc", "demo")["status"]["warnings"][0]
