"""Tests the objects that a job's manifest is rendered to."""

import contextlib
import copy
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from headrace.training.job import RunTarget
from headrace.training.read import one_job
from headrace.training.render import render_job
from headrace_core.errors import BadInput
from manifests.parse.documents import parse_documents
from manifests.render.hardware import NO_FABRIC_WARNING
from tests.manifests.builders import BEST, COREWEAVE, TPU_SLICE, env_of, node
from tests.testbed import PROJECT
from tests.testbed.jobs import gpus, mpi_job, pytorch_job, role, train_job
from tests.testbed.product import headrace, manifest, write

RUN = ["python", "train.py"]
TPUS = {"limits": {"google.com/tpu": 4}}


def render(body, *nodes):
    job = one_job(parse_documents(yaml.safe_dump(body).encode(), "job.yaml"), RunTarget("team"))
    objects, warnings = render_job(job, nodes)
    pods = {
        o["metadata"]["name"]: o["spec"]["template"]["spec"] for o in objects if o["kind"] == "Job"
    }
    return pods, {o["metadata"]["name"]: o for o in objects if o["kind"] != "Job"}, warnings


def test_a_pytorch_job_s_ranks_and_a_worker_without_a_command():
    body = pytorch_job(
        role(RUN, resources=gpus(8)), role(replicas=7, resources=gpus(8)), nprocPerNode=8
    )
    pods, others, warnings = render(body)
    assert list(pods) == ["train-master-0", *(f"train-worker-{n}" for n in range(7))]
    for number, (name, pod) in enumerate(pods.items()):
        assert (pod["hostname"], pod["subdomain"], pod["restartPolicy"]) == (name, "train", "Never")
        assert pod["priorityClassName"] == "headrace-training"
        assert {"name": "headrace-shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
        expected = {
            **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "train-master-0.train"),
            **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), "23456"),
            **dict.fromkeys(("RANK", "PET_NODE_RANK"), str(number)),
            **dict.fromkeys(("PET_NNODES", "PET_NPROC_PER_NODE"), "8"),
            "WORLD_SIZE": "64",
            "PYTHONUNBUFFERED": "1",
        }
        assert expected.items() <= env_of(pod).items()
    assert others["train"]["spec"]["clusterIP"] == "None"
    assert others["train"]["spec"]["publishNotReadyAddresses"]
    (warning,) = warnings
    assert "the Worker has no command" in warning


def test_an_elastic_job_meets_at_its_first_worker():
    body = pytorch_job(None, role(RUN, 3), elasticPolicy={"minReplicas": 2, "maxReplicas": 4})
    env = env_of(render(body)[0]["train-worker-2"])
    assert (env["PET_NNODES"], env["PET_RDZV_BACKEND"]) == ("2:4", "c10d")
    assert env["PET_RDZV_ENDPOINT"] == "train-worker-0.train:23456"


def test_the_hostfiles_of_mpi_jobs():
    def hostfile(version, **spec):
        body = mpi_job(role(["mpirun"]), role(replicas=2), version, slotsPerWorker=8, **spec)
        return render(body)[1]["train-config"]["data"]["hostfile"].splitlines()

    assert hostfile("v1") == ["train-worker-0 slots=8", "train-worker-1 slots=8"]
    assert hostfile("v2beta1")[1] == "train-worker-1.train.team.svc slots=8"
    assert hostfile("v2beta1", mpiImplementation="Intel")[0] == "train-worker-0.train.team.svc:8"
    assert hostfile("v2beta1", runLauncherAsWorker=True)[0].startswith("train-launcher.")


def test_train_jobs_get_their_runtime_s_variables():
    def env(runtime, **trainer):
        return env_of(render(train_job(runtime, RUN, numNodes=2, **trainer))[0]["train-node-0-1"])

    torch = env("torch-distributed", resourcesPerNode={"requests": {"cpu": "3500m"}})
    assert {k: v for k, v in torch.items() if k.startswith("PET_")} == {
        "PET_NNODES": "2",
        "PET_NODE_RANK": "1",
        "PET_MASTER_ADDR": "train-node-0-0.train",
        "PET_MASTER_PORT": "29500",
        "PET_NPROC_PER_NODE": "3",
    }
    assert not {"RANK", "WORLD_SIZE"} & torch.keys()
    assert env("torch-distributed", resourcesPerNode=gpus(8))["PET_NPROC_PER_NODE"] == "auto"
    assert {k: v for k, v in env("jax-distributed").items() if k.startswith("JAX_")} == {
        "JAX_NUM_PROCESSES": "2",
        "JAX_PROCESS_ID": "1",
        "JAX_COORDINATOR_ADDRESS": "train-node-0-0.train:29500",
    }


def test_a_tpu_slice_gives_a_job_its_hosts():
    body = train_job("jax-distributed", RUN, {"nodeSelector": TPU_SLICE}, resourcesPerNode=TPUS)
    pods = render(body)[0]
    hosts = ",".join(f"{name}.train" for name in pods)
    workers = [
        (env_of(p)["TPU_WORKER_ID"], env_of(p)["TPU_WORKER_HOSTNAMES"]) for p in pods.values()
    ]
    assert workers == [(str(number), hosts) for number in range(4)]


