"""Tests how a pod gets a model image."""

import os
import subprocess

import pytest

from headrace_core.errors import BadField
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.parse.command_line import expand_variables
from manifests.render.settings import Settings
from tests.manifests.builders import TUNED, pod_of, runtime, with_storage_uris
from tests.testbed.product import manifest
from tests.testbed.registries import shell_files
from tests.testbed.waiting import wait_until

IMAGE = "r.example/llama:1"


def identities(spec):
    contexts = [c.get("securityContext", {}) for c in spec["initContainers"] + spec["containers"]]
    return [(context.get("runAsUser"), context.get("runAsGroup")) for context in contexts]


def test_an_image_runs_as_a_sidecar_and_nothing_is_pulled_by_the_replica():
    body = manifest(uri=f"oci://{IMAGE}", imagePullSecrets=[{"name": "pull"}])
    spec = pod_of(body, settings=Settings(nodeCache="/cache"))
    (sidecar,), (main,) = spec["initContainers"], spec["containers"]
    assert (sidecar["image"], sidecar["restartPolicy"]) == (IMAGE, "Always")
    assert spec["shareProcessNamespace"] and spec["imagePullSecrets"] == [{"name": "pull"}]
    links = {"name": sidecar["volumeMounts"][0]["name"], "mountPath": "/mnt/models"}
    assert links in main["volumeMounts"] and main["args"][-2:] == ["--", "/mnt/models"]
    assert not any("hostPath" in volume for volume in spec["volumes"])


@pytest.mark.parametrize(
    ("fields", "identity"),
    [
        ({}, (2000, 0)),
        ({"securityContext": {"runAsUser": 7, "runAsGroup": 8}}, (7, 8)),
        ({"model": {"securityContext": {"runAsUser": 0}}}, (0, 0)),
    ],
)
def test_the_readers_have_the_sidecar_s_user_and_other_containers_keep_theirs(fields, identity):
    logs = {"name": "logs", "image": "logs:1"}
    spec = pod_of(manifest(uri=f"oci://{IMAGE}", containers=[logs], **fields))
    assert identities(spec) == [identity, identity, (None, None)]
    assert spec["initContainers"][0]["securityContext"]["runAsNonRoot"] == bool(identity[0])


def test_a_custom_container_and_its_proxy_start_after_the_image():
    spec = pod_of(manifest(uri=f"oci://{IMAGE}", model={"runtime": "fast"}), runtime())
    assert [c["image"] for c in spec["initContainers"]] == [IMAGE, Settings().image]
    assert identities(spec) == [(2000, 0)] * 3


def test_a_native_image_is_a_volume_and_needs_no_sidecar():
    spec = pod_of(manifest(uri=f"oci+native://{IMAGE}"))
    assert {"name": "HEADRACE_MODEL_IMAGES", "value": f"oci+native://{IMAGE}"} in spec[
        "containers"
    ][0]["env"]
    assert {"name": "headrace-models", "image": {"reference": IMAGE}} in spec["volumes"]
    mount = {"name": "headrace-models", "mountPath": "/mnt/models", "subPath": "models"}
    assert mount | {"readOnly": True} in spec["containers"][0]["volumeMounts"]
    assert not spec.keys() & {"initContainers", "shareProcessNamespace"}
    nested = with_storage_uris((f"oci+native://{IMAGE}", ""), (TUNED, "/mnt/models/tuned"))
    with pytest.raises(BadField, match="read-only; mount it beside"):
        parse_inference_service(nested)


def test_an_adapter_s_image_stands_beside_a_pulled_model():
    spec = pod_of(manifest(model={"args": [f"--lora-modules=sql=oci://{IMAGE}"]}))
    args = spec["containers"][0]["args"]
    assert [c["image"] for c in spec["initContainers"]] == [IMAGE]
    assert "--link-dir=/mnt/models" in args and not any("oci://" in arg for arg in args)


@pytest.fixture
def image_root(tmp_path):
    """Makes a root file system with the few programs that a model image needs."""
    if os.geteuid() != 0:
        pytest.skip("needs root, for chroot")
    for path, content in shell_files().items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
        (tmp_path / path).chmod(0o755)
    for folder in ("models", "headrace-links"):
        (tmp_path / folder).mkdir()
    return tmp_path


def test_the_sidecar_s_command_links_its_files_anew_at_each_start(image_root):
    body = with_storage_uris((f"oci://{IMAGE}", ""), (TUNED, "/mnt/models/tuned"))
    (sidecar,) = pod_of(body)["initContainers"]
    command = ["chroot", image_root, *(expand_variables(arg, {}) for arg in sidecar["command"])]
    probe = ["chroot", image_root, *sidecar["startupProbe"]["exec"]["command"]]
    empty = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert empty.returncode and "nothing in /models" in empty.stderr
    assert subprocess.run(probe).returncode

    links, names = image_root / "headrace-links", ["a b", ".hidden", "sub/c"]
    for name in (*names, "tuned/hidden-by-the-mount"):
        (image_root / "models" / name).parent.mkdir(exist_ok=True)
        (image_root / "models" / name).write_text(name)
    for _ in range(2):
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: all((links / name).exists() for name in names), "the links", 60)
                wait_until(lambda: not subprocess.run(probe).returncode, "the probe", 60)
                assert [(links / name).read_text() for name in names] == names
                assert not list((links / "tuned").iterdir())
            finally:
                process.kill()
