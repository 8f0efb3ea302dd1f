"""An LLMInferenceService with a config and a small model, on a real cluster."""

import sys

import pytest

from tests.cluster.conftest import s3_account
from tests.testbed.llm_services import MODEL, addresses, llm_config, llm_service, pod
from tests.testbed.services import names
from tests.testbed.streams import steady_streams

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
CLIENT = """
import httpx, sys
ask = {"model": sys.argv[2], "prompt": "a", "max_tokens": 2}
print(httpx.post(sys.argv[1] + "/v1/completions", json=ask, timeout=180).status_code)
"""
SCALING = {
    "headrace.dev/min-replicas": "1",
    "headrace.dev/max-replicas": "2",
    "headrace.dev/scale-target": "1",
}


def config(length):
    return llm_config(template=pod(f"--max-model-len {length}") | {"serviceAccountName": "s3"})


def assert_serves(cluster, namespace, length):
    """Asks at each address, and by DNS at the one in the status."""
    for prefix, headers in addresses(namespace):
        path, ask = f"{prefix}/v1/completions", {"model": MODEL, "prompt": "a"}
        answer = cluster.http.post(path, json=ask | {"max_tokens": 2}, headers=headers)
        assert answer.json()["choices"], answer.text
        too_long = cluster.http.post(path, json=ask | {"max_tokens": 5000}, headers=headers)
        assert str(length) in too_long.text
    url = cluster.get(namespace, "llmisvc", "demo")["status"]["url"]
    assert url == f"http://demo-kserve-workload-svc.{namespace}.svc.cluster.local:8000"
    assert cluster.script("exec", sys.executable, "-c", CLIENT, url, MODEL).strip() == "200"


def test_it_serves_scales_and_rolls_out_at_each_address(cluster, namespace, store):
    model = {"uri": f"s3://{store.name}/tiny", "name": MODEL}
    service = llm_service(annotations=SCALING, configs=["base"], model=model)
    cluster.apply(namespace, *s3_account(store), config(701), service)
    cluster.wait_for_condition(namespace, "Ready", "llmisvc/demo")
    cluster.wait_for(namespace, ready=1)
    assert_serves(cluster, namespace, 701)

    client = cluster.openai.with_options(
        base_url=str(cluster.http.base_url.join(f"/{namespace}/demo/v1"))
    )
    with steady_streams(client, 4, MODEL, max_tokens=40) as streams:
        cluster.wait_for(namespace, ready=2)
        old = names(cluster.pods(namespace))
        cluster.apply(namespace, config(702))
        cluster.wait_until_gone(namespace, old)
    assert streams.answers and streams.failures == []
    assert_serves(cluster, namespace, 702)
