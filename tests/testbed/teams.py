"""Three teams with different limits, for tests of their bill under `up` and on a cluster."""

import json
from collections import defaultdict

import anthropic
import openai
import pytest

from tests.testbed.cluster_client import AUTOSCALERS, GATEWAYS, SYSTEM, pod_url
from tests.testbed.product import QUICK
from tests.testbed.services import synthetic
from tests.testbed.waiting import wait_until

KEYS = """\
sk-search name=search rpm=3
sk-support name==SUM(A1) daily-tokens=200
sk-broken rpm=lots
sk-lab name=lab concurrency=4 tpm=100000
"""
SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
SECRET["stringData"] = {"teams": KEYS}
USES_SECRET = {"headrace.dev/api-keys-secret": "keys"}
HELLO = [{"role": "user", "content": "Hello there"}]


class Teams:
    """Sends each team's requests with a real client, and adds up the usage that they were told."""

    def __init__(self, url, model):
        self.url, self.model = url, model
        self.bill = defaultdict(lambda: [0, 0, 0])

    def search(self):
        """Streams a chat without asking for its usage, and counts the same one when it is not."""
        request = {"model": self.model, "messages": HELLO, "max_tokens": 6}
        with self._openai("sk-search") as client:
            usage = client.chat.completions.create(**request).usage
            self._add("search", usage.prompt_tokens, usage.completion_tokens)
            chunks = list(client.chat.completions.create(**request, stream=True))
            assert not any(chunk.usage for chunk in chunks)
            self._add("search", usage.prompt_tokens, usage.completion_tokens)

    def support(self):
        with self._openai("sk-support") as client:
            usage = client.completions.create(model=self.model, prompt="a b", max_tokens=110).usage
        self._add("=SUM(A1)", usage.prompt_tokens, usage.completion_tokens)

    def lab(self):
        with (
            anthropic.Anthropic(base_url=self.url, api_key="sk-lab", max_retries=0) as client,
            client.messages.stream(model=self.model, messages=HELLO, max_tokens=4) as stream,
        ):
            usage = stream.get_final_message().usage
        cached = usage.cache_read_input_tokens or 0
        self._add("lab", usage.input_tokens + cached, usage.output_tokens)

    def _openai(self, key):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def _add(self, name, prompt_tokens, completion_tokens):
        for index, count in enumerate((1, prompt_tokens, completion_tokens)):
            self.bill[name][index] += count


def bill_in(rows):
    return {r["key"]: [r["requests"], r["prompt_tokens"], r["completion_tokens"]] for r in rows}


def bill_outlives_gateways_and_leader(cluster, namespace):
    """Has the teams use both gateways of a cluster, before and after all its pods are replaced."""

    def bills():
        urls = (pod_url(pod, 8081) for pod in cluster.pods(SYSTEM, AUTOSCALERS))
        outputs = (cluster.headrace("usage", "--json", "--url", url).stdout for url in urls)
        return [bill_in(r for r in json.loads(o) if r["namespace"] == namespace) for o in outputs]

    def restart(deployment):
        cluster.kubectl("rollout", "restart", "-n", SYSTEM, f"deploy/{deployment}")
        cluster.kubectl("rollout", "status", "-n", SYSTEM, f"deploy/{deployment}")

    def gateway_urls():
        pods = cluster.pods(SYSTEM, GATEWAYS)
        running = (pod for pod in pods if not pod["metadata"].get("deletionTimestamp"))
        return [pod_url(pod, 8080) for pod in running]

    def has_its_routes(url):
        models = cluster.http.get(f"{url}/v1/models", headers={"x-api-key": "sk-lab"})
        return models.json()["data"]

    cluster.apply(namespace, SECRET, synthetic(annotations=USES_SECRET, model={"args": [QUICK]}))
    wait_until(lambda: cluster.status(namespace).get("ready"), "a replica")
    status = wait_until(lambda: cluster.get(namespace, "isvc", "demo")["status"], "its status")
    assert "line 3: rpm must be" in status["warnings"][0]
    teams = Teams("", f"{namespace}/demo")
    for url, asks in zip(gateway_urls(), (teams.support, teams.search), strict=True):
        teams.url = url
        wait_until(lambda: has_its_routes(teams.url), "a gateway's routes")
        asks()
        teams.lab()
    wait_until(lambda: bills() == [teams.bill] * 2, "both autoscalers to have the bill")
    restart("headrace-gateway")
    restart("headrace-autoscaler")
    wait_until(lambda: len(cluster.pods(SYSTEM, AUTOSCALERS)) == 2, "the old autoscalers to go")
    for url in gateway_urls():
        teams.url = url
        with pytest.raises(openai.RateLimitError, match="200 tokens a day"):
            teams.support()
        teams.lab()
    wait_until(lambda: bills() == [teams.bill] * 2, "both autoscalers to have the bill")
