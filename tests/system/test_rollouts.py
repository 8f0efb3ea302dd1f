"""Canaries, key rotation and replaced processes under `headrace up`."""

import pytest

from tests.system.synthetic import (
    SHORT_REQUEST,
    complete,
    kill_autoscaler,
    replica_ids,
    synthetic_service,
)
from tests.testbed.product import QUICK, up, write
from tests.testbed.streams import open_stream, steady_streams

pytestmark = pytest.mark.heavy


def revision(max_model_len, **predictor):
    """Returns a manifest whose replicas can be told by the context length in their errors."""
    args = [QUICK, f"--max-model-len={max_model_len}"]
    return synthetic_service(model={"args": args}, minReplicas=2, **predictor)


def answering_revisions(system):
    """Sends requests that are too long, and returns the context lengths that the errors name."""
    errors = [complete(system, max_tokens=5000).text for _ in range(60)]
    return {next(length for length in (901, 902, 903) if str(length) in text) for text in errors}


def traffic_percents(system):
    return [share["percent"] for share in system.status()["traffic"]]


def wait_for_split(system, percents):
    system.wait_until(lambda: traffic_percents(system) == percents, f"a split of {percents}")


def test_a_canary_outlives_the_autoscaler_and_is_rolled_back_or_promoted(tmp_path):
    file = write(tmp_path / "demo.yaml", revision(901, canaryTrafficPercent=25))
    with up(file) as system:
        stable = replica_ids(system.wait_for(ready=2))
        with steady_streams(system.openai, 2, "demo") as streams:
            write(file, revision(902, canaryTrafficPercent=50))
            wait_for_split(system, [50, 50])
            stable_and_canary = replica_ids(system.wait_for(ready=3, desired=3))
            kill_autoscaler(system)
            wait_for_split(system, [50, 50])
            assert answering_revisions(system) == {901, 902}

            write(file, revision(902, canaryTrafficPercent=0))
            system.wait_until(lambda: answering_revisions(system) == {901}, "no canary traffic")
            assert replica_ids(system.status()) == stable_and_canary
            write(file, revision(901))
            assert replica_ids(system.wait_for(ready=2, draining=0)) == stable

            write(file, revision(903, canaryTrafficPercent=10))
            wait_for_split(system, [90, 10])
            canary = replica_ids(system.status()) - stable
            write(file, revision(903, canaryTrafficPercent=100))
            system.wait_until(lambda: not stable & replica_ids(system.status()), "the promotion")
            assert canary < replica_ids(system.wait_for(ready=2))
            assert answering_revisions(system) == {903}
            assert traffic_percents(system) == [100]
        assert streams.failures == []
        assert len(set(streams.answers)) == 1


def test_keys_rotate_without_a_restart_and_are_written_nowhere(tmp_path):
    def status_code(key):
        headers = {"authorization": f"Bearer {key}"}
        return system.http.post("/v1/completions", json=SHORT_REQUEST, headers=headers).status_code

    key_file = tmp_path / "keys.txt"
    key_file.write_text("sk-hush-1 priority=high\n")
    service = synthetic_service(
        model={"env": [{"name": "VLLM_API_KEY", "value": "sk-hush-env"}]},
        annotations={"headrace.dev/api-keys-file": "keys.txt"},
    )
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with up(write(tmp_path / "demo.yaml", service), env={"TMPDIR": str(scratch)}) as system:
        before = system.wait_for(ready=1, keys=2)
        assert [status_code(key) for key in ("sk-hush-1", "sk-hush-env", "no")] == [200, 200, 401]
        key_file.write_text("sk-hush-2\n")
        system.wait_until(lambda: status_code("sk-hush-2") == 200, "the new key to be accepted")
        assert status_code("sk-hush-1") == 401
        key_file.unlink()
        system.wait_until(
            lambda: status_code("sk-hush-2") == status_code("sk-hush-env") == 401,
            "every key to be refused",
        )
        after = system.status()
        assert "keys.txt cannot be read" in after["problem"]
        assert replica_ids(after) == replica_ids(before)
        replica = system.replica_process(after["replicas"][0])
        run_dir_texts = [file.read_text() for file in scratch.glob("headrace-*/*")]
        assert run_dir_texts
        assert "hush" not in repr([run_dir_texts, after, system.output, replica.environ()])


def test_a_draining_gateway_is_replaced_at_once_and_the_load_of_both_is_counted(tmp_path):
    def listening_ports(process):
        return {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}

    with up(write(tmp_path / "demo.yaml", synthetic_service())) as system:
        port = system.http.base_url.port
        with open_stream(system.http) as old_stream:
            (old_gateway,) = system.processes(" gateway ")
            old_gateway.terminate()
            system.wait_until(
                lambda: port not in listening_ports(old_gateway), "it to stop accepting"
            )
            with open_stream(system.http):
                system.wait_for(running=2)
            assert "choices" in next(old_stream)
        system.wait_until(lambda: len(system.processes(" gateway ")) == 1, "the old one to exit")
        system.wait_for(running=0)


@pytest.mark.slow
def test_frozen_replicas_are_killed_whether_they_serve_or_drain(tmp_path):
    file = write(tmp_path / "demo.yaml", synthetic_service(minReplicas=2, timeout=3000))
    with up(file) as system:
        frozen = system.wait_for(ready=2)
        for replica in frozen["replicas"]:
            system.replica_process(replica).suspend()
        write(file, synthetic_service(timeout=3000))
        system.wait_for(draining=1)
        system.wait_until(
            lambda: not replica_ids(frozen) & replica_ids(system.status()), "both to be killed"
        )
        message = "a replica stopped: it stopped answering"
        system.wait_until(lambda: message in system.output, "the cause in the output")
        assert complete(system).status_code == 200
