"""Teams' limits and their bill, with two gateways and two autoscalers."""

import json

import openai
import pytest

from tests.testbed.cluster_client import AUTOSCALERS, GATEWAYS, SYSTEM
from tests.testbed.product import QUICK, write
from tests.testbed.services import synthetic
from tests.testbed.teams import SECRET, USES_SECRET, Teams, bill_in
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


def test_three_teams_get_a_right_bill_across_new_gateways_and_a_new_leader(cluster, namespace):
    def bills():
        urls = (
            f"http://{pod['status']['podIP']}:8081" for pod in cluster.pods(SYSTEM, AUTOSCALERS)
        )
        outputs = (cluster.headrace("usage", "--json", "--url", url).stdout for url in urls)
        return [bill_in(r for r in json.loads(o) if r["namespace"] == namespace) for o in outputs]

    def restart(deployment):
        cluster.kubectl("rollout", "restart", "-n", SYSTEM, f"deploy/{deployment}")
        cluster.kubectl("rollout", "status", "-n", SYSTEM, f"deploy/{deployment}")

    def gateway_urls():
        pods = cluster.pods(SYSTEM, GATEWAYS)
        running = (pod for pod in pods if not pod["metadata"].get("deletionTimestamp"))
        return [f"http://{pod['status']['podIP']}:8080" for pod in running]

    def has_its_routes(url):
        models = cluster.http.get(f"{url}/v1/models", headers={"x-api-key": "sk-lab"})
        return models.json()["data"]

    cluster.apply(namespace, SECRET, synthetic(annotations=USES_SECRET, model={"args": [QUICK]}))
    cluster.wait_for(namespace, ready=1, keys=3)
    status = wait_until(lambda: cluster.get(namespace, "isvc", "demo")["status"], "its status")
    assert "line 3: rpm must be" in status["warnings"][0]
    teams = Teams("", f"{namespace}/demo")
    for url, asks in zip(gateway_urls(), (teams.support, teams.search), strict=True):
        teams.url = url
        wait_until(lambda: has_its_routes(teams.url), "a gateway's routes")
        asks()
        teams.lab()
    assert bills() == [teams.bill] * 2
    restart("headrace-gateway")
    restart("headrace-autoscaler")
    wait_until(lambda: len(cluster.pods(SYSTEM, AUTOSCALERS)) == 2, "the old autoscalers to go")
    for url in gateway_urls():
        teams.url = url
        with pytest.raises(openai.RateLimitError, match="200 tokens a day"):
            teams.support()
        teams.lab()
    assert bills() == [teams.bill] * 2


def test_apply_warns_of_a_name_that_a_running_service_has(cluster, namespace, tmp_path):
    cluster.apply(
        namespace, synthetic("older", model={"args": ["--model-name=chat"]}, minReplicas=0)
    )
    newer = synthetic("newer", model={"args": ["--model-name=chat"]}, minReplicas=0)
    newer["metadata"]["namespace"] = namespace
    warning = cluster.headrace("apply", write(tmp_path / "newer.yaml", newer)).stderr
    assert f"the model name chat is ambiguous: {namespace}/older has it too" in warning
