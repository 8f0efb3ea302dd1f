"""`headrace up` and its processes, on the synthetic engine."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.testbed.product import QUICK, headrace, manifest, up, write
from tests.testbed.streams import assert_finished, open_stream, steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
ASK = {"model": "demo", "prompt": "hello", "max_tokens": 3}
ONE_GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "demo.yaml"


def quick(name="demo", model=None, **predictor):
    engine = {"annotations": {"headrace.dev/engine": "synthetic"}}
    return manifest(name, model={"args": [QUICK], **(model or {})}, metadata=engine, **predictor)


def ids(status):
    return {replica["id"] for replica in status["replicas"]}


def test_several_services_status_and_chat(file):
    with up(write(file, quick(model=ONE_GPU), quick("asleep", minReplicas=0))) as system:
        system.wait_for("demo", ready=1)
        system.wait_until(lambda: "asks for 1 GPU(s) and this machine has none" in system.output)
        assert [model.id for model in system.openai.models.list()] == ["demo", "asleep"]
        demo, asleep = json.loads(headrace("status", "--url", system.admin_url, "--json").stdout)
        counts = ("ready", "starting", "draining", "desired", "running", "queued")
        assert [demo[count] for count in counts] == [1, 0, 0, 1, 0, 0]
        assert (asleep["name"], asleep["namespace"], asleep["ready"]) == ("asleep", "default", 0)
        assert "demo: at the minimum" in headrace("status", "--url", system.admin_url).stdout
        assert system.http.get(f"{system.admin_url}/routes").status_code == 401

        chat = ["chat", "--url", system.url, "--max-tokens=4"]
        assert "choose with --model: demo, asleep" in headrace(*chat, "hi").stderr
        lines = headrace(*chat, "--model=asleep", input="hi\nmore\n").stdout.splitlines()
        assert [len(line.split()) for line in lines] == [4, 4]


def test_steady_streams_bring_what_they_need_though_the_maximum_is_higher(file):
    with up(write(file, quick(maxReplicas=10, scaleTarget=2))) as system:
        with steady_streams(system.openai, 7, "demo", max_tokens=200) as streams:
            system.wait_for(ready=4)
            enough = len(streams.answers) + 70
            system.wait_until(lambda: len(streams.answers) > enough)
            assert system.status()["desired"] == 4
        assert streams.failures == []
        assert "-> 5" not in system.output


def test_edits_are_followed_and_a_broken_one_changes_nothing(file):
    with up(write(file, quick())) as system:
        first = ids(system.wait_for(ready=1))
        with steady_streams(system.openai, 2, "demo") as streams:
            for text, complaint in [("spec: [", "not YAML"), ("", "is empty")]:
                file.write_text(text)
                system.wait_until(lambda: complaint in system.output)  # noqa: B023
            write(file, quick(minReplicas=2))
            both = ids(system.wait_for(ready=2))
            assert first < both

            cannot_start = {"args": ["--profile=absent.json", "--model_name=renamed"]}
            write(file, quick(minReplicas=3, model=cannot_start))
            system.wait_until(lambda: "absent.json: cannot be read" in system.status()["problem"])
            assert both < ids(system.wait_for(ready=3)), "the last good revision still scales"

            write(file, quick(minReplicas=2, model={"env": [{"name": "A", "value": "$(b) c"}]}))
            system.wait_until(lambda: not both & ids(system.status()), "the new revision")
            replica = system.wait_for(ready=2, starting=0, draining=0, problem="")["replicas"][0]
            assert system.replica_process(replica).environ()["A"] == "$(b) c"
        assert streams.failures == []

        write(file, quick("other", minReplicas=0))
        system.wait_until(lambda: not system.processes(" serve "), "the replicas to go")
        assert system.http.post("/v1/completions", json=ASK).status_code == 404


def test_shrinking_keeps_the_busy_replica(file):
    with up(write(file, quick(minReplicas=4))) as system:
        system.wait_for(ready=4)
        with open_stream(system.http) as rest:
            busy = system.wait_until(
                lambda: {r["id"] for r in system.status()["replicas"] if r["running"]}
            )
            write(file, quick(minReplicas=1))
            assert ids(system.wait_for(ready=1, draining=0)) == busy
            assert "choices" in next(rest)


def test_any_process_may_die_and_is_replaced(file):
    with up(write(file, quick(maxReplicas=4, scaleTarget=2))) as system:
        with steady_streams(system.openai, 3, "demo", max_tokens=100) as streams:
            before = system.wait_for(ready=2)
            (autoscaler,) = system.processes(" autoscaler ")
            autoscaler.kill()
            system.wait_until(lambda: "starting it again" in system.output)
            assert ids(system.wait_for(ready=2, desired=2)) == ids(before)
        assert streams.failures == []
        (replica,) = system.wait_for(ready=1, draining=0)["replicas"]  # it still scales down

        system.replica_process(replica).kill()
        assert system.http.post("/v1/completions", json=ASK).status_code == 200
        assert "a replica stopped" in system.output
        system.processes(" gateway ")[0].kill()
        system.wait_until(lambda: system.http.post("/v1/completions", json=ASK).is_success)


def test_a_model_that_cannot_load_fails_its_requests_until_it_can(file, bucket, tiny_model):
    with up(write(file, manifest(uri=bucket.uri("m"), minReplicas=0))) as system:
        response = system.http.post("/v1/completions", json=ASK)
        assert response.status_code == 503
        assert f"prefix 'm/' in bucket {bucket.name}" in response.json()["error"]["message"]
        assert bucket.name in system.status()["reason"]
        bucket.put_folder("m", tiny_model)
        system.wait_until(lambda: system.http.post("/v1/completions", json=ASK).is_success)
        assert "Traceback" not in system.output


def test_each_replica_gets_gpus_of_its_own_and_no_more_start(file, tmp_path):
    """The GPUs are a script's, and so is the engine: this tests the fleet's bookkeeping."""
    rows = "".join(f"echo '{index}, GPU-{index}, 1000'; " for index in range(5))
    for name, body in {"nvidia-smi": rows, "vllm": "exec sleep 1000"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4"}
    two = {"resources": {"limits": {"nvidia.com/gpu": 2}}}
    with up(write(file, manifest(uri=".", model=two, minReplicas=3)), env=env) as system:
        system.wait_until(lambda: len(system.processes("sleep 1000")) == 2)
        given = {p.environ()["CUDA_VISIBLE_DEVICES"] for p in system.processes("sleep 1000")}
        assert given == {"0,1", "2,3"}
        assert system.status()["desired"] == 2
        assert "this machine's 5 GPU(s) allow 2 replica(s)" in system.status()["notes"]


def test_ctrl_c_finishes_running_and_waiting_requests_and_leaves_nothing(file):
    with up(write(file, quick(containerConcurrency=1))) as system, ThreadPoolExecutor() as pool:
        with open_stream(system.http, max_tokens=1500) as rest:
            waiting = pool.submit(system.http.post, "/v1/completions", json=ASK)
            system.wait_for(queued=1)
            system.process.send_signal(signal.SIGINT)
            assert_finished(rest)
        assert waiting.result().status_code == 200
        assert system.process.wait() == 0
        assert not system.processes()


def test_a_second_ctrl_c_ends_everything_at_once_even_what_is_frozen(file):
    with up(write(file, quick())) as system, open_stream(system.http):
        system.replica_process(system.status()["replicas"][0]).suspend()
        system.process.send_signal(signal.SIGINT)
        system.wait_until(lambda: "Ctrl-C again" in system.output)
        system.process.send_signal(signal.SIGINT)
        assert system.process.wait() == 130
        assert not system.processes()
        assert "Traceback" not in system.output


def test_nothing_outlives_a_killed_up(file):
    with up(write(file, quick(minReplicas=2))) as system:
        system.wait_for(ready=2)
        system.process.kill()
        wait_until(lambda: not system.processes(), "every process to end")


@pytest.mark.parametrize("option", ["--port", "--admin-port"])
def test_a_port_in_use_is_named(file, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = headrace("up", write(file, quick()), "--port=0", "--admin-port=0", option, port)
    assert done.returncode == 1
    assert done.stderr == (
        f"error: port {port} is already in use on 127.0.0.1; choose another with {option}\n"
    )
