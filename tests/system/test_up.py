"""`headrace up` and its processes, on the synthetic engine."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.system.synthetic import complete, kill_autoscaler, replica_ids, synthetic_service
from tests.testbed.product import HEADRACE, Running, headrace, manifest, up, write
from tests.testbed.streams import assert_finished, open_stream, steady_streams
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
EXIT_TIMEOUT_S = 120


@pytest.fixture
def file(tmp_path):
    return tmp_path / "demo.yaml"


def gpus(count):
    return {"resources": {"limits": {"nvidia.com/gpu": count}}}


def wait_for_output(system, text):
    system.wait_until(lambda: text in system.output, f"{text!r} in the output")


def watchers(system):
    """Lists the processes that tie the others to `up`."""
    return system.processes("parent_death.py watch")


def test_status_and_chat_work_with_several_services(file):
    write(file, synthetic_service(model=gpus(1)), synthetic_service("asleep", minReplicas=0))
    with up(file) as system:
        system.wait_for("demo", ready=1)
        wait_for_output(system, "asks for 1 GPU(s) and this machine has none")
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


def test_a_steady_load_gets_the_replicas_it_needs_and_not_the_maximum(file):
    # With many fast tokens, a busy client lags behind its streams, and fewer than seven are open.
    slow_steps = {"args": ['--profile={"step_s": 0.2}']}
    write(file, synthetic_service(model=slow_steps, maxReplicas=10, scaleTarget=2))
    with up(file) as system:
        with steady_streams(system.openai, 7, "demo", max_tokens=5) as streams:
            system.wait_for(ready=4)
            answers_before = len(streams.answers)
            system.wait_until(lambda: len(streams.answers) > answers_before + 70, "70 more answers")
            assert system.status()["desired"] == 4
        assert streams.failures == []
        assert "-> 5" not in system.output


def test_edits_are_applied_and_an_invalid_one_changes_nothing(file):
    with up(write(file, synthetic_service())) as system:
        first_replica = replica_ids(system.wait_for(ready=1))
        with steady_streams(system.openai, 2, "demo") as streams:
            for text, error in [("spec: [", "not YAML"), ("", "is empty")]:
                file.write_text(text)
                wait_for_output(system, error)
            write(file, synthetic_service(minReplicas=2))
            two_replicas = replica_ids(system.wait_for(ready=2))
            assert first_replica < two_replicas

            cannot_start = {"args": ["--profile=absent.json", "--model_name=renamed"]}
            write(file, synthetic_service(minReplicas=3, model=cannot_start))
            system.wait_until(
                lambda: "absent.json: cannot be read" in system.status()["problem"],
                "the new revision to fail",
            )
            three_replicas = replica_ids(system.wait_for(ready=3))
            assert two_replicas < three_replicas, "the last good revision still scales"

            variable = {"name": "A", "value": "$(b) c"}
            write(file, synthetic_service(minReplicas=2, model={"env": [variable]}))
            system.wait_until(
                lambda: not two_replicas & replica_ids(system.status()), "the old replicas to go"
            )
            replica = system.wait_for(ready=2, starting=0, draining=0, problem="")["replicas"][0]
            assert system.replica_process(replica).environ()["A"] == "$(b) c"
        assert streams.failures == []

        write(file, synthetic_service("other", minReplicas=0))
        system.wait_until(lambda: not system.processes(" serve "), "the replicas to go")
        assert complete(system).status_code == 404


def test_a_scale_down_keeps_the_busy_replica(file):
    def busy_replicas():
        return {replica["id"] for replica in system.status()["replicas"] if replica["running"]}

    with up(write(file, synthetic_service(minReplicas=4))) as system:
        system.wait_for(ready=4)
        with open_stream(system.http) as events:
            busy = system.wait_until(busy_replicas, "a replica to report the stream")
            write(file, synthetic_service(minReplicas=1))
            assert replica_ids(system.wait_for(ready=1, draining=0)) == busy
            assert "choices" in next(events)


def test_any_process_that_dies_is_replaced(file):
    with up(write(file, synthetic_service(maxReplicas=4, scaleTarget=2))) as system:
        with steady_streams(system.openai, 3, "demo", max_tokens=100) as streams:
            before = system.wait_for(ready=2)
            kill_autoscaler(system)
            assert replica_ids(system.wait_for(ready=2, desired=2)) == replica_ids(before)
        assert streams.failures == []
        (replica,) = system.wait_for(ready=1, draining=0)["replicas"]  # it still scales down

        system.replica_process(replica).kill()
        assert complete(system).status_code == 200
        assert "a replica stopped" in system.output
        system.processes(" gateway ")[0].kill()
        system.wait_until(lambda: complete(system).is_success, "an answer from the next gateway")
        system.wait_until(lambda: len(watchers(system)) == 3, "one watcher for each live process")


def test_a_frozen_gateway_is_replaced(file):
    with up(write(file, synthetic_service())) as system:
        system.wait_for(ready=1)
        (frozen,) = system.processes(" gateway ")
        frozen.suspend()
        wait_for_output(system, "the gateway is frozen")
        system.wait_until(lambda: complete(system).is_success, "an answer from the next gateway")
        assert frozen not in system.processes(" gateway ")


def test_the_admin_port_stays_on_loopback_unless_its_own_option_says_otherwise(file):
    def addresses(process):
        listening = process.net_connections()
        return {c.laddr.ip: c.laddr.port for c in listening if c.status == psutil.CONN_LISTEN}

    write(file, synthetic_service(minReplicas=0))
    for options, admin_host in ([], "127.0.0.1"), (["--admin-host=127.0.0.3"], "127.0.0.3"):
        command = [*HEADRACE, "up", file, "--host=127.0.0.2", "--port=0", "--admin-port=0"]
        with closing(Running([*command, *options], 0, {"TMPDIR": str(file.parent)})) as system:
            wait_for_output(system, f"http://{admin_host}:")
            assert addresses(psutil.Process(system.process.pid)).keys() == {"127.0.0.2", admin_host}


def test_a_key_that_env_from_brings_is_checked_and_its_loss_closes_the_service(file):
    def status(key):
        system.http.headers["authorization"] = f"Bearer {key}".strip()
        return complete(system).status_code

    def secret(**entries):
        return {"kind": "Secret", "metadata": {"name": "creds"}, "stringData": entries}

    service = synthetic_service(model={"envFrom": [{"secretRef": {"name": "creds"}}]})
    with up(write(file, service, secret(VLLM_API_KEY="sk-right"))) as system:
        assert (status("sk-right"), status("sk-wrong")) == (200, 401)
        write(file, service, secret(OTHER="1"))
        system.wait_until(lambda: "no longer sets its key" in system.status()["problem"], "why")
        system.wait_until(lambda: status("sk-right") == 401, "the service to close")
        assert status("") == 401


def test_a_model_that_cannot_load_fails_its_requests_until_it_can(file, bucket, tiny_model):
    with up(write(file, manifest(uri=bucket.uri("m"), minReplicas=0))) as system:
        response = complete(system)
        assert response.status_code == 503
        assert f"prefix 'm/' in bucket {bucket.name}" in response.json()["error"]["message"]
        assert bucket.name in system.status()["reason"]
        bucket.put_folder("m", tiny_model)
        system.wait_until(lambda: complete(system).is_success, "an answer from the model")
        assert "Traceback" not in system.output


def test_each_replica_gets_its_own_gpus_and_no_more_replicas_start(file, tmp_path):
    """Scripts stand in for nvidia-smi and vLLM, since this tests only the fleet's bookkeeping."""
    list_gpus = "".join(f"echo '{index}, GPU-{index}, 1000'; " for index in range(5))
    for name, script in {"nvidia-smi": list_gpus, "vllm": "exec sleep 1000"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4"}
    with up(write(file, manifest(uri=".", model=gpus(2), minReplicas=3)), env=env) as system:
        system.wait_until(lambda: len(system.processes("sleep 1000")) == 2, "two engines")
        devices = {p.environ()["CUDA_VISIBLE_DEVICES"] for p in system.processes("sleep 1000")}
        assert devices == {"0,1", "2,3"}
        assert system.processes("sleep 1000")[0].environ()["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert system.status()["desired"] == 2
        assert "this machine's 5 GPU(s) allow 2 replica(s)" in system.status()["notes"]


def test_ctrl_c_finishes_running_and_queued_requests_and_leaves_no_process(file):
    write(file, synthetic_service(containerConcurrency=1))
    with up(file) as system, ThreadPoolExecutor() as pool:
        with open_stream(system.http, max_tokens=1500) as events:
            queued = pool.submit(complete, system)
            system.wait_for(queued=1)
            system.process.send_signal(signal.SIGINT)
            assert_finished(events)
        assert queued.result(EXIT_TIMEOUT_S).status_code == 200
        assert system.process.wait(EXIT_TIMEOUT_S) == 0
        assert not system.processes()


def test_a_second_ctrl_c_ends_every_process_at_once_even_a_frozen_one(file):
    with up(write(file, synthetic_service())) as system, open_stream(system.http):
        system.replica_process(system.status()["replicas"][0]).suspend()
        system.process.send_signal(signal.SIGINT)
        wait_for_output(system, "Ctrl-C again")
        system.process.send_signal(signal.SIGINT)
        assert system.process.wait(EXIT_TIMEOUT_S) == 130
        assert not system.processes()
        assert "Traceback" not in system.output


def test_no_process_outlives_a_killed_up_even_if_it_is_frozen_or_orphaned(file):
    with up(write(file, synthetic_service(minReplicas=2))) as system:
        replicas = system.wait_for(ready=2)["replicas"]
        kill_autoscaler(system)
        system.replica_process(replicas[0]).suspend()
        system.process.kill()
        wait_until(lambda: not system.processes(), "every process to end")


@pytest.mark.parametrize("option", ["--port", "--admin-port"])
def test_a_port_in_use_is_named_with_its_option(file, option):
    write(file, synthetic_service())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = headrace("up", file, "--port=0", "--admin-port=0", option, port)
    assert result.returncode == 1
    assert result.stderr == (
        f"error: port {port} is already in use on 127.0.0.1; choose another with {option}\n"
    )
