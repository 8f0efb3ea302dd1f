"""The ways in and out, each on a bare cluster of its own."""

import pytest
import yaml

from manifests.names import KSERVE_GROUP, OWN_GROUP
from manifests.render.installation import FOLDER, controller_objects, installation
from manifests.render.settings import Settings
from tests.cluster.conftest import INSTALL, synthetic
from tests.testbed import kube
from tests.testbed.product import write
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.slow
KSERVE_CRD = f"inferenceservices.{KSERVE_GROUP}"


@pytest.fixture
def bare(images, tmp_path):
    with kube.running(tmp_path / "state", images[:1]) as cluster:
        yield cluster
        print(cluster.report())


def test_kustomize_installs_the_same_objects(bare):
    def in_order(objects):
        return sorted(objects, key=lambda item: (item["kind"], item["metadata"]["name"]))

    for folder, group in [(FOLDER, KSERVE_GROUP), (FOLDER.with_name("beside-kserve"), OWN_GROUP)]:
        built = in_order(yaml.safe_load_all(bare.kubectl("kustomize", folder).stdout))
        assert built == in_order(installation(Settings(), group))
    built = yaml.safe_load_all(bare.kubectl("kustomize", FOLDER.with_name("job-controller")).stdout)
    assert in_order(built) == in_order(controller_objects())
    printed = bare.headrace("install", "--dry-run").stdout
    assert list(yaml.safe_load_all(printed)) == installation(Settings(), KSERVE_GROUP)
    assert not bare.get("default", "crds")

    default_image = f"docker.io/library/{Settings().image}"
    bare.script("ctr", "images", "tag", "localhost/headrace:test", default_image)
    bare.kubectl("apply", "-k", FOLDER)
    bare.kubectl("wait", "--for=condition=Established", "crd", KSERVE_CRD)
    bare.apply("default", synthetic())
    bare.connect()
    bare.wait_for("default", ready=1)
    assert bare.openai.completions.create(model="demo", prompt="a").choices

    refused = bare.headrace("uninstall", input="")
    assert (refused.returncode, "the service default/demo" in refused.stdout) == (2, True)
    assert bare.get("default", "isvc")


def test_beside_kserve_it_takes_its_own_group_and_leaves_cleanly(bare, tmp_path):
    (crd,) = (
        item for item in installation(Settings(), KSERVE_GROUP) if "group" in item.get("spec", {})
    )
    bare.apply("default", crd | {"metadata": {"name": KSERVE_CRD}})
    bare.kubectl("wait", "--for=condition=Established", "crd", KSERVE_CRD)
    bare.apply("default", synthetic("theirs"))

    def kserve():
        return bare.get("default", "crd", KSERVE_CRD), bare.get("default", KSERVE_CRD)

    before = kserve()
    assert "is not Headrace's" in bare.headrace(*INSTALL, f"--group={KSERVE_GROUP}").stderr
    options = ["--external-url=https://llm.example.com", "--bare-names=elsewhere"]
    options.append("--job-controller")
    assert f"serves {OWN_GROUP}" in bare.headrace(*INSTALL, *options).stdout
    assert (
        bare.headrace("apply", write(tmp_path / "m.yaml", synthetic(minReplicas="1"))).returncode
        == 0
    )
    bare.kubectl("wait", "--for=condition=Ready", "hisvc/demo", "--timeout=3m")
    assert bare.get("default", "hisvc", "demo")["status"]["url"] == "https://llm.example.com"
    bare.connect()
    bare.wait_for("default", ready=1)
    assert [model.id for model in bare.openai.models.list()] == ["default/demo"]

    assert bare.headrace("uninstall", "--yes").returncode == 0
    kinds = "crds,namespaces,clusterroles,clusterrolebindings,priorityclasses"
    assert not bare.get("default", kinds, "-l", "app.kubernetes.io/part-of=headrace")
    wait_until(lambda: not bare.get("default", "deployments,pods"), "the service to go")
    assert kserve() == before
