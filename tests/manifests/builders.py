"""Builds the manifests and other objects that tests share, and reads or renders them."""

import asyncio
import json

import yaml

from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.parse.documents import parse_documents
from manifests.read import service_specs_in
from manifests.render.offline import render_offline
from manifests.render.settings import Settings
from tests.testbed.jobs import gpus
from tests.testbed.product import manifest

TWO_GPUS = {"resources": {"requests": {"nvidia.com/gpu": 2}}}
BEST = {"headrace.dev/network-tier": "best"}
COREWEAVE = {"ib.coreweave.cloud/fabric": "one"}
TPU_TYPE_LABEL = "cloud.google.com/gke-tpu-accelerator"
TPU_TOPOLOGY_LABEL = "cloud.google.com/gke-tpu-topology"
TPU_SLICE = {TPU_TYPE_LABEL: "tpu-v5-lite-podslice", TPU_TOPOLOGY_LABEL: "4x4"}
LLAMA = """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llama
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    scaleTarget: 5  # per replica
    model:
      modelFormat:
        name: pytorch
      storageUri: s3://weights/llama/
      resources:
        limits:
          nvidia.com/gpu: 1
          memory: 20Gi
"""
BASE, TUNED = "s3://b/base", "s3://b/tuned"
RUNTIME_SERVER = {
    "name": "kserve-container",
    "image": "registry.example.com:5000/vllm:1",
    "command": ["python", "-m", "vllm.entrypoints.openai.api_server"],
    "args": [
        "--port=8000",
        "--model=/mnt/models",
        "--served-model-name={{.Name}}-chat",
        "--seed=1",
    ],
    "env": [{"name": "A", "value": "{{ .Namespace }}"}, {"name": "B", "value": "runtime"}],
    "ports": [{"containerPort": 8000}],
    "resources": {"limits": {"cpu": "1", "memory": "2Gi"}},
}


def render(*bodies, settings=None):
    """Returns the objects and the warnings that `headrace render` gives for some manifests."""
    documents = parse_documents(yaml.safe_dump_all(bodies).encode(), "m.yaml")
    return asyncio.run(render_offline(documents, settings or Settings()))


def render_objects(*bodies, settings=None):
    objects, _ = render(*bodies, settings=settings)
    return objects


def render_workloads(*bodies, settings=None):
    """Returns the Deployments and StatefulSets alone, and the warnings."""
    objects, warnings = render(*bodies, settings=settings)
    return [item for item in objects if "template" in item["spec"]], warnings


def pod_of(*bodies, settings=None):
    """Returns the pod spec of the first Deployment or StatefulSet."""
    workloads, _ = render_workloads(*bodies, settings=settings)
    return workloads[0]["spec"]["template"]["spec"]


def env_of(pod):
    """Returns the value, or else the `valueFrom`, of each variable of a pod's main container."""
    return {
        variable["name"]: variable.get("value", variable.get("valueFrom"))
        for variable in pod["containers"][0]["env"]
    }


def account(annotations=None, secrets=(), namespace="default"):
    metadata = {"name": "default", "namespace": namespace, "annotations": annotations or {}}
    return {
        "kind": "ServiceAccount",
        "metadata": metadata,
        "secrets": [{"name": name} for name in secrets],
    }


def secret(annotations=None, namespace="default"):
    metadata = {"name": "s3", "namespace": namespace, "annotations": annotations or {}}
    keys = {"AWS_ACCESS_KEY_ID": "my-id", "AWS_SECRET_ACCESS_KEY": "my-secret"}
    return {"kind": "Secret", "metadata": metadata, "stringData": keys}


def node(labels, name="node", **devices):
    ready = [{"type": "Ready", "status": "True"}]
    status = {"allocatable": {"cpu": "96", "nvidia.com/gpu": "8", **devices}, "conditions": ready}
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}


def gang(tensor=None, pipeline=None, worker_gpus=None, args=(), **predictor):
    """Returns a manifest with a workerSpec of these parallel sizes."""
    sizes = {"tensorParallelSize": tensor, "pipelineParallelSize": pipeline}
    workers = {field: size for field, size in sizes.items() if size}
    if worker_gpus is not None:
        workers["containers"] = [{"name": "worker-container", "resources": gpus(worker_gpus)}]
    return manifest(
        model={"args": list(args)} | predictor.pop("model", {}), workerSpec=workers, **predictor
    )


def read_text(data):
    """Reads the services in text or bytes, as if from the file f.yaml."""
    if isinstance(data, str):
        data = data.encode()
    return service_specs_in(parse_documents(data, "f.yaml"))


def annotated(annotations, **predictor):
    return manifest(metadata={"annotations": annotations}, **predictor)


def with_storage_uris(*entries, args=()):
    """Returns a manifest whose storageUris are these pairs of a URI and a mount path."""
    uris = [{"uri": uri, "mountPath": path} if path else {"uri": uri} for uri, path in entries]
    return manifest(uri="", model={"args": list(args)}, storageUris=uris)


def parse_with_args(*args, uri="s3://b/m"):
    return parse_inference_service(manifest(uri=uri, model={"args": list(args)}))


def runtime(kind="ServingRuntime", namespace=None, server=None, **spec):
    """Returns the runtime `fast`, with `server` merged over its container."""
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": "fast"} | ({"namespace": namespace} if namespace else {}),
        "spec": {"containers": [RUNTIME_SERVER | (server or {})], "multiModel": False, **spec},
    }


def read_one(*objects, **options):
    """Reads the one service among some objects, as if from the file f.json."""
    (service,) = service_specs_in(
        parse_documents(json.dumps(objects).encode(), "f.json"), **options
    )
    return service
