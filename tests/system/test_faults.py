"""Faults and floods under `headrace up`, with real replica processes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from benchmarks.overload.floods import run_floods
from benchmarks.overload.system import MEMORY_LIMIT_MIB
from tests.system.synthetic import complete, synthetic_service
from tests.testbed import PROJECT
from tests.testbed.product import manifest, up, write
from tests.testbed.streams import open_stream

pytestmark = pytest.mark.heavy


def test_a_prompt_that_kills_vllm_costs_two_replicas_and_no_other_request(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    vllm = tmp_path / "vllm"
    vllm.write_text(
        f'#!/bin/sh\nexec {sys.executable} {PROJECT}/tests/testbed/fragile_vllm.py "$@"'
    )
    vllm.chmod(0o755)
    env = {"HEADRACE_VLLM": str(vllm), "DEATHS_FILE": str(tmp_path / "deaths")}
    file = write(tmp_path / "demo.yaml", manifest(uri=tmp_path, minReplicas=4, maxReplicas=4))
    stop = threading.Event()

    def innocent_user():
        statuses = set()
        while not stop.is_set():
            statuses.add(complete(system).status_code)
        return statuses

    with up(file, "--engine=vllm", env=env) as system, ThreadPoolExecutor(16) as pool:
        system.wait_for(ready=4)
        users = [pool.submit(innocent_user) for _ in range(16)]
        try:
            system.wait_until(lambda: system.status()["running"] >= 8, "the other users")
            with pytest.raises(openai.InternalServerError) as raised:
                stock_client = system.openai.with_options(max_retries=openai.DEFAULT_MAX_RETRIES)
                stock_client.completions.create(model="demo", prompt="poison")
        finally:
            stop.set()
        assert [user.result() for user in users] == [{200}] * 16
    assert raised.value.code == "poison_request"
    assert (tmp_path / "deaths").read_text().count("died") == 2


def test_a_high_priority_finds_room_that_low_priorities_cannot_fill(tmp_path):
    (tmp_path / "keys").write_text("urgent priority=high\nbatch priority=low\n")
    service = synthetic_service(minReplicas=1, maxReplicas=1, containerConcurrency=3)
    service["metadata"]["annotations"] |= {
        "headrace.dev/api-keys-file": "keys",
        "headrace.dev/high-priority-slots": "1",
    }
    with up(write(tmp_path / "demo.yaml", service)) as system, ThreadPoolExecutor() as pool:
        system.wait_for(ready=1)
        system.http.headers["authorization"] = "Bearer batch"
        with ExitStack() as endless:
            for _ in range(2):
                endless.enter_context(open_stream(system.http))
            third = pool.submit(complete, system)
            system.wait_for(running=2, queued=1)
            urgent = {"authorization": "Bearer urgent", "x-headrace-priority": "high"}
            request = {"model": "demo", "prompt": "hello", "max_tokens": 3}
            assert system.http.post("/v1/completions", json=request, headers=urgent).is_success
            assert not third.done()
        assert third.result().is_success


@pytest.mark.slow
def test_floods_stay_within_the_gateway_s_memory_and_shut_no_key_out(tmp_path):
    for result in run_floods(tmp_path):
        assert result.peak_mib < MEMORY_LIMIT_MIB, result
        assert set(result.keyed_statuses) == {200}, result
