"""Installing, upgrading and uninstalling Headrace. Each test starts on an empty control plane."""

import pytest
import yaml

from tests.testbed import PROJECT, controlplane
from tests.testbed.cluster_client import INSTALL, SYSTEM
from tests.testbed.product import write
from tests.testbed.services import SLOW_TOKENS, names, no_pod_restarted, synthetic, users
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
MANIFESTS = PROJECT / "manifests"
KSERVE_GROUP, OWN_GROUP = "serving.kserve.io", "headrace.dev"
KSERVE_CRD = f"inferenceservices.{KSERVE_GROUP}"


@pytest.fixture
def cluster(tmp_path_factory):
    with controlplane.running(tmp_path_factory.mktemp("controlplane")) as cluster:
        yield cluster
        print(cluster.report())


def by_kind_and_name(text):
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text)}


def dry_run(cluster, *options):
    done = cluster.headrace("install", "--dry-run", *options)
    assert done.returncode == 0, done.stderr
    return by_kind_and_name(done.stdout)


def test_kustomize_installs_the_same_objects(cluster):
    def built(folder):
        return by_kind_and_name(cluster.kubectl("kustomize", MANIFESTS / folder).stdout)

    assert built("install") == dry_run(cluster)
    assert built("beside-kserve") == dry_run(cluster, f"--group={OWN_GROUP}")
    assert built("install").keys().isdisjoint(built("job-controller"))
    assert built("install") | built("job-controller") == dry_run(cluster, "--job-controller")
    assert not cluster.get("default", "crds")

    cluster.kubectl("apply", "-k", MANIFESTS / "install")
    cluster.wait_for_condition("default", "Established", "crd", KSERVE_CRD)
    cluster.apply("default", synthetic())
    cluster.wait_for_condition(SYSTEM, "Available", "deploy", "--all")
    cluster.connect()
    cluster.wait_for("default", ready=1)
    assert cluster.openai.completions.create(model="demo", prompt="a").choices

    refused = cluster.headrace("uninstall", input="")
    assert (refused.returncode, "the service default/demo" in refused.stdout) == (2, True)
    assert cluster.get("default", "isvc")


def test_an_upgrade_restarts_no_model_pod_and_fails_no_request(cluster):
    def leader():
        return cluster.get(SYSTEM, "lease", "headrace-autoscaler")["spec"]["holderIdentity"]

    cluster.install()
    cluster.apply("default", synthetic(model=SLOW_TOKENS, minReplicas=2))
    cluster.wait_for("default", ready=2)
    old_pods, old_leader = names(cluster.get(SYSTEM, "pods")), leader()
    with users(cluster, "default", 8) as streams, no_pod_restarted(cluster, "default"):
        upgrade = ["install", "--image=localhost/headrace:next", "--toleration=new:NoSchedule"]
        assert cluster.headrace(*upgrade).returncode == 0
        cluster.wait_until_gone(SYSTEM, old_pods)
        assert leader() not in ("", old_leader)
    assert streams.failures == []

    cluster.apply("default", synthetic("later"))
    (pod,) = wait_until(lambda: cluster.pods("default", "headrace.dev/service=later"), "its pod")
    assert pod["spec"]["containers"][0]["image"] == "localhost/headrace:next"
    assert "new" in [toleration["key"] for toleration in pod["spec"]["tolerations"]]
    assert "AWS_EC2_METADATA_DISABLED" in str(pod["spec"]), "settings outlive an upgrade"


def test_beside_kserve_it_takes_its_own_group_and_leaves_cleanly(cluster, tmp_path):
    crd = dry_run(cluster)["CustomResourceDefinition", KSERVE_CRD]
    cluster.apply("default", crd | {"metadata": {"name": KSERVE_CRD}})
    cluster.wait_for_condition("default", "Established", "crd", KSERVE_CRD)
    cluster.apply("default", synthetic("theirs"))

    def kserve():
        return cluster.get("default", "crd", KSERVE_CRD), cluster.get("default", KSERVE_CRD)

    before = kserve()
    assert "is not Headrace's" in cluster.headrace(*INSTALL, f"--group={KSERVE_GROUP}").stderr
    options = ["--external-url=https://llm.example.com", "--bare-names=elsewhere"]
    assert f"serves {OWN_GROUP}" in cluster.headrace(*INSTALL, *options, "--job-controller").stdout
    file = write(tmp_path / "m.yaml", synthetic(minReplicas="1"))
    assert cluster.headrace("apply", file).returncode == 0
    cluster.wait_for_condition("default", "Ready", "hisvc/demo")
    assert cluster.get("default", "hisvc", "demo")["status"]["url"] == "https://llm.example.com"
    cluster.connect()
    cluster.wait_for("default", ready=1)
    assert [model.id for model in cluster.openai.models.list()] == ["default/demo"]

    assert cluster.headrace("uninstall", "--yes").returncode == 0
    kinds = "crds,namespaces,clusterroles,clusterrolebindings,priorityclasses"
    assert not cluster.get("default", kinds, "-l", "app.kubernetes.io/part-of=headrace")
    wait_until(lambda: not cluster.get("default", "deployments,pods"), "the service to go")
    assert kserve() == before
