"""Makes training manifests, and holds programs that sum across their ranks."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.testbed import PROJECT, TESTBED

TOOLS = TESTBED / "training"
RUNTIME_CRDS = PROJECT / "manifests/job-controller/runtime-crds.yaml"
_CLONE_NEWNET = 0x40000000

# With three ranks, each prints 1 + 2 + 3.
TORCH_SUM = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print("sum", total.item())
dist.destroy_process_group()
"""
JAX_SUM = """
import os, jax
from jax.experimental.multihost_utils import process_allgather
size, number = int(os.environ["JAX_NUM_PROCESSES"]), int(os.environ["JAX_PROCESS_ID"])
jax.distributed.initialize(os.environ["JAX_COORDINATOR_ADDRESS"], size, number)
print("sum", process_allgather(jax.numpy.array(number + 1)).sum())
"""
MPI_SUM = """
import os, socket
from mpi4py import MPI
world = MPI.COMM_WORLD
total, hosts = world.allreduce(world.rank + 1), world.allgather(socket.gethostname())
if not world.rank:
    print("sum", total, "on", *hosts, os.environ.get("FROM_WORKER"))
"""
RAY_SUM = """
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init()
echo = ray.remote(lambda n: (n, ray.get_runtime_context().get_node_id()))
nodes = enumerate(ray.nodes(), 1)
on = [(n, On(node["NodeID"], soft=False)) for n, node in nodes]
got = ray.get([echo.options(scheduling_strategy=where).remote(n) for n, where in on])
print("sum", sum(n for n, _ in got), "on", len({node for _, node in got}), "nodes")
"""


def require_tools():
    if not (TOOLS / "installed").exists():
        pytest.skip("needs Open MPI, JAX and Ray: tests/testbed/install.sh training")


@contextmanager
def loopback_only():
    """Moves this thread, and what it starts, to a network that has only a loopback.

    torch, JAX, Open MPI and Ray listen on every interface, and some look for an outward one.
    """
    libc = ctypes.CDLL(None)
    if os.geteuid() != 0 or not hasattr(libc, "unshare") or not shutil.which("ip"):
        pytest.skip("needs root and iproute2: tests/testbed/install.sh cluster")
    with Path("/proc/thread-self/ns/net").open() as original:
        assert libc.unshare(_CLONE_NEWNET) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=60)
            yield
        finally:
            assert libc.setns(original.fileno(), _CLONE_NEWNET) == 0


def python(code):
    return ["python3", "-c", code]


def role(command=None, replicas=1, restart=None, pod=None, **container):
    container = {"name": "main", "image": "example/train:1", **container}
    container |= {"command": command} if command else {}
    spec = {"replicas": replicas, "template": {"spec": {"containers": [container], **(pod or {})}}}
    return spec | ({"restartPolicy": restart} if restart else {})


def _job(version, kind, name, annotations, spec):
    metadata = {"name": name, "annotations": annotations or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def pytorch_job(master, worker=None, name="train", annotations=None, **spec):
    roles = {k: v for k, v in {"Master": master, "Worker": worker}.items() if v}
    spec["pytorchReplicaSpecs"] = roles
    return _job("kubeflow.org/v1", "PyTorchJob", name, annotations, spec)


def mpi_job(launcher, worker, version="v1", name="train", annotations=None, **spec):
    spec["mpiReplicaSpecs"] = {"Launcher": launcher, "Worker": worker}
    return _job(f"kubeflow.org/{version}", "MPIJob", name, annotations, spec)


def train_job(runtime, command, pod=None, name="train", annotations=None, **trainer):
    trainer = {"image": "example/train:1", "command": command, **trainer}
    spec = {"runtimeRef": {"name": runtime}, "trainer": trainer}
    if pod:
        job = {"name": "node", "template": {"spec": {"template": {"spec": pod}}}}
        patch = {"template": {"spec": {"replicatedJobs": [job]}}}
        spec["runtimePatches"] = [{"manager": "test", "trainingRuntimeSpec": patch}]
    return _job("trainer.kubeflow.org/v1alpha1", "TrainJob", name, annotations, spec)


def replicated_job(name="node", pod=None, job=None, step="trainer", **container):
    """Returns one of a runtime's jobs. `pod` and `job` are more fields of those two specs."""
    container = {"name": "node", "image": "example/team:1", **container}
    spec = {"template": {"spec": {"containers": [container], **(pod or {})}}, **(job or {})}
    labels = {"trainer.kubeflow.org/trainjob-ancestor-step": step} if step else {}
    return {"name": name, "template": {"metadata": {"labels": labels}, "spec": spec}}


def training_runtime(*jobs, name="team", kind="ClusterTrainingRuntime", policy=None, **job_set):
    """Returns a runtime. `policy` is its `mlPolicy`, and `job_set` more fields of its JobSet."""
    spec = {"template": {"spec": {"replicatedJobs": list(jobs or [replicated_job()]), **job_set}}}
    spec |= {"mlPolicy": policy} if policy else {}
    return _job("trainer.kubeflow.org/v1alpha1", kind, name, None, spec)


def mpi_runtime(pod=None, container=None, **mpi):
    """Returns a runtime of two nodes with a launcher and workers, like Kubeflow's for DeepSpeed."""
    workers = replicated_job("node", pod, step="", **(container or {}))
    launcher = replicated_job("launcher", pod, **(container or {}))
    launcher["dependsOn"] = [{"name": "node", "status": "Ready"}]
    success = {"operator": "All", "targetReplicatedJobs": ["launcher"]}
    policy = {"numNodes": 2, "mpi": mpi}
    return training_runtime(workers, launcher, policy=policy, successPolicy=success)


def job_on(runtime="team", kind=None, name="train", **spec):
    """Returns a TrainJob that states nothing but its runtime and `spec`."""
    ref = {"name": runtime} | ({"kind": kind} if kind else {})
    return _job("trainer.kubeflow.org/v1alpha1", "TrainJob", name, None, {"runtimeRef": ref} | spec)


def gpus(count):
    return {"limits": {"nvidia.com/gpu": count}}
