"""What `up` and `headrace status` do about a start: a prefetch, a pull's wait, and its parts."""

import re

import pytest

from tests.testbed import compiling_vllm
from tests.testbed.product import headrace, manifest, up, write
from tests.testbed.proxy import proxy_to
from tests.testbed.siblings import shard

pytestmark = pytest.mark.heavy


def test_a_pull_s_wait_and_the_parts_of_a_start_are_shown_and_a_prefetch_saves_the_download(
    bucket, tmp_path
):
    for name in ("early", "late"):
        bucket.put({f"{name}/config.json": b"{}"})
        bucket.put({f"{name}/model.safetensors": shard(4 << 20, seed=name)})
    prefetch = {"annotations": {"headrace.dev/prefetch-nodes": "1"}}

    def services(replicas):
        early = manifest("early", bucket.uri("early"), metadata=prefetch, minReplicas=replicas)
        return write(tmp_path / "s.yaml", early, *[manifest("late", bucket.uri("late"))] * replicas)

    with proxy_to(bucket.server.port) as store:
        env = {"HEADRACE_VLLM": compiling_vllm.install(tmp_path)["HEADRACE_VLLM"]}
        env["AWS_ENDPOINT_URL"] = f"http://{store.address}"
        with up(services(0), "--engine=vllm", "--spares=0", env=env) as system:
            prefetched = {"wanted": 1, "nodes": ["this machine"], "problem": ""}
            system.wait_for("early", ready=0, starting=0, prefetch=prefetched)

            def waits():
                replicas = system.status("late").get("replicas", [])
                return any(replica["pull_wait_s"] for replica in replicas)

            # From now on the store lists, and sends no weights.
            store.fault_after_bytes, store.faults = 4000, ["close"] * 100_000
            services(1)
            system.wait_for("early", ready=1)
            system.wait_until(waits, "a pull that waits")
            shown = " ".join(headrace("status", "--url", system.admin_url).stdout.split())
            store.faults = []
            system.wait_for("late", ready=1)
    assert "early: the weights are prefetched on 1 of 1 node(s)" in shown
    parts = r"waiting 0 s, image 0 s, pull [\d.]+ s, load [\d.]+ s, warm-up [\d.]+ s"
    assert re.search(rf"early: the last start took [\d.]+ s: {parts}", shown)
    assert re.search(rf"late: late-\w+ is pulling: {parts}", shown)
    assert re.search(r"late-\w+ has waited \d+ s for its store: .*model.safetensors", shown)
