"""Installing, upgrading and uninstalling Headrace. Each test starts on an empty control plane."""

import re

import pytest
import yaml

from tests.testbed import PROJECT, controlplane
from tests.testbed.cluster_client import INSTALL, SYSTEM
from tests.testbed.jobs import python, pytorch_job, role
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

    def history():
        url = f"{cluster.admin_url}/history/default/demo"
        return cluster.http.get(url).raise_for_status().json()

    cluster.install()
    cluster.kubectl(
        "patch", "-n", SYSTEM, "svc/headrace-gateway", '-p={"spec":{"type":"NodePort"}}'
    )
    cluster.apply("default", synthetic(model=SLOW_TOKENS, minReplicas=2))
    cluster.wait_for("default", ready=2)
    old_pods, old_leader = names(cluster.get(SYSTEM, "pods")), leader()
    earlier = wait_until(lambda: (body := history())["replica_hours"] and body, "some history")
    with users(cluster, "default", 8) as streams, no_pod_restarted(cluster, "default"):
        upgrade = ["install", "--image=localhost/headrace:next", "--toleration=new:NoSchedule"]
        upgrade += ["--env=ADDED=1", "--max-queue=77", "--autoscaler-resources=requests.cpu=300m"]
        assert cluster.headrace(*upgrade).returncode == 0
        cluster.wait_until_gone(SYSTEM, old_pods)
        assert leader() not in ("", old_leader)
    assert streams.failures == []
    later = history()
    assert later["times_s"][0] <= earlier["times_s"][-1] + 2, "the history goes on"
    assert later["replica_hours"] > earlier["replica_hours"]
    old_image = f"{', '.join(sorted(names(cluster.pods('default'))))} run the old image localhost/"
    assert old_image in str(cluster.status("default")["notes"])
    wait_until(lambda: old_image in str(cluster.get("default", "isvc/demo")), "a warning")
    kept = dry_run(cluster)
    assert "--max-queue=77" in str(kept["Deployment", "headrace-gateway"])
    assert "300m" in str(kept["Deployment", "headrace-autoscaler"])
    assert kept["Service", "headrace-gateway"]["spec"]["type"] == "NodePort"

    cluster.apply("default", synthetic("later"))
    (pod,) = wait_until(lambda: cluster.pods("default", "headrace.dev/service=later"), "its pod")
    assert pod["spec"]["containers"][0]["image"] == "localhost/headrace:next"
    assert "new" in [toleration["key"] for toleration in pod["spec"]["tolerations"]]
    assert "AWS_EC2_METADATA_DISABLED" in str(pod["spec"]), "settings outlive an upgrade"
    assert "ADDED" in str(pod["spec"])


def test_an_uninstall_names_services_and_jobs_and_keeps_or_stops_them(cluster):
    def uninstall(*options, code=0):
        done = cluster.headrace("uninstall", *options, input="")
        assert done.returncode == code, done.stderr
        return " ".join(done.stdout.split())

    def job_pods():
        return names(cluster.pods("default", "headrace.dev/job"))

    cluster.install()
    cluster.apply("default", synthetic())
    job = yaml.safe_dump(pytorch_job(role(python("pass"))))  # its image never comes
    assert cluster.headrace("job", "run", "-", "--detach", input=job).returncode == 0
    cluster.wait_for_condition("default", "Ready", "isvc/demo")
    pods = wait_until(job_pods, "the job's pod")

    assert re.search("It suspends.*the job default/train", uninstall("--keep-services", code=2))
    with no_pod_restarted(cluster, "default"):
        plan = uninstall("--keep-services", "--keep-jobs")
        assert re.search("It keeps.*the service default/demo.*the job default/train", plan)
        assert not cluster.get(SYSTEM, "deployments,services,pods") and job_pods() == pods
        assert cluster.get("default", "priorityclass/headrace-training")
        assert cluster.headrace("install").returncode == 0
        cluster.connect()
        cluster.wait_for("default", ready=1)
        assert cluster.openai.completions.create(model="demo", prompt="a").choices

    assert re.search("the service default/demo.*It suspends.*default/train", uninstall("--yes"))
    wait_until(lambda: not cluster.get("default", "pods"), "every pod to go")
    assert "Suspended" in cluster.headrace("job", "status", "train").stdout


@pytest.mark.slow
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
