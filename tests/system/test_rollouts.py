"""Canaries, keys and replaced processes under `headrace up`."""

from collections import Counter

import pytest

from tests.system.test_up import ASK, ids, quick
from tests.testbed.product import QUICK, up, write
from tests.testbed.streams import open_stream, steady_streams

pytestmark = pytest.mark.heavy


def version(length, **predictor):
    """Revisions tell themselves apart by the context length in a refusal."""
    return quick(model={"args": [QUICK, f"--max-model-len={length}"]}, **predictor)


def split(system, requests=60):
    texts = (
        system.http.post("/v1/completions", json=ASK | {"max_tokens": 5000}).text
        for _ in range(requests)
    )
    return Counter(next(n for n in (901, 902, 903) if str(n) in text) for text in texts)


def percents(system):
    return [share["percent"] for share in system.status()["traffic"]]


def test_a_canary_outlives_the_autoscaler_and_is_rolled_back_or_promoted(tmp_path):
    file = write(tmp_path / "demo.yaml", version(901, minReplicas=2, canaryTrafficPercent=25))
    with up(file) as system:
        stable = ids(system.wait_for(ready=2))
        with steady_streams(system.openai, 2, "demo") as streams:
            write(file, version(902, minReplicas=2, canaryTrafficPercent=50))
            system.wait_until(lambda: percents(system) == [50, 50])
            both = ids(system.wait_for(ready=3, desired=3))
            system.processes(" autoscaler ")[0].kill()
            system.wait_until(lambda: "starting it again" in system.output)
            system.wait_until(lambda: percents(system) == [50, 50])
            assert set(split(system)) == {901, 902}

            write(file, version(902, minReplicas=2, canaryTrafficPercent=0))
            system.wait_until(lambda: set(split(system)) == {901})
            assert ids(system.status()) == both
            write(file, version(901, minReplicas=2))
            assert ids(system.wait_for(ready=2, draining=0)) == stable

            write(file, version(903, minReplicas=2, canaryTrafficPercent=10))
            system.wait_until(lambda: percents(system) == [90, 10])
            canary = ids(system.status()) - stable
            write(file, version(903, minReplicas=2, canaryTrafficPercent=100))
            system.wait_until(lambda: not stable & ids(system.status()))
            assert canary < ids(system.wait_for(ready=2))
            assert (set(split(system)), percents(system)) == ({903}, [100])
        assert (streams.failures, len(set(streams.answers))) == ([], 1)


def test_keys_rotate_without_a_restart_and_are_written_nowhere(tmp_path):
    def status_with(key):
        headers = {"authorization": f"Bearer {key}"}
        return system.http.post("/v1/completions", json=ASK, headers=headers).status_code

    keys = tmp_path / "keys.txt"
    keys.write_text("sk-hush-1 priority=high\n")
    body = quick(
        model={"env": [{"name": "VLLM_API_KEY", "value": "sk-hush-env"}]},
        annotations={"headrace.dev/api-keys-file": "keys.txt"},
    )
    (scratch := tmp_path / "scratch").mkdir()
    with up(write(tmp_path / "demo.yaml", body), env={"TMPDIR": str(scratch)}) as system:
        before = system.wait_for(ready=1, keys=2)
        assert [status_with(key) for key in ("sk-hush-1", "sk-hush-env", "no")] == [200, 200, 401]
        keys.write_text("sk-hush-2\n")
        system.wait_until(lambda: status_with("sk-hush-2") == 200)
        assert status_with("sk-hush-1") == 401
        keys.unlink()
        system.wait_until(lambda: status_with("sk-hush-2") == status_with("sk-hush-env") == 401)
        after = system.status()
        assert ("keys.txt cannot be read" in after["problem"], ids(after)) == (True, ids(before))
        replica = system.replica_process(after["replicas"][0])
        files = [file.read_text() for file in scratch.glob("headrace-*/*")]
        assert files
        assert "hush" not in repr([files, after, system.output, replica.environ()])


def test_a_gateway_that_drains_has_a_successor_at_once_and_both_are_counted(tmp_path):
    def listening(process):
        return {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}

    with up(write(tmp_path / "demo.yaml", quick())) as system:
        with open_stream(system.http) as old_stream:
            (old,), port = system.processes(" gateway "), system.http.base_url.port
            old.terminate()
            system.wait_until(lambda: port not in listening(old), "it to stop accepting")
            with open_stream(system.http):
                system.wait_for(running=2)
            assert "choices" in next(old_stream)
        system.wait_until(lambda: len(system.processes(" gateway ")) == 1)
        system.wait_for(running=0)


@pytest.mark.slow
def test_frozen_replicas_are_killed_whether_they_serve_or_drain(tmp_path):
    file = write(tmp_path / "demo.yaml", quick(minReplicas=2, timeout=3000))
    with up(file) as system:
        frozen = system.wait_for(ready=2)
        for replica in frozen["replicas"]:
            system.replica_process(replica).suspend()
        write(file, quick(timeout=3000))
        system.wait_for(draining=1)
        system.wait_until(lambda: not ids(frozen) & ids(system.status()))
        assert "a replica stopped: it stopped answering" in system.output
        assert system.http.post("/v1/completions", json=ASK).status_code == 200
