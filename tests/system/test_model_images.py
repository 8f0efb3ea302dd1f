"""Tests model images through the commands."""

import subprocess

import pytest

from tests.testbed.product import HEADRACE, headrace, manifest, up, write
from tests.testbed.registries import PASSWORD, layer, model_layer, pull_secret
from tests.testbed.waiting import free_port

pytestmark = pytest.mark.heavy


def test_up_serves_a_private_image_with_the_pod_s_pull_secret(
    private_registry, tiny_model, tmp_path
):
    uri = private_registry.push(model_layer(tiny_model)).replace("oci:", "oci+native:")
    service = manifest(uri=uri, imagePullSecrets=[{"name": "pull"}])
    file = write(tmp_path / "m.yaml", service, pull_secret(private_registry.host))
    with up(file, "--engine=transformers", "--spares=0") as running:
        running.wait_for(ready=1)
        assert running.openai.completions.create(model="demo", prompt="a", max_tokens=2).choices
        assert PASSWORD not in running.output + str(running.status())


def test_pull_copies_an_image_s_model_or_says_why_not(registry, tmp_path):
    done = headrace("pull", registry.push(layer({"models/a": b"a"})), tmp_path / "m")
    assert done.returncode == 0 and (tmp_path / "m/a").read_text() == "a"
    done = headrace("pull", registry.repository().uri(), tmp_path / "n")
    assert done.returncode == 2 and "was not found" in done.stderr


def test_the_pre_stop_hook_signals_the_server_when_that_is_not_process_1():
    # In a namespace of its own, where the shell stands for the pod's sandbox.
    namespace = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *namespace]).returncode:
        pytest.skip("needs root, for a process namespace")
    port = free_port()
    script = f"""
        trap 'echo the sandbox was signalled; exit 1' TERM
        "$@" serve x --engine=synthetic --port={port} &
        "$@" pre-stop {port} --signal && wait $!
    """
    subprocess.run([*namespace, "sh", "-c", script, "sh", *HEADRACE], check=True, timeout=120)
