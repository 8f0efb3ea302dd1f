"""The processes that `headrace up` starts ahead of need."""

import pytest

from tests.testbed.product import manifest, up, write
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


def test_a_spare_follows_edits_outlives_an_autoscaler_and_becomes_the_replica(
    bucket, tiny_model, tmp_path, cache_home
):
    uri, file = bucket.put_folder("m", tiny_model), tmp_path / "demo.yaml"

    def service(threads):
        env = bucket.server.env | {"OMP_NUM_THREADS": threads}
        model = {"env": [{"name": name, "value": value} for name, value in env.items()]}
        return manifest(uri=uri, model=model, minReplicas=0, maxReplicas=2)

    with up(write(file, service("2")), env={"AWS_SECRET_ACCESS_KEY": "wrong"}) as system:
        (outdated,) = system.wait_until(system.spares)
        write(file, service("1"))
        system.wait_until(lambda: not outdated.is_running(), "the outdated spare to end")
        (spare,) = system.wait_until(system.spares)
        assert spare.environ()["OMP_NUM_THREADS"] == "1"
        assert system.status()["replicas"] == []

        (autoscaler,) = system.processes(" autoscaler ")
        autoscaler.kill()
        system.wait_until(lambda: "starting it again" in system.output)
        assert not list(cache_home.glob("**/files"))
        ask = {"model": "demo", "prompt": "hello", "max_tokens": 3}
        assert system.http.post("/v1/completions", json=ask).status_code == 200
        assert system.replica_process(system.status()["replicas"][0]) == spare

        system.wait_until(system.spares, "the next spare")
        system.process.kill()
        wait_until(lambda: not system.processes(), "every process to end")
