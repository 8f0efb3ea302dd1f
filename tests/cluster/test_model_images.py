"""Model images on a real cluster, whose node pulls them from a registry on its own loopback.

Its containerd has no image volumes, so `oci+native://` cannot be tried here.
"""

import pytest

from tests.testbed import registries
from tests.testbed.product import manifest
from tests.testbed.registries import layer, model_layer, pull_secret
from tests.testbed.services import names
from tests.testbed.streams import assert_finished, open_stream

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


@pytest.fixture(scope="module")
def node_registry(cluster, tmp_path_factory):
    with registries.running(tmp_path_factory.mktemp("registry"), private=True) as server:
        yield server


@pytest.fixture
def uri(node_registry, tiny_model):
    return node_registry.push(layer(registries.shell_files()), model_layer(tiny_model))


def test_a_private_image_serves_once_the_pod_has_its_pull_secret(
    cluster, namespace, node_registry, uri
):
    cluster.apply(namespace, manifest(uri=uri))
    cluster.wait_for_problem(namespace, f"the image {uri.removeprefix('oci://')} cannot be pulled")
    service = manifest(uri=uri, imagePullSecrets=[{"name": "pull"}])
    cluster.apply(namespace, pull_secret(node_registry.host), service)
    cluster.wait_for(namespace, ready=1)
    assert cluster.openai.completions.create(model=f"{namespace}/demo", prompt="a").choices
    (pod,) = [pod for pod in cluster.pods(namespace) if pod["spec"].get("imagePullSecrets")]
    command = ["exec", "-n", namespace, pod["metadata"]["name"], "--", "readlink"]
    assert cluster.kubectl(*command, "/mnt/models/config.json").stdout.startswith("/proc/")


def test_a_custom_container_reads_an_image_and_is_drained_before_it_stops(
    cluster, namespace, node_registry, uri
):
    serve = "headrace serve x --name=/mnt/models --engine=synthetic --port=8000 --drain-timeout=0"
    container = {
        "name": "anything",
        "image": "localhost/headrace:test",
        "command": ["/bin/sh", "-c", f'cat "$STORAGE_URI/config.json" && exec {serve}'],
        "env": [{"name": "STORAGE_URI", "value": uri}],
        "ports": [{"containerPort": 8000}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    service = manifest()
    service["spec"]["predictor"] = {
        "containers": [container],
        "imagePullSecrets": [{"name": "pull"}],
    }
    cluster.apply(namespace, pull_secret(node_registry.host), service)
    cluster.wait_for(namespace, ready=1)
    with open_stream(cluster.http, f"{namespace}/demo", max_tokens=700) as rest:
        (pod,) = cluster.pods(namespace)
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
        cluster.kubectl("delete", "-n", namespace, "pod", pod["metadata"]["name"], "--wait=false")
        assert_finished(rest)
    cluster.wait_until_gone(namespace, names([pod]))
