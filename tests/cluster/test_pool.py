"""More models than GPUs, with a real kubelet."""

from contextlib import ExitStack

import pytest

from tests.testbed import pool as scenarios
from tests.testbed.pool import Pool, model
from tests.testbed.waiting import wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


@pytest.fixture
def pool(cluster, namespace):
    return Pool(cluster, namespace)


def test_idle_replicas_give_way(pool):
    scenarios.idle_replicas_give_way(pool, gpus_each=1)


def test_a_wait_is_told_and_neither_billed_nor_taken_for_a_start(pool):
    scenarios.a_wait_is_told_and_neither_billed_nor_taken_for_a_start(pool)


def test_what_cannot_fit_holds_nothing_and_says_so(pool, tmp_path):
    scenarios.what_cannot_fit_holds_nothing_and_says_so(pool, tmp_path)


def test_a_gang_takes_the_gpus_of_several_idle_replicas(pool):
    gang = model("gang", 4, workerSpec={"tensorParallelSize": 4, "pipelineParallelSize": 2})
    pool.apply(model("left", 4), model("right", 2), gang)
    pool.wake_and_leave(
        "left",
        "right",
    )
    pool.wake_and_leave("gang")
    assert pool.ask("left").status_code == 200
    assert sorted(name for name, _ in pool.events("GaveWay")) == ["gang", "left", "right"]


def test_twelve_models_lose_no_request_as_demand_moves(pool):
    models = [f"model-{number}" for number in range(12)]
    pool.apply(
        *(model(name, 2 if name.endswith(("3", "8")) else 1, maxReplicas=2) for name in models)
    )
    results = []
    # Each wave of three overlaps the one before, and one model of it wants two replicas.
    previous = ExitStack()
    for first in (0, 3, 6, 9, 0):
        with previous:
            wave = ExitStack()
            streams = [
                wave.enter_context(pool.users(name, count))
                for name, count in zip(models[first : first + 3], (1, 4, 1), strict=True)
            ]
            wait_until(
                lambda s=streams: all(len(r.answers) >= 8 or r.failures for r in s), "answers", 400
            )
        previous = wave
        results += streams
    previous.close()
    assert [failure for result in results for failure in result.failures] == []
    assert len(pool.events("GaveWay")) >= 7
    assert pool.events("Preempted") == []
