import re
from contextlib import contextmanager

import pytest

from tests.testbed import kube, s3
from tests.testbed.product import manifest

INSTALL = ["install", "--registry=localhost", "--tag=test"]
QUIET = ["AWS_EC2_METADATA_DISABLED=true", "DO_NOT_TRACK=1", "HF_HUB_DISABLE_TELEMETRY=1"]
SYNTHETIC = {"headrace.dev/engine": "synthetic"}


def synthetic(name="demo", annotations=None, **predictor):
    return manifest(name, metadata={"annotations": SYNTHETIC | (annotations or {})}, **predictor)


@pytest.fixture(scope="package")
def images(request, tmp_path_factory):
    kube.require_tools()
    wants_vllm = any(item.path.name == "test_vllm_pod.py" for item in request.session.items)
    targets = ["slim", "cpu", *["vllm"] * wants_vllm]
    return kube.build_images(tmp_path_factory.mktemp("images"), *targets)


@contextmanager
def installed(folder, images):
    with kube.running(folder / "state", images) as cluster:
        done = cluster.headrace(*INSTALL, *(f"--env={setting}" for setting in QUIET))
        assert done.returncode == 0, done.stderr + cluster.report()
        cluster.connect()
        yield cluster


@pytest.fixture(scope="package")
def cluster(images, real_model, tmp_path_factory):
    """Headrace, installed. The model is fetched before the way out closes."""
    with installed(tmp_path_factory.mktemp("cluster"), images) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def store(cluster, tiny_model, tmp_path_factory):
    """A bucket that pods can reach, with the tiny model under `tiny`."""
    with s3.running(tmp_path_factory.mktemp("s3"), kube.NODE_IP) as server:
        bucket = server.new_bucket()
        bucket.put_folder("tiny", tiny_model)
        yield bucket


@pytest.fixture
def namespace(cluster, request):
    """A namespace that enforces the `restricted` Pod Security level."""
    name = re.sub("[^a-z0-9]+", "-", request.node.name[5:45]).strip("-")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.apply(
        name,
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
    )
    yield name
    print(cluster.report())
    cluster.kubectl("delete", "namespace", name, "--wait=false")


def allow_anything(cluster, namespace):
    level = "pod-security.kubernetes.io/enforce=privileged"
    cluster.kubectl("label", "namespace", namespace, level, "--overwrite")


def s3_account(store, name="s3", secret_key=s3.SECRET_KEY):
    """A ServiceAccount with an annotated Secret, as KServe has them."""
    annotations = {
        "serving.kserve.io/s3-endpoint": store.server.url.removeprefix("http://"),
        "serving.kserve.io/s3-usehttps": "0",
    }
    keys = {"AWS_ACCESS_KEY_ID": s3.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": secret_key}
    secret = {
        "kind": "Secret",
        "metadata": {"name": name, "annotations": annotations},
        "stringData": keys,
    }
    account = {"kind": "ServiceAccount", "metadata": {"name": name}, "secrets": [{"name": name}]}
    return [{"apiVersion": "v1", **item} for item in (secret, account)]


def names(objects):
    return {item["metadata"]["name"] for item in objects}
