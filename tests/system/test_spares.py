"""Spares: the replica processes that `headrace up` starts before they are needed."""

import pytest

from tests.system.synthetic import complete, kill_autoscaler
from tests.testbed.product import manifest, up, write
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


def wait_for_spare(system):
    def only_spare():
        # For a moment after it is forked, a spare's watcher has the same command line.
        spares = system.spares()
        return spares[0] if len(spares) == 1 else None

    return system.wait_until(only_spare, "one spare")


def test_a_spare_follows_edits_outlives_an_autoscaler_and_becomes_the_replica(
    bucket, tiny_model, tmp_path, cache_home
):
    uri, file = bucket.put_folder("m", tiny_model), tmp_path / "demo.yaml"

    def service(threads):
        env = bucket.server.env | {"OMP_NUM_THREADS": threads}
        model = {"env": [{"name": name, "value": value} for name, value in env.items()]}
        return manifest(uri=uri, model=model, minReplicas=0, maxReplicas=2)

    with up(write(file, service("2")), env={"AWS_SECRET_ACCESS_KEY": "wrong"}) as system:
        outdated = wait_for_spare(system)
        write(file, service("1"))
        system.wait_until(lambda: not outdated.is_running(), "the outdated spare to end")
        spare = wait_for_spare(system)
        assert spare.environ()["OMP_NUM_THREADS"] == "1"
        assert system.status()["replicas"] == []

        kill_autoscaler(system)
        assert not list(cache_home.glob("**/files"))
        assert complete(system).status_code == 200
        assert system.replica_process(system.status()["replicas"][0]) == spare

        wait_for_spare(system)
        system.process.kill()
        wait_until(lambda: not system.processes(), "every process to end")
