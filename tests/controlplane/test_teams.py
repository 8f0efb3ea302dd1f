"""Teams' roles, quotas, limits and their bill, with two gateways and two autoscalers."""

from pathlib import Path

import pytest
import yaml

from manifests.names import KSERVE_GROUP
from manifests.render.children import prefetch_children
from manifests.render.installation import installation_objects
from manifests.render.settings import Settings
from tests.manifests.builders import pod_of, render_workloads
from tests.testbed.product import headrace, manifest, write
from tests.testbed.services import synthetic
from tests.testbed.teams import bill_outlives_gateways_and_leader
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.slow


def test_three_teams_get_a_right_bill_across_new_gateways_and_a_new_leader(cluster, namespace):
    bill_outlives_gateways_and_leader(cluster, namespace)


def test_apply_warns_of_a_name_that_a_running_service_has(cluster, namespace, tmp_path):
    cluster.apply(
        namespace, synthetic("older", model={"args": ["--model-name=chat"]}, minReplicas=0)
    )
    newer = synthetic("newer", model={"args": ["--model-name=chat"]}, minReplicas=0)
    newer["metadata"]["namespace"] = namespace
    warning = cluster.headrace("apply", write(tmp_path / "newer.yaml", newer)).stderr
    assert f"the model name chat is ambiguous: {namespace}/older has it too" in warning


def user_with(cluster, namespace, role):
    """Returns the environment of somebody who has one of Kubernetes' own roles in one namespace."""
    cluster.kubectl("create", "serviceaccount", "-n", namespace, role)
    binding = [role, f"--clusterrole={role}", f"--serviceaccount={namespace}:{role}"]
    cluster.kubectl("create", "rolebinding", "-n", namespace, *binding)
    token = cluster.kubectl("create", "token", "-n", namespace, role).stdout.strip()
    config = yaml.safe_load(Path(cluster.env["KUBECONFIG"]).read_text())
    config["users"][0]["user"] = {"token": token}
    config["contexts"][0]["context"]["namespace"] = namespace
    file = cluster.folder / f"{namespace}-{role}.conf"
    file.write_text(yaml.safe_dump(config))
    return {"KUBECONFIG": str(file)}


def test_the_role_edit_deploys_and_the_role_view_reads_the_status(cluster, namespace):
    editor, viewer = (user_with(cluster, namespace, role) for role in ("edit", "view"))
    broken = synthetic("broken", model={"image": "localhost/absent:1"})
    text = yaml.safe_dump_all([synthetic(), broken])
    assert "forbidden" in headrace("apply", "-", input=text, env=viewer).stderr
    done = headrace("apply", "-", input=text, env=editor)
    assert done.returncode == 0, done.stderr
    cluster.wait_for_condition(namespace, "Ready", "isvc/demo")
    wait_until(lambda: "ImageNotPulled" in str(cluster.get(namespace, "isvc/broken")), "its fault")

    (context,) = yaml.safe_load(Path(viewer["KUBECONFIG"]).read_text())["contexts"]
    done = headrace("status", f"--context={context['name']}", env=viewer)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [namespace, "demo", "serving", "1", "0", "0", "1", "-", "-"] in rows
    assert [namespace, "broken", "failing", "0", "1", "0", "1", "-", "-"] in rows
    assert "absent:1" in done.stdout

    # So it is without rights on LLMInferenceServices, as where those are KServe's.
    role = ["older", "--verb=list", "--resource=inferenceservices,pods,events"]
    cluster.kubectl("create", "clusterrole", *role)
    older = user_with(cluster, namespace, "older")
    done = headrace("status", f"--context={context['name']}", env=older)
    assert (done.returncode, "absent:1" in done.stdout) == (0, True), done.stderr


def test_all_our_pods_pass_a_quota_and_the_restricted_level(cluster, namespace):
    amounts = {"cpu": "1", "memory": "1Gi"}
    resources = {"requests": amounts, "limits": amounts}
    hard = {f"{section}.{name}": "100Gi" for section in resources for name in amounts}
    quota = {"kind": "ResourceQuota", "metadata": {"name": "compute"}, "spec": {"hard": hard}}
    cluster.apply(namespace, {"apiVersion": "v1", **quota})
    wait_until(lambda: cluster.get(namespace, "quota/compute")["status"].get("used"), "the quota")
    wait_until(lambda: cluster.get(namespace, "serviceaccounts"), "the default account")

    def refusal(spec):
        spec = {field: value for field, value in spec.items() if field != "serviceAccountName"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
        command = ["create", "-n", namespace, "--dry-run=server", "-f-"]
        return cluster.kubectl(*command, input=yaml.safe_dump(pod), check=False).stderr

    def pods_of(body, settings=None):
        template = render_workloads(body, settings=settings)[0][0]["spec"]["template"]
        prefetch = prefetch_children(body, template, ["node1"])[1]
        return [template["spec"], prefetch["spec"]["template"]["spec"]]

    wait_until(lambda: "must specify limits.cpu" in refusal(pod_of(manifest())), "enforcement")
    ours = installation_objects(Settings(), KSERVE_GROUP, job_controller=True)
    specs = [item["spec"]["template"]["spec"] for item in ours if item["kind"] == "Deployment"]
    engine = manifest(model={"resources": resources})
    server = {"name": "kserve-container", "image": "mine", "resources": resources}
    server["env"] = [{"name": "STORAGE_URI", "value": "s3://models/demo"}]
    server["securityContext"] = pod_of(engine)["containers"][0]["securityContext"]
    specs += pods_of(engine) + pods_of(engine | {"spec": {"predictor": {"containers": [server]}}})
    specs.append(pod_of(manifest(uri="oci://example.com/model:1", model={"resources": resources})))
    assert [refusal(spec) for spec in specs] == [""] * 8

    cached = pods_of(engine, Settings(nodeCache="/var/cache/weights"))
    cluster.allow_privileged_pods(namespace)
    assert [refusal(spec) for spec in cached] == ["", ""]
