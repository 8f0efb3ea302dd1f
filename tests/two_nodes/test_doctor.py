"""`headrace doctor` after `helm install`, with real kubelets and a real network between nodes."""

import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.cluster.conftest import s3_account
from tests.testbed import s3
from tests.testbed.cluster_client import SYSTEM
from tests.testbed.doctor import STEPS, as_user, doctor, doctor_past
from tests.testbed.helm import CHART, RELEASE, TEST_VALUES, helm
from tests.testbed.services import synthetic
from tests.testbed.waiting import wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
EVERYTHING = "isvc,deployments,pods,services,networkpolicies,poddisruptionbudgets"
IMAGES_FOR_GPUS = ("localhost/headrace:test", "localhost/headrace-vllm:test")


@pytest.fixture(scope="module")
def cluster(real_model, empty_cluster):
    options = ["--create-namespace", "--wait", "--timeout=10m"]
    helm(empty_cluster, "install", *RELEASE, CHART, *options, values=TEST_VALUES)
    empty_cluster.connect()
    return empty_cluster


def nothing_is_left(cluster, namespace):
    assert cluster.pods(namespace) == []
    wait_until(lambda: not cluster.get(namespace, EVERYTHING), "the service's objects to go")


def test_a_real_model_from_s3_passes_every_step(cluster, namespace, store, real_model, tmp_path):
    quota = dict.fromkeys(("requests.cpu", "limits.cpu"), "8")
    quota |= dict.fromkeys(("requests.memory", "limits.memory"), "16Gi")
    quota = {"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": quota}}
    cluster.apply(namespace, *s3_account(store), {"apiVersion": "v1", **quota})
    report = tmp_path / "report.md"
    findings = doctor(
        *("--serve", "-n", namespace, "--gpus=0", f"--report={report}", "--service-account=s3"),
        f"--weights={store.put_folder('real', real_model)}",
        env=cluster.env,
    )
    assert findings.steps == dict.fromkeys(STEPS, "ok")
    assert not [row for row in findings if row["status"] == "failed"]
    findings.says("store", "ok", "s3://")
    findings.says(
        "answer", "ok", "the transformers engine answered 'The capital of France is Paris"
    )
    assert {"node1", "node2"} <= set(
        findings.one("scale-up", "ok")["found"].replace(",", "").split()
    )
    assert "| wake | ok |" in report.read_text()
    assert s3.SECRET_KEY not in report.read_text() and s3.ACCESS_KEY not in report.read_text()
    nothing_is_left(cluster, namespace)


def test_ctrl_c_under_load_leaves_nothing(cluster, namespace, tmp_path):
    args = ["--serve", "-n", namespace, "--engine=synthetic", f"--report={tmp_path / 'report.md'}"]
    with doctor_past("scale-up", *args, env=cluster.env) as process:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)  # which must not cut the clean-up short
        assert "ok      clean-up" in process.stdout.read()
        assert process.wait() == 130
    nothing_is_left(cluster, namespace)
    assert "Interrupted" in (tmp_path / "report.md").read_text()


def test_a_gpu_that_the_container_cannot_see_fails_the_first_answer(
    cluster, namespace, store, tmp_path
):
    """These GPUs are pretend. That is what a node without NVIDIA's container runtime gives."""
    cluster.apply(namespace, *s3_account(store))
    cluster.script("ctr", "images", "tag", *IMAGES_FOR_GPUS)
    cluster.script("ctr", "images", "tag", *IMAGES_FOR_GPUS, NODE="node2")
    report = tmp_path / "report.md"
    args = ["--serve", "-n", namespace, f"--weights={store.uri('tiny')}", "--service-account=s3"]
    findings = doctor(*args, f"--report={report}", env=cluster.env)
    findings.says("deploy", "ok", "1 GPU(s)")
    findings.says("answer", "failed", "sees none, and does not fall back to the CPU; check the")
    assert list(findings.steps) == ["deploy", "answer", "clean-up"]
    assert "## doctor-" in report.read_text()  # the pod's log
    nothing_is_left(cluster, namespace)


@contextmanager
def firewall(cluster, node, address):
    """Has a node drop what other nodes send to one of its pods, as a security group would."""
    pid = (cluster.folder / node / "pid").read_text().split()[0]
    iptables = ["nsenter", "--target", pid, "--net", "--mount"]
    iptables.append("ip6tables" if ":" in address else "iptables")
    rule = ["FORWARD", "--destination", address, "--jump", "DROP"]
    subprocess.run([*iptables, "--insert", *rule], check=True)
    try:
        yield
    finally:
        subprocess.run([*iptables, "--delete", *rule], check=True)


def test_a_firewall_between_the_nodes_is_found(cluster, namespace):
    cluster.apply(namespace, synthetic(nodeSelector={"kubernetes.io/hostname": "node2"}))
    cluster.wait_for(namespace, ready=1)
    args = ["-n", namespace, "--engine=synthetic"]
    doctor(*args, env=cluster.env).says("path", "ok", "2 gateway(s) reach 1 replica(s)")

    (pod,) = cluster.pods(namespace)

    def failed_findings():
        findings = doctor(*args, env=cluster.env)
        return any(row["status"] == "failed" for row in findings.of("path")) and findings

    with firewall(cluster, "node2", pod["status"]["podIP"]):
        findings = wait_until(failed_findings, "the gateways' last probes to expire")
    findings.says("path", "failed", f"cannot reach {pod['metadata']['name']}", "firewall")


def test_a_namespaces_editor_serves_through_the_gateways_url(cluster, namespace, tmp_path):
    env = as_user(cluster, namespace, "edit", tmp_path)
    args = ["--serve", "-n", namespace, "--engine=synthetic", f"--report={tmp_path / 'report.md'}"]
    findings = doctor(*args, env=env)
    findings.says("rights", "warning", f"in {SYSTEM}, you may not", "--url")
    findings.says("deploy", "failed", "give its --url")

    findings = doctor(*args, f"--url={cluster.http.base_url}", env=env)
    assert findings.steps == dict.fromkeys(STEPS, "ok")
    nothing_is_left(cluster, namespace)
