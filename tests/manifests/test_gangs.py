"""Replicas that span nodes, the fabric, and TPUs."""

import asyncio

import pytest
import yaml

from headrace_core.errors import BadInput
from manifests.kinds.inference_service.interpret import parse_service
from manifests.parse.documents import parse_documents
from manifests.render.hardware import NO_FABRIC
from manifests.render.services import render_services
from manifests.render.settings import Settings
from tests.testbed.jobs import gpus
from tests.testbed.product import manifest

BEST = {"headrace.dev/network-tier": "best"}
COREWEAVE = {"ib.coreweave.cloud/fabric": "one"}
KIND, TOPOLOGY = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology"
TPU_SLICE = {KIND: "tpu-v5-lite-podslice", TOPOLOGY: "4x4"}


def node(labels, name="node", **devices):
    ready = [{"type": "Ready", "status": "True"}]
    status = {"allocatable": {"cpu": "96", "nvidia.com/gpu": "8", **devices}, "conditions": ready}
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}


def env_of(pod):
    return {v["name"]: v.get("value", v.get("valueFrom")) for v in pod["containers"][0]["env"]}


def render(*bodies):
    documents = parse_documents(yaml.safe_dump_all(bodies).encode(), "m.yaml")
    objects, warnings = asyncio.run(render_services(documents, Settings()))
    return [item for item in objects if "template" in item["spec"]], warnings


def pod_of(*bodies):
    return render(*bodies)[0][0]["spec"]["template"]["spec"]


def gang(tensor=None, pipeline=None, each=None, args=(), **predictor):
    sizes = {"tensorParallelSize": tensor, "pipelineParallelSize": pipeline}
    workers = {k: v for k, v in sizes.items() if v}
    if each is not None:
        workers["containers"] = [{"name": "worker-container", "resources": gpus(each)}]
    return manifest(
        model={"args": list(args)} | predictor.pop("model", {}), workerSpec=workers, **predictor
    )


@pytest.mark.parametrize(
    ("body", "sizes", "gpus_each"),
    [
        (gang(4, 2, 4), (2, 4, 2), 4),
        (gang(1, 2), (2, 1, 2), 1),
        (gang(), (2, 1, 2), 1),
        (gang(16, each=8), (2, 16, 1), 8),
        (gang(2, 8, 8), (2, 2, 8), 8),
        (gang(2, 2, 4), (1, 2, 2), 4),
        (gang(1, 3, 0), (3, 1, 3), 0),
        (gang(each=8, args=["-tp", "8", "--pipeline_parallel_size=3"]), (3, 8, 3), 8),
    ],
)
def test_the_sizes_give_the_pods(body, sizes, gpus_each):
    service = parse_service(body)
    assert (service.parallelism, service.gpus, service.engine_args) == (sizes, gpus_each, ())