def test_the_fabric_goes_to_the_ranks_that_compute_and_through_sshd():
    body = mpi_job(role(["mpirun"]), role(resources=gpus(8)), "v2beta1", annotations=BEST)
    pods, _, warnings = render(body, node(COREWEAVE))
    launcher, worker = (pod["containers"][0] for pod in pods.values())
    assert (worker["resources"]["limits"]["rdma/ib"], launcher["resources"]) == ("1", {})
    assert "NCCL_IB_HCA=$(NCCL_IB_HCA)" in worker["command"][-1]
    assert NO_FABRIC_WARNING not in warnings
    assert NO_FABRIC_WARNING in render(body, node({}))[2]


BAD = [
    (pytorch_job(role(RUN, 2)), r"Master.replicas: must be 1"),
    (pytorch_job(None, role(RUN, 0)), "has no rank"),
    (pytorch_job(role(RUN), role(RUN, 10**6)), "replicas: must be at most 512"),
    (pytorch_job(role(RUN, restart="Sometimes")), "restartPolicy: must be 'OnFailure'"),
    (pytorch_job(role(RUN, image="")), r"containers\[0\].image: is missing"),
    (pytorch_job(role(RUN, resources=gpus(0.5))), "whole number of GPUs"),
    (pytorch_job(role(RUN), nprocPerNode="many"), "nprocPerNode: must be auto"),
    (pytorch_job(role(RUN), runPolcy={}), "did you mean runPolicy"),
    (pytorch_job(role(RUN), name="Train"), "try train"),
    (pytorch_job(role(RUN), name="a" * 46), "at most 45"),
    (pytorch_job(role(RUN), annotations={"headrace.dev/network-tier": "fast"}), "standard, best"),
    (pytorch_job(role(RUN)) | {"kind": "PytorchJob"}, "must be 'PyTorchJob'"),
    (pytorch_job(role(RUN, resources=TPUS, pod={"nodeSelector": TPU_SLICE})), "has 4 host"),
    (mpi_job(role(RUN), role(resources=TPUS)), "cannot run on TPUs"),
    (mpi_job(None, role()), "Launcher: is missing"),
    (mpi_job(role(RUN), role(), slotsPerWorker=0), "at least 1"),
    (train_job("torch-distribted", RUN), "did you mean torch-distributed"),
    (train_job("ray", []), "command: is missing"),
]


@pytest.mark.parametrize(("body", "words"), BAD)
def test_a_bad_spec_is_refused_with_its_line(body, words):
    with pytest.raises(BadInput, match=rf"^job.yaml:\d+: .*{words}"):
        render(body)


def test_a_file_of_another_kind_is_told_which_there_are():
    with pytest.raises(BadInput, match="no PyTorchJob, MPIJob or TrainJob found, only TFJob"):
        render(pytorch_job(role(RUN)) | {"kind": "TFJob"})


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


RICH = {
    "resources": gpus(1),
    "ports": [{"name": "pytorchjob-port", "containerPort": 1}],
    "securityContext": {"capabilities": {"add": ["NET_RAW"]}},
    "volumeMounts": [{"name": "v", "mountPath": "/v"}],
}
GOOD = [
    pytorch_job(role(RUN, **RICH), role(RUN, 2), annotations=BEST, elasticPolicy={"rdzvConf": []}),
    mpi_job(role(RUN), role(**RICH), annotations=BEST, runPolicy={"backoffLimit": 1}),
    train_job(
        "ray",
        RUN,
        {"nodeSelector": TPU_SLICE, "affinity": {"podAffinity": {}}},
        resourcesPerNode=TPUS,
    ),
]


@given(st.data(), st.sampled_from([None, -1, "x", True, [], [1], [{}], {}, {"a": 1}, 10**30]))
def test_any_one_wrong_value_is_refused_or_rendered(data, value):
    body = copy.deepcopy(data.draw(st.sampled_from(GOOD)))
    *way, last = data.draw(st.sampled_from(list(places(body))[1:]))
    holder = body
    for key in way:
        holder = holder[key]
    holder[last] = value
    with contextlib.suppress(BadInput):
        assert render(body, node(COREWEAVE))[0]


@pytest.mark.heavy
def test_check_and_render_read_jobs(tmp_path):
    example = PROJECT / "manifests/examples/training/all-reduce.yaml"
    (row,) = json.loads(headrace("check", "--json", example).stdout)
    assert (row["kind"], row["ranks"], row["gpus"]) == ("TrainJob", 2, 16)
    mixed = headrace("check", "--json", example, write(tmp_path / "m.yaml", manifest()))
    assert [row["served_name"] for row in json.loads(mixed.stdout)] == ["demo"]
    assert "no fabric was found" in headrace("job", "render", example).stderr
    done = headrace("job", "render", example, write(tmp_path / "nodes.yaml", node(COREWEAVE)))
    assert (done.stderr, done.stdout.count("rdma/ib")) == ("", 4)
