"""The last release, built from this repository's history and run in the test cluster."""

import subprocess

import pytest

from tests.testbed import PROJECT

COMMIT = "e0fbdc6a134f60325fbff485f26f3544f2234cb2"
TAG = "release"
IMAGE = f"localhost/headrace:{TAG}"
TODAYS_IMAGE = "localhost/headrace:test"


def require_history():
    found = subprocess.run(["git", "-C", PROJECT, "cat-file", "-e", COMMIT], capture_output=True)
    if found.returncode:
        pytest.skip(f"needs the commit {COMMIT[:7]}: git fetch --unshallow")


def build_image(folder):
    """Builds the release's slim image with its own Dockerfile, and returns the archive."""
    source = folder / "source"
    source.mkdir()
    files = subprocess.check_output(["git", "-C", PROJECT, "archive", COMMIT])
    subprocess.run(["tar", "-x", "-C", source], input=files, check=True)
    # The script builds the tree that it stands in, and would name the image as it does today's.
    script = source / "tests" / "testbed" / "images.sh"
    text = (PROJECT / "tests" / "testbed" / "images.sh").read_text()
    assert TODAYS_IMAGE in text, "images.sh names the slim image in another way"
    script.write_text(text.replace(TODAYS_IMAGE, IMAGE))
    subprocess.run([script, folder, "slim"], check=True)
    return folder / "slim.tar"


def start_cli(cluster):
    """Returns a function that runs the release's `headrace` as an administrator of `cluster`.

    It runs in a pod of the release's image, where it has the dependencies that it was made with.
    """
    here = ("-n", "release-cli")
    cluster.kubectl("create", "namespace", "release-cli")
    cluster.kubectl("create", "serviceaccount", *here, "admin")
    rights = ["--clusterrole=cluster-admin", "--serviceaccount=release-cli:admin"]
    cluster.kubectl("create", "clusterrolebinding", "release-cli", *rights)
    container = {"name": "cli", "image": IMAGE, "command": ["sleep", "infinity"]}
    spec = {"serviceAccountName": "admin", "containers": [container]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "cli"}, "spec": spec}
    cluster.apply("release-cli", pod)
    cluster.kubectl("wait", *here, "--for=condition=Ready", "pod/cli", "--timeout=3m")

    def headrace(*args, input=""):
        command = ["exec", "-i", *here, "cli", "--", "headrace", *args]
        return cluster.kubectl(*command, input=input).stdout

    return headrace