def test_each_replica_is_a_stateful_set_whose_ranks_know_each_other():
    (first, second), _ = render(gang(4, 2, 4, minReplicas=2))
    name, spec = first["metadata"]["name"], first["spec"]
    assert (first["kind"], spec["replicas"], spec["podManagementPolicy"]) == (
        "StatefulSet",
        2,
        "Parallel",
    )
    assert spec["selector"] != second["spec"]["selector"]
    pod = spec["template"]["spec"]
    assert env_of(pod)["HEADRACE_HOSTS"] == ",".join(
        f"{name}-{n}.{spec['serviceName']}" for n in (0, 1)
    )
    assert env_of(pod)["VLLM_HOST_IP"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    flags = {"--gang", "--engine=vllm", "--tensor-parallel-size=4", "--pipeline-parallel-size=2"}
    assert flags <= set(pod["containers"][0]["args"])
    (long,), _ = render(gang(name="a" * 200))
    assert len(long["metadata"]["name"]) <= 52


def test_all_ranks_run_the_predictor_s_pod_with_what_the_workers_add():
    body = gang(
        1, 2, nodeSelector={"pool": "a"}, model={"resources": {"limits": {"memory": "8Gi"}}}
    )
    worker = {"resources": {"requests": {"memory": "20Gi"}}, "env": [{"name": "A", "value": "1"}]}
    body["spec"]["predictor"]["workerSpec"] |= {
        "containers": [worker],
        "nodeSelector": {"pool": "b"},
    }
    pod = pod_of(body)
    assert (pod["nodeSelector"], env_of(pod)["A"]) == ({"pool": "a"}, "1")
    resources = pod["containers"][0]["resources"]
    assert (resources["limits"]["memory"], resources["requests"]["memory"]) == ("20Gi", "20Gi")
    assert "the workers' nodeSelector gives way" in render(body)[1][0]


def tpu(chips, topology, kind="tpu-v5-lite-podslice", **predictor):
    model = {"resources": {"limits": {"google.com/tpu": chips}}}
    return manifest(model=model, nodeSelector={KIND: kind, TOPOLOGY: topology}, **predictor)


@pytest.mark.parametrize(
    ("body", "hosts"),
    [
        (tpu(1, "1x1"), 1),
        (tpu(8, "2x4"), 1),
        (tpu(4, "2x4"), 2),
        (tpu(4, "4x4"), 4),
        (tpu(4, "2x2x1", "tpu-v5p-slice"), 1),
        (tpu(4, "2x2x4", "tpu-v4-podslice"), 4),
        (tpu(4, "2x2x2", "tpu7x"), 2),
    ],
)
def test_a_tpu_slice_gives_the_hosts_and_their_variables(body, hosts):
    (workload,), _ = render(body)
    pod = workload["spec"]["template"]["spec"]
    assert (
        workload["spec"]["replicas"] == len(env_of(pod)["TPU_WORKER_HOSTNAMES"].split(",")) == hosts
    )
    assert env_of(pod)["TPU_WORKER_ID"] == ("0" if hosts == 1 else "$(HEADRACE_RANK)")
    assert [toleration["key"] for toleration in pod["tolerations"]] == ["google.com/tpu"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (gang(3, 2, 4), "multiply to 6 GPU.*pods of 4"),
        (gang(1, 10**6), "limit is 512"),
        (gang(4, 2, 4, model={"resources": gpus(2)}), "as many GPUs as the predictor"),
        (gang(4, 2, args=["--tensor-parallel-size=2"]), "set workerSpec.tensorParallelSize"),
        (gang(args=["--nnodes=2"]), "set for each rank"),
        (gang(args=["--distributed-executor-backend", "ray"]), "own multi-node mode"),
        (gang(args=["--backend=huggingface"]), "only Headrace's vllm engine"),
        (gang(model={"image": "mine", "command": ["serve"]}), "only Headrace's vllm engine"),
        (manifest(workerSpec={"pipelineParalelSize": 2}), "did you mean pipelineParallelSize"),
        (manifest(workerSpec={"containers": [{"args": ["--api-key=k"]}]}), "no API key"),
        (tpu(8, "4x4"), "set google.com/tpu to 4"),
        (tpu(4, "1x1"), "set google.com/tpu to 1"),
        (tpu(4, "3x3"), "there is no slice"),
        (tpu(4, "2x2x2"), "has 2 sides"),
        (tpu(4, "big"), "is not a topology"),
        (tpu(4, "2x2", "tpu-v5-lite-podslic"), "did you mean tpu-v5-lite-podslice"),
        (tpu(4, "4x4", workerSpec={"tensorParallelSize": 4}), "the slice's 16 chips"),
        (
            manifest(model={"resources": {"limits": {"google.com/tpu": 4}}}),
            "needs the node selector",
        ),
    ],
)
def test_what_cannot_be_a_gang_is_refused(body, words):
    with pytest.raises(BadInput, match=rf"^m.yaml:\d+: .*{words}"):
        render(body)


def wanting_fabric(count=8, **model):
    return manifest(model={"resources": gpus(count)} | model, metadata={"annotations": BEST})


def test_coreweave_s_fabric_and_the_user_s_own_values():
    pod = pod_of(wanting_fabric(), node({}), node(COREWEAVE))
    (main,) = pod["containers"]
    assert main["resources"]["limits"]["rdma/ib"] == main["resources"]["requests"]["rdma/ib"] == "1"
    assert main["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert (env_of(pod)["NCCL_IB_HCA"], env_of(pod)["NCCL_SOCKET_IFNAME"]) == ("ibp", "eth0")

    resources = {"limits": {"nvidia.com/gpu": 8, "rdma/ib": 2}}
    own = wanting_fabric(resources=resources, env=[{"name": "NCCL_IB_HCA", "value": "mine"}])
    pod = pod_of(own, node(COREWEAVE))
    assert env_of(pod)["NCCL_IB_HCA"] == "mine"
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": "8", "rdma/ib": "2"}}


def test_nebius_and_a_pod_s_share_of_efa():
    assert (
        env_of(pod_of(wanting_fabric(), node({"nebius.com/gpu": "true"})))["NCCL_IB_HCA"] == "mlx5"
    )
    aws = node({"topology.k8s.aws/zone-id": "a"}, **{"vpc.amazonaws.com/efa": "32"})
    for count, adapters in [(8, "32"), (2, "8")]:
        pod = pod_of(wanting_fabric(count), aws)
        assert pod["containers"][0]["resources"]["limits"]["vpc.amazonaws.com/efa"] == adapters
        assert env_of(pod)["FI_PROVIDER"] == "efa"


def test_without_a_fabric_on_its_own_nodes_it_says_so_and_adds_nothing():
    elsewhere = wanting_fabric()
    elsewhere["spec"]["predictor"]["nodeSelector"] = {"pool": "plain"}
    no_gpus = node(COREWEAVE, **{"nvidia.com/gpu": "0"})
    for bodies in [(elsewhere, node(COREWEAVE)), (wanting_fabric(), no_gpus)]:
        workloads, warnings = render(*bodies)
        assert warnings == [f"demo: {NO_FABRIC}"]
        assert "IPC_LOCK" not in str(workloads)
    assert "IPC_LOCK" not in str(render(manifest(model={"resources": gpus(8)}), node(COREWEAVE)))
